"""Reads and writes records."""

import json
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from czsl_bench.errors import UserError
from czsl_bench.files import write_atomically
from czsl_bench.records.formats import FAILURE, FORMAT, RESULT, AnyRun, Failure, Record
from czsl_bench.records.migrations import ledger_reads, migrated

_READS = "reads.json"  # it holds the absolute paths that the record beside it must leave out
_ELSEWHERE = ".../"


class NewerFormat(UserError):
    """A record has a format that only a newer release can read."""


def read_run(kind: type[AnyRun], path: Path) -> AnyRun:
    """Reads and migrates a record, a failure or a plan. Raises UserError if the file is missing or damaged."""
    try:
        return migrated(kind.model_validate_json(path.read_bytes()))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except ValidationError as invalid:
        faults = invalid.errors()
    for fault in faults:
        if fault["loc"] == ("format",) and isinstance(fault["input"], int) and fault["input"] > FORMAT:
            raise NewerFormat(f"{path} has format {fault['input']}, from a newer czsl-bench. Upgrade to read it.")
    where = ".".join(str(part) for part in faults[0]["loc"])
    raise UserError(f"{path} is damaged ({where + ': ' if where else ''}{faults[0]['msg']}).")


def write_run(run: Record | Failure, folder: Path) -> None:
    """Writes a record or a failure into a seed's folder. A record replaces an earlier failure."""
    if isinstance(run, Record) and any(Path(name).anchor for name in run.reads):
        write_atomically(folder / _READS, json.dumps(run.reads, indent=1))
        reads = {_ELSEWHERE + Path(name).name if Path(name).anchor else name: x for name, x in run.reads.items()}
        run = run.model_copy(update={"reads": reads})
    name = RESULT if isinstance(run, Record) else FAILURE
    write_atomically(folder / name, json.dumps(run.model_dump(mode="json"), indent=1) + "\n")
    if isinstance(run, Record):
        (folder / FAILURE).unlink(missing_ok=True)


def reads_of(record: Record, folder: Path) -> dict[str, str]:
    """Returns the digests of the undeclared files that a seed read, leaving out those whose path is unknown."""
    if record.format < 3 and (ledger := ledger_reads(folder.parent)) is not None:
        return ledger
    if any(name.startswith(_ELSEWHERE) for name in record.reads):
        with suppress(OSError, ValueError):
            return dict(json.loads((folder / _READS).read_bytes()))
    return {name: found for name, found in record.reads.items() if not name.startswith(_ELSEWHERE)}
