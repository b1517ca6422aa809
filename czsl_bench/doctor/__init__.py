"""The `doctor` command, which reports what works on this machine and how to fix what does not."""

from typing import NamedTuple


class Finding(NamedTuple):
    """One line of the report. The names of the fields are the keys of `doctor --json`."""

    subject: str
    found: str
    cure: str | None = None  # how to fix something that is missing or faulty
    fault: bool = False  # whether the problem would give wrong results, or leave a GPU unused
