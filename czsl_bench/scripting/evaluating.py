"""Implements `czsl_bench.evaluate`, for scores that are in memory or that arrive batch by batch."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from czsl_bench.errors import UserError, pluralize
from czsl_bench.evaluation import metrics
from czsl_bench.evaluation.labelling import NOT_FINITE, Labelling, is_finite, require_form, rows_in_a_block
from czsl_bench.evaluation.matching import MatchedScores, world_of
from czsl_bench.evaluation.summary import Summary

if TYPE_CHECKING:
    from czsl_bench.data.dataset import Dataset

_SOURCE = "evaluate"


def without_dataset(scores: Any, given: Mapping[str, Any], all_candidates: bool) -> dict[str, float]:
    """Evaluates scores without a dataset. `given` holds the caller's other arrays, by their argument names."""
    if absent := [name for name in ("labels", "pairs", "seen") if name not in given]:
        raise UserError(f"{_SOURCE} needs '{absent[0]}'. Give labels=, pairs= and seen=, or give dataset= and split=.")
    arrays = {name: _array(name, value) for name, value in given.items()}
    if arrays["pairs"].dtype.kind in "iu":
        arrays["pairs"] = arrays["pairs"].astype(str)
    labelling = Labelling.checked(_SOURCE, arrays)
    if not all_candidates and (doubtful := labelling.doubtful_candidates()):
        raise UserError(
            f"{_SOURCE}: 'pairs' has {pluralize(doubtful, 'unseen candidate')} without an image. They may be the "
            "pairs of "
            "another split, which the closed world leaves out. Give dataset= to count only this split's candidates, "
            "or all_candidates=True to count them all, as the open world does."
        )
    summary = labelling.summary(_checked_batches(scores, labelling))
    _warn_of_close_scores(summary.judged(True))
    return labelling.metrics(summary)


def in_own_order(scores: Any, dataset: "Dataset", split_name: str, world: str) -> dict[str, float]:
    """Evaluates scores whose rows and columns are those of `czsl_bench.dataset`."""
    split = dataset.split
    codes, labels = columns_and_labels(dataset, split_name, world)
    indices = split.decode(codes)
    labelling = Labelling(indices, np.isin(codes, split.seen), labels)
    others = dataset.other_indices(split_name) if dataset.has_other_pairs else None
    counted = labelling.seen | np.isin(codes, split.unseen(world, split_name))
    summary = labelling.summary(_checked_batches(scores, labelling), indices, others, counted)
    return _metrics_on(dataset, split_name, world, summary)


def in_callers_order(
    scores: Any, given: Mapping[str, Any], dataset: "Dataset", split_name: str | None, world: str | None
) -> dict[str, float]:
    """Evaluates scores as `czsl-bench evaluate --dataset` does. `given` has at least `labels` and `pairs`."""
    split = dataset.split
    arrays = {name: _array(name, value) for name, value in given.items()}
    if arrays["pairs"].dtype.kind in "iu":
        arrays["pairs"] = _named(arrays["pairs"], dataset)
    require_form(_SOURCE, "pairs", arrays["pairs"])
    if "seen" not in arrays:
        arrays["seen"] = MatchedScores.training_columns(arrays["pairs"], split)
    matched = MatchedScores(_SOURCE, Labelling.checked(_SOURCE, arrays), split, split_name)
    world = world or world_of([matched], if_in_doubt="closed")
    others = matched.others(dataset, matched.order())
    summary = matched.summary(_checked_batches(scores, matched.labelling), world, others)
    return _metrics_on(dataset, matched.split_name, world, summary)


def columns_and_labels(dataset: "Dataset", split_name: str, world: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the codes of a split's pairs, in the order of `SplitDataset.pairs`, and each image's column."""
    split = dataset.split
    true_codes = split.labels[split.rows(split_name)]
    codes = split.seen if split_name == "train" else np.concatenate([split.seen, split.unseen(world, split_name)])
    codes = np.concatenate([codes, np.setdiff1d(true_codes, codes)])
    order = np.argsort(codes)
    return codes, order[np.searchsorted(codes, true_codes, sorter=order)]


def _metrics_on(dataset: "Dataset", split_name: str, world: str, summary: Summary) -> dict[str, float]:
    _warn_of_close_scores(summary.judged(dataset.filtered))
    return metrics.metrics_on(dataset.split, split_name, world, summary, dataset.filtered)


def _warn_of_close_scores(summary: Summary) -> None:
    if effect := metrics.margin_effect(summary):
        warnings.warn(f"For these scores, {metrics.margin_warning(effect)}", stacklevel=4)


def _named(pairs: np.ndarray, dataset: "Dataset") -> np.ndarray:
    attrs = np.array(dataset.split.attrs)
    objs = np.array(dataset.split.objs)
    if pairs.ndim != 2 or pairs.shape[1] != 2:
        raise UserError(f"{_SOURCE}: 'pairs' is {list(pairs.shape)}. It must be [candidates, 2].")
    if ((pairs < 0) | (pairs >= [len(attrs), len(objs)])).any():
        raise UserError(
            f"{_SOURCE}: 'pairs' has indices outside the {len(attrs)} attributes and {len(objs)} objects of "
            f"{dataset.name}. Put the attribute first, or give the pairs by their names."
        )
    return np.stack([attrs[pairs[:, 0]], objs[pairs[:, 1]]], axis=1)


def _array(name: str, value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"{_SOURCE}: '{name}' cannot be read as one array ({error}).") from None
    is_text = array.dtype == object and all(isinstance(item, str) for item in array.flat)  # as pandas gives text
    return array.astype(str) if is_text else array


def _checked_batches(scores: Any, labelling: Labelling) -> Iterator[np.ndarray]:
    images, candidates = labelling.shape
    rows = 0
    for batch in _batches(scores, labelling):
        array = _array("scores", batch)
        require_form(_SOURCE, "scores", array)
        rows += len(array)
        if array.shape[1] != candidates:
            raise UserError(
                f"{_SOURCE}: 'scores' has {pluralize(array.shape[1], 'column')}, but there are {candidates:,} pairs. "
                "Give it one column for each pair."
            )
        if rows > images:
            raise UserError(f"{_SOURCE}: 'scores' has more rows than the {images:,} images. Give each image one row.")
        if not is_finite(array):
            raise UserError(f"{_SOURCE}: {NOT_FINITE}")
        yield array
    if rows < images:
        raise UserError(
            f"{_SOURCE}: 'scores' has {pluralize(rows, 'row')}, but there are {images:,} images. Give each image "
            "one row, "
            "and do not drop the last batch."
        )


def _batches(scores: Any, labelling: Labelling) -> Iterable[Any]:
    """Returns the batches of rows. A whole matrix is cut up, so that it is never copied from a GPU all at once."""
    if not isinstance(scores, torch.Tensor) and (hasattr(scores, "__array__") or _is_list_of_rows(scores)):
        scores = _array("scores", scores)
    if isinstance(scores, torch.Tensor | np.ndarray):
        if tuple(scores.shape) != labelling.shape:
            raise UserError(
                f"{_SOURCE}: 'scores' is {list(scores.shape)}, but it must be {list(labelling.shape)}: "
                "one row for each image and one column for each pair."
            )
        step = rows_in_a_block(scores.shape[1])
        return (scores[start : start + step] for start in range(0, len(scores), step))
    if not isinstance(scores, Iterable) or isinstance(scores, str | Mapping):
        raise UserError(f"{_SOURCE}: 'scores' is a {type(scores).__name__}. Give a tensor, an array, or their batches.")
    return scores


def _is_list_of_rows(scores: Any) -> bool:
    if not isinstance(scores, list | tuple) or not scores:
        return False
    first = scores[0]
    if isinstance(first, list | tuple):
        return all(isinstance(value, int | float) for value in first)
    return getattr(first, "ndim", None) == 1
