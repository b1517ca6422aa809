"""The part of a record that follows from the val and test summaries."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from czsl_bench.data.split import Split
from czsl_bench.evaluation import metrics
from czsl_bench.evaluation.summary import Summary
from czsl_bench.records.figures import OTHER, Confusion, Details, Metrics, Mistake, PairAccuracy
from czsl_bench.records.formats import Record, Run
from czsl_bench.records.io import write_run
from czsl_bench.records.seed_folder import SeedFolder

_WORST_PAIRS, _MISTAKES_OF_A_PAIR = 25, 3  # enough that the seeds' lists share their worst ten
_NAMES_IN_A_CONFUSION = 20  # more could not be read, and every table has to load them
Names = tuple[Sequence[str], Sequence[str]]  # of the attributes and the objects
log = logging.getLogger(__name__)


def _worst_pairs(test: Summary, right: np.ndarray, top: np.ndarray | None, names: Names) -> list[PairAccuracy]:
    attrs, objs = names
    _, first, group, images = np.unique(
        test.pairs @ [len(objs), 1], return_index=True, return_inverse=True, return_counts=True
    )
    accuracy, worst = 100 * np.bincount(group, right) / images, []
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
                    Mistake(attr=attrs[rival[0]], obj=objs[rival[1]], images=count)
                    for rival, count in mistakes.most_common(_MISTAKES_OF_A_PAIR)
                ),
            )
        )
    return worst


def _confusion(true: np.ndarray, taken: np.ndarray, names: Sequence[str]) -> Confusion:
    """Which names are kept depends on the labels alone, so that the seeds' counts can be added."""
    commonest = Counter(np.sort(true).tolist()).most_common(_NAMES_IN_A_CONFUSION)
    kept = {index: names[index] for index, _ in sorted(commonest)}
    return {
        name: Counter(kept.get(other, OTHER) for other in np.sort(taken[true == index]).tolist())
        for index, name in kept.items()
    }


def _details(val: Summary, test: Summary, k: int, names: Names, same_rows: bool) -> Details:
    bias, curve = metrics.balancing_bias(val, k), metrics.Thresholds.of(test, k).curve()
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
    """Saves the summaries and then the record, whose presence means that the run is done."""
    val, test = (summaries[part].judged(run.filtered) for part in ("val", "test"))
    world = run.settings.protocol.world
    values = {
        part: metrics.metrics_on(split, part, world, summary, run.filtered) if split else metrics.metrics(summary)
        for part, summary in summaries.items()
    }
    details = _details(val, test, run.k, names, same_rows)
    if split:
        details = details.model_copy(update={"new_share": split.new_share("test")})
    found = Metrics(val=values["val"], test=values["test"], at_val_bias=metrics.at_val_bias(val, test))
    digests = {part: summary.digest() for part, summary in summaries.items()}
    record = Record(**run.header(), metrics=found, details=details, scores=digests, **history)
    if effect := record.details.margin_effect:
        log.warning(f"{run.method}, seed {run.seed}: {metrics.margin_warning(effect)}")
    for part, summary in summaries.items():
        summary.save(folder.summary(part))
    write_run(record, folder.path)
    return record
