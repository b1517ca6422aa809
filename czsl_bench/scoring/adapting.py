"""Test-time adaptation: a new copy of the saved model gets a split's images, without labels, in a seeded order."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from czsl_bench import draws
from czsl_bench.evaluation.metrics import metrics
from czsl_bench.evaluation.reduction import Reducer
from czsl_bench.evaluation.summary import Summary
from czsl_bench.model import checkpoints
from czsl_bench.model.building import seed_everything
from czsl_bench.model.module import Model
from czsl_bench.runtime import heartbeat
from czsl_bench.scoring import blockwise
from czsl_bench.scoring.evaluator import Evaluator


def final_summaries(
    evaluator: Evaluator, val: Mapping[float | None, Summary] | None = None
) -> tuple[dict[str, Summary], dict[str, Any]]:
    """Returns the final summaries of val and test, and the record's fields that describe how they were scored.

    The caller must keep no other reference to the evaluator's model, because adaptation frees it and builds a new one.
    """
    option, plain = evaluator.evaluate_final(val)
    if not evaluator.model.needs.adapts:
        return plain, {"option": option}
    saved = checkpoints.snapshot(evaluator.model.state_dict())
    options = evaluator.options()
    by_option = dict(zip(options, _summaries(evaluator, saved, "val", options), strict=True))
    option = max(by_option, key=lambda option: evaluator.auc(by_option[option]))
    adapted = {"val": by_option[option], "test": _summaries(evaluator, saved, "test", [option])[0]}
    return adapted, {
        "option": option,
        "without_adaptation": {split_name: metrics(plain[split_name]) for split_name in plain},
    }


def adapted_order(evaluator: Evaluator, split_name: str) -> Tensor:
    """Returns the order in which the method gets the images of a split.

    The order depends only on the seed and the images' bytes. It does not depend on the labels or on the file order.
    """
    keys = torch.tensor(evaluator.experiment.dataset.images(split_name).keys)
    return draws.subkeys(keys, "adapting", evaluator.model.method.task.seed).argsort(stable=True)


def adapted_scores(
    evaluator: Evaluator, saved: Mapping[str, Tensor], split_name: str, codes: np.ndarray
) -> Iterator[Tensor]:
    """Yields the scores of each batch, in `adapted_order`, for the pairs with these codes.

    The method scores all candidates of val and test, so it does not learn which pairs were asked for.
    """
    split = evaluator.experiment.dataset.split
    model = evaluator.rebuild_model(saved)
    offered = np.union1d(split.seen, split.unseen(evaluator.experiment.settings.protocol.world, "val", "test"))
    device = evaluator.rank.device
    order = adapted_order(evaluator, split_name)
    columns = torch.tensor(np.searchsorted(offered, codes), device=device)
    centre = torch.zeros_like(order)
    start_adapting(model, torch.tensor(split.decode(offered), device=device))
    size = model.method.adapting_batch
    slices = [slice(start, start + size) for start in range(0, len(order), size)]
    for places, (inputs,) in zip(
        slices, evaluator.reader(split_name).read([(order, centre, centre)], slices), strict=True
    ):
        yield score_adapting(model, inputs, (len(order[places]), len(offered))).index_select(1, columns)


def start_adapting(model: Model, pairs: Tensor) -> None:
    """Seeds the random generators and calls the method's `start_adapting` with gradients enabled."""
    seed_everything("adapting", model.method.task.seed)
    blockwise.start(model)
    with torch.enable_grad():
        model.method.start_adapting(pairs)


def score_adapting(model: Model, inputs: Mapping[str, Tensor], shape: tuple[int, int]) -> Tensor:
    """Calls the method's `score_adapting`, and checks that the scores are finite and have the expected shape."""
    with torch.no_grad():
        x = model.features(inputs)
    with torch.enable_grad():
        scores = model.method.score_adapting(x).detach()
    if scores.shape != shape:
        raise NotImplementedError(
            f"score_adapting gave {list(scores.shape)} for {shape[0]} images and {shape[1]} pairs."
        )
    blockwise.require_finite(blockwise.all_finite(scores))
    heartbeat.beat()
    return scores


@torch.no_grad()
def _summaries(
    evaluator: Evaluator, saved: Mapping[str, Tensor], split_name: str, options: Sequence[float | None]
) -> list[Summary]:
    """Returns a summary for each option.

    Every rank makes the whole pass, because a rank that only waited for so long would time out.
    """
    split = evaluator.experiment.dataset.split
    device = evaluator.rank.device
    order = adapted_order(evaluator, split_name).numpy()
    labels = split.labels[split.rows(split_name)][order]
    codes = np.concatenate([split.seen, split.unseen(evaluator.experiment.settings.protocol.world, split_name)])
    pairs = torch.tensor(split.decode(codes), device=device)
    seen_count = len(split.seen)
    by_code = np.argsort(codes)
    places = np.searchsorted(codes, labels, sorter=by_code) % len(codes)
    true_columns = torch.tensor(np.where(np.isin(labels, codes), by_code[places], -1))
    true_pairs = torch.tensor(split.decode(labels), device=device)
    is_seen = torch.tensor(np.isin(labels, split.seen), device=device)
    reducers = [
        Reducer(true_pairs, is_seen, evaluator.other_true_pairs(split_name, torch.tensor(order))) for _ in options
    ]
    done = 0
    for plain in adapted_scores(evaluator, saved, split_name, codes):
        rows = slice(done, done + len(plain))
        done = rows.stop
        for reducer, option in zip(reducers, options, strict=True):
            scores = plain if option is None else evaluator.model.method.apply_option(plain.clone(), pairs, option)
            for seen, side in ((True, slice(0, seen_count)), (False, slice(seen_count, None))):
                reducer.add(rows, scores[:, side], pairs[side], seen, true_columns[rows] - side.start)
    return evaluator.rank.gather([reducer.summary().take(np.argsort(order)) for reducer in reducers])[0]
