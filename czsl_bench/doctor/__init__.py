"""What this machine will do, and how to mend what it will not."""

from typing import NamedTuple


class Finding(NamedTuple):
    subject: str
    found: str
    cure: str | None = None  # for something that is missing, or at fault
    fault: bool = False  # it would give wrong figures, or waste a GPU
