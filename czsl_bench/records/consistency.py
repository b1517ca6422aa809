"""Checks that a record's metrics follow from the per-image scores that are stored beside it."""

from czsl_bench.errors import UserError
from czsl_bench.evaluation.metrics import at_val_bias, metrics
from czsl_bench.evaluation.summary import Summary
from czsl_bench.records.formats import Record
from czsl_bench.records.seed_folder import SeedFolder

ROUNDING = 1e-6  # points


class EditedRecord(UserError):
    """A record's metrics do not follow from its stored scores."""

    def __init__(self, folder: SeedFolder, finding: str) -> None:
        super().__init__(f"In {folder.path}, {finding} Restore the seed's files, or remove the seed and run it again.")
        self.finding = finding


def require_consistent(record: Record, folder: SeedFolder) -> None:
    """Raises EditedRecord if a stored metric differs from its value as computed from the stored scores.

    Only the metrics that both the record and this release have are compared, on each split whose scores are stored.
    """
    paths = {split: folder.summary(split) for split in ("val", "test")}
    summaries = {split: Summary.load(path) for split, path in paths.items() if path.exists()}
    try:
        computed = {split: metrics(summary) for split, summary in summaries.items()}
        if len(summaries) == 2:
            computed["at_val_bias"] = at_val_bias(*(summary.judged(record.filtered) for summary in summaries.values()))
    except (IndexError, ValueError, TypeError, ZeroDivisionError):
        raise EditedRecord(folder, f"the scores of seed {record.seed} are damaged.") from None
    for table, values in computed.items():
        stated = getattr(record.metrics, table)
        for key, value in values.items():
            if key in stated and not abs(stated[key] - value) <= ROUNDING:
                split = "val" if table == "val" else "test"
                raise EditedRecord(
                    folder,
                    f"the record of seed {record.seed} says that {split} {key} is {stated[key]:.2f}, "
                    f"but its own scores give {value:.2f}.",
                )
