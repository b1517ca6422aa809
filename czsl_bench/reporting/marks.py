"""What a row had beyond its rivals, or lacks. Every table, JSON and `compare` take it from the one table here."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from czsl_bench.errors import count, some
from czsl_bench.evaluation.metrics import margin_warning
from czsl_bench.reporting.rows import Row, grouped

IMPROVING = "↗"
_INPUTS = {"pooled": "the pooled feature", "maps": "the last map", "tokens": "the last tokens", "id": "images' ids"}


class Remark(NamedTuple):
    sign: str  # beside the row's name; empty if the note alone says it
    meaning: str
    particular: bool = True  # whether the note must say which row it means


class Mark(NamedTuple):
    value: Callable[[Row], Any]  # in JSON and CSV
    remarks: Callable[[Row], Iterator[Remark]]
    joined: Callable[[list[Any]], Any] = max  # the values of one line on several datasets


def _flag(name: str, sign: str, meaning: str) -> Mark:
    def remarks(row: Row) -> Iterator[Remark]:
        if seeds := [run.seed for run in row.runs if getattr(run.marks, name)]:
            yield Remark(sign, meaning, False)
            if len(seeds) < len(row.runs):
                yield Remark(sign, f"true only of seeds {some(seeds)}.")

    return Mark(lambda row: getattr(row.marks, name), remarks)


def _said(value: Callable[[Row], Any], sign: str, meaning: Callable[[Row], str], joined: Any = max) -> Mark:
    """With a remark wherever the value is not empty."""
    return Mark(value, lambda row: iter([Remark(sign, meaning(row))] if value(row) else []), joined)


def _reads(row: Row) -> Iterator[Remark]:
    if (names := row.marks.reads_from_backbone) is None:
        if not row.marks.imported:
            yield Remark("", "stored before records said what a method reads.")
        return
    kinds = dict.fromkeys(name.removesuffix("_2") for name in names)
    words = [_INPUTS.get(kind, kind) for kind in kinds if not kind.startswith("stage")]
    if stages := [kind.removeprefix("stage") for kind in kinds if kind.startswith("stage")]:
        words.append(f"{'stages' if len(stages) > 1 else 'stage'} {', '.join(stages)}")
    views = ", of two views" if any(name.endswith("_2") for name in names) else ""
    if row.marks.own_network:
        yield Remark("⊕", f"reads {' and '.join(words)}{views}, so its features need not be the backbone's.")
    else:
        yield Remark("", f"reads {' and '.join(words)}{views}.")


def _backbone_trained(row: Row) -> Iterator[Remark]:
    share = row.marks.backbone_trained
    if row.marks.adapted and row.records and share is None:
        yield Remark("◊", "stored before records said how much of the backbone trained.")
    elif row.marks.adapted and share:
        yield Remark("◊", f"trained {100 * share:.3g}% of the backbone's own weights.")


def _tuned(row: Row) -> Iterator[Remark]:
    for budget, runs in grouped(row.runs, lambda run: run.marks.tuned).items():
        if budget:
            origin = f", not in this protocol but with {budget.origin}" if budget.origin else ""
            which = f" (seeds {some(run.seed for run in runs)})" if len(runs) < len(row.runs) else ""
            yield Remark(
                "‡", f"tuned on val, {count(budget.trials, 'trial')} of up to {budget.epochs} epochs{origin}{which}."
            )


def _untrained(row: Row) -> Iterator[Remark]:
    if not row.marks.trained:
        yield Remark("°", "Has nothing to train, so it ran once.", False)


def _improving(row: Row) -> Iterator[Remark]:
    if row.still_improving:
        yield Remark(
            IMPROVING,
            "Still improving: val was best in the last tenth of the epochs, in half its seeds or more.",
            False,
        )


def _one_of_several(row: Row) -> Iterator[Remark]:
    if row.hidden_namesakes:
        yield Remark("", f"one of {row.namesakes} rows of this method; not all are shown.")


def _first_row(row: Row) -> str | None:
    return row.run.settings.train.get("init_from") or None


def _unadapted(row: Row) -> float | None:
    found = [
        record.without_adaptation["test"][row.run.auc_key]
        for record in row.records.values()
        if record.without_adaptation
    ]
    return sum(found) / len(found) if found else None


def _of_budget(name: str) -> Callable[[Row], Any]:
    return lambda row: row.marks.tuned and getattr(row.marks.tuned, name)


def _nothing(_: Row) -> Iterator[Remark]:
    return iter(())


def _union(lists: list[list[Any]]) -> list[Any]:
    return sorted({item for items in lists for item in items})


def _listed(names: list[str]) -> str:
    return ", ".join(dict.fromkeys(names))


MARKS = {
    "heldout_names": _flag("heldout_names", "†", "Trained with the names of the held-out pairs."),
    "adapted": _flag("adapted", "◊", "Trained parts of its own inside the backbone."),
    "backbone_trained": Mark(lambda row: row.marks.backbone_trained, _backbone_trained),
    "rescored": _flag("rescored", "§", "Trained, and its checkpoint chosen, in the other world."),
    "imported": _flag("imported", "¶", "Scored by another program; its protocol is not checked."),
    "weighted": _flag("weighted", "≋", "Chose how often to see each training image, so it had another stream."),
    "init_from": _said(_first_row, "→", lambda row: f"started from the models of row {_first_row(row)}.", _listed),
    "closed_vocabulary": _flag(
        "closed_vocabulary", "∅", "Cannot name a word that it was not trained on: it has a classifier, or random words."
    ),
    "test_time": Mark(lambda row: row.marks.test_time, _nothing),
    "test_auc_without_adaptation": _said(
        _unadapted, "", lambda row: f"without adaptation, its test AUC@{row.run.k} is {_unadapted(row):.1f}."
    ),
    "tuned_trials": Mark(_of_budget("trials"), _tuned),
    "tuned_epochs": Mark(_of_budget("epochs"), _nothing),
    "tuned_origin": Mark(_of_budget("origin"), _nothing, _listed),
    "trained": Mark(lambda row: row.marks.trained, _untrained),
    "margin_effect": _said(lambda row: row.margin_effect, "≈", lambda row: margin_warning(row.margin_effect)),
    "still_improving": Mark(lambda row: row.still_improving, _improving),
    "outdated": _said(
        lambda row: row.marks.outdated, "≠", lambda _: "its figures are from before a correction. Run it again."
    ),
    "reads_from_backbone": Mark(
        lambda row: row.marks.reads_from_backbone and list(row.marks.reads_from_backbone), _reads, _union
    ),
    "borrowed_preset": _said(
        lambda row: row.run.borrowed_preset,
        "",
        lambda row: f"borrows the preset of {row.run.borrowed_preset}.",
        _listed,
    ),
    "shared_images": _said(
        lambda row: row.shared_images,
        "",
        lambda row: f"val and test share {count(row.shared_images or 0, 'image')} with train.",
        sum,
    ),
    "rows_of_method": Mark(lambda row: row.namesakes, _one_of_several),
    "failed": _said(
        lambda row: sorted(row.failed), "!", lambda row: f"failed seeds {some(sorted(row.failed))}.", _union
    ),
    "missing": _said(lambda row: row.missing, "?", lambda row: f"missing seeds {some(row.missing)}.", _union),
}


def values(rows: Sequence[Row]) -> dict[str, Any]:
    """Of one row, or of one line's rows on several datasets."""
    known = {key: [value for row in rows if (value := mark.value(row)) is not None] for key, mark in MARKS.items()}
    return {key: MARKS[key].joined(own) if own else None for key, own in known.items()}
