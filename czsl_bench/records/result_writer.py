"""Computes the fields of a record that follow from the val and test score summaries, and writes the record."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from czsl_bench.data.split import Split
from czsl_bench.evaluation import metrics
from czsl_bench.evaluation.summary import Summary
from czsl_bench.records.formats import Record, Run
from czsl_bench.records.io import write_run
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.records.stored_metrics import OTHER, Confusion, Details, Metrics, Mistake, PairAccuracy

_WORST_PAIRS = 25  # enough that the lists of all seeds contain the worst ten pairs
_MISTAKES_OF_A_PAIR = 3
_NAMES_IN_A_CONFUSION = 20  # a larger table would be unreadable, and would slow down the loading of records
Names = tuple[Sequence[str], Sequence[str]]  # the names of the attributes and of the objects
log = logging.getLogger(__name__)


def _worst_pairs(test: Summary, right: np.ndarray, top: np.ndarray | None, names: Names) -> list[PairAccuracy]:
    attrs, objs = names
    _, first, group, images = np.unique(
        test.pairs @ [len(objs), 1], return_index=True, return_inverse=True, return_counts=True
    )
    accuracy = 100 * np.bincount(group, right) / images
    worst = []
    for pair in np.lexsort((accuracy, -np.bincount(group, ~right)))[:_WORST_PAIRS]:
        attr, obj = test.pairs[first[pair]]
        mistakes = Counter([] if top is None else sorted(map(tuple, top[(group == pair) & ~right].tolist())))
        worst.append(
            PairAccuracy(
                attr=attrs[attr],
                obj=objs[obj],
                seen=bool(test.seen[first[pair]]),
                images=int(images[pair]),
                accuracy=accuracy[pair],
                taken_for=tuple(
                    Mistake(attr=attrs[predicted[0]], obj=objs[predicted[1]], images=count)
                    for predicted, count in mistakes.most_common(_MISTAKES_OF_A_PAIR)
                ),
            )
        )
    return worst


def _confusion(true: np.ndarray, taken: np.ndarray, names: Sequence[str]) -> Confusion:
    """Counts the images by true and predicted name.

    The labels alone decide which names are kept, so that the counts of several seeds can be added.
    """
    commonest = Counter(np.sort(true).tolist()).most_common(_NAMES_IN_A_CONFUSION)
    kept = {index: names[index] for index, _ in sorted(commonest)}
    return {
        name: Counter(kept.get(other, OTHER) for other in np.sort(taken[true == index]).tolist())
        for index, name in kept.items()
    }


def _details(val: Summary, test: Summary, k: int, names: Names, same_rows: bool) -> Details:
    bias = metrics.balancing_bias(val, k)
    curve = metrics.Thresholds.of(test, k).curve()
    top = metrics.top_pairs(test, bias)
    attr_confusion, obj_confusion = (
        None if top is None else _confusion(test.pairs[:, side], top[:, side], names[side]) for side in (0, 1)
    )
    return Details(
        bias=bias,
        curve=list(zip(curve.unseen.tolist(), curve.seen.tolist(), strict=True)),
        worst_pairs=_worst_pairs(test, metrics.right_at(test, k, bias), top, names),
        same_rows=same_rows,
        attr_confusion=attr_confusion,
        obj_confusion=obj_confusion,
        margin_effect=max(map(metrics.margin_effect, (val, test))),
    )


def write_result(
    folder: SeedFolder,
    run: Run,
    summaries: Mapping[str, Summary],
    names: Names,
    same_rows: bool = True,
    split: Split | None = None,
    **history: Any,
) -> Record:
    """Saves the summaries and then the record. The record comes last, because it marks the seed as done."""
    val, test = (summaries[split_name].judged(run.filtered) for split_name in ("val", "test"))
    world = run.settings.protocol.world
    values = {
        split_name: metrics.metrics_on(split, split_name, world, summary, run.filtered)
        if split
        else metrics.metrics(summary)
        for split_name, summary in summaries.items()
    }
    details = _details(val, test, run.k, names, same_rows)
    if split:
        details = details.model_copy(update={"new_share": split.new_share("test")})
    found = Metrics(val=values["val"], test=values["test"], at_val_bias=metrics.at_val_bias(val, test))
    digests = {split_name: summary.digest() for split_name, summary in summaries.items()}
    record = Record(**run.header(), metrics=found, details=details, scores=digests, **history)
    if effect := record.details.margin_effect:
        log.warning(f"{run.method}, seed {run.seed}: {metrics.margin_warning(effect)}")
    for split_name, summary in summaries.items():
        summary.save(folder.summary(split_name))
    write_run(record, folder.path)
    return record
