"""Reduces a method's scores to a Summary for each of its test-time options, in one pass over the candidates."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from czsl_bench.api import Dropping, Method
from czsl_bench.data.split import Split
from czsl_bench.evaluation.reduction import Reducer
from czsl_bench.evaluation.summary import Summary
from czsl_bench.scoring import blockwise
from czsl_bench.scoring.blockwise import Block, Embeddings
from czsl_bench.scoring.pair_cache import PairCache


@torch.no_grad()
def summarize(
    method: Method,
    images: Embeddings,
    labels: np.ndarray,
    split: Split,
    unseen: np.ndarray,
    options: Sequence[float | None],
    others: Tensor | None = None,
    pair_cache: PairCache | None = None,
) -> list[Summary]:
    """Returns one summary for each option.

    `labels` and `unseen` are pair codes. `others` holds the images' additional true pairs, in the form that a Reducer
    takes. On a GPU, no value is read from the device while the blocks are scored.
    """
    work = _Pass(method, images, labels, split, others, pair_cache)
    thresholds = sorted({option for option in options if option is not None}, reverse=True)
    rule = _nested_rule(method, thresholds[0]) if len(thresholds) > 1 else None
    if rule:
        by_option = work.under_thresholds(unseen, rule, thresholds)
        reducers = [by_option[option] for option in options]
    else:
        reducers = work.under_each(unseen, options)
    blockwise.require_finite(work.finite)
    return [reducer.summary() for reducer in reducers]


def _nested_rule(method: Method, highest: float) -> Dropping | None:
    """Returns the method's Dropping rule if one pass can serve all thresholds, which requires that none drops a seen
    pair.
    """
    if blockwise.overrides(method, "apply_option") or blockwise.overrides(method, "score_option"):
        return None
    rule = method.dropping()
    if rule is None:
        return None
    drops_a_seen_pair = (rule.feasibility[*method.seen.unbind(1)] < highest).any()
    return None if drops_a_seen_pair else rule


class _Pass:
    """One pass over the candidate pairs for a group of images."""

    def __init__(
        self,
        method: Method,
        images: Embeddings,
        labels: np.ndarray,
        split: Split,
        others: Tensor | None,
        pair_cache: PairCache | None,
    ) -> None:
        self.method = method
        self.images = images
        self.labels = labels
        self.split = split
        self.pair_cache = pair_cache
        self.device = method.seen.device
        self.others = None if others is None else others.to(self.device)
        self.finite = torch.ones((), dtype=torch.bool, device=self.device)
        self.dtype = torch.float32

    def under_each(self, unseen: np.ndarray, options: Sequence[float | None]) -> list[Reducer]:
        """Applies each option to each block of scores, and returns a reducer for each option."""
        reducers = [self._reducer() for _ in options]
        for seen, codes in ((True, self.split.seen), (False, unseen)):
            for block, columns in self._blocks(codes):
                if len(options) > 1:
                    block = block._replace(scores=blockwise.copies(block.scores))
                for reducer, option in zip(reducers, options, strict=True):
                    scores = block.scores if option is None else blockwise.option_scores(self.method, block, option)
                    self._add(reducer, block, scores, seen, columns)
        return reducers

    def under_thresholds(self, unseen: np.ndarray, rule: Dropping, falling: list[float]) -> dict[float | None, Reducer]:
        """Returns a reducer for each threshold, and scores each candidate only once.

        `falling` lists the thresholds from high to low. A lower threshold keeps all candidates that a higher one keeps,
        so only the additional candidates are scored for it.
        """
        reducer = self._reducer()
        found: dict[float | None, Reducer] = {}
        feasibility = rule.feasibility.cpu()
        waiting = torch.zeros(feasibility.shape, dtype=torch.bool)
        waiting.view(-1)[torch.tensor(unseen)] = True
        for block, columns in self._blocks(self.split.seen):
            self._add(reducer, block, block.scores, True, columns)
        for threshold in [*falling, None]:
            dropped = waiting & (False if threshold is None else feasibility < threshold)
            for block, columns in self._blocks(np.flatnonzero((waiting & ~dropped).numpy())):
                self._add(reducer, block, block.scores, False, columns)
            waiting = dropped
            score = torch.tensor(rule.score, dtype=self.dtype).item()  # rounded like the method's scores
            found[threshold] = reducer.with_dropped(dropped.to(self.device), score)
        return found

    def _reducer(self) -> Reducer:
        true_pairs = torch.tensor(self.split.decode(self.labels), device=self.device)
        return Reducer(true_pairs, torch.tensor(np.isin(self.labels, self.split.seen), device=self.device), self.others)

    def _blocks(self, codes: np.ndarray) -> Iterator[tuple[Block, Tensor]]:
        """Yields each block of scores for the sorted pair `codes`, with the column of each image's true pair.

        The columns count from the start of the block, and may lie outside it.
        """
        columns = torch.tensor(np.where(np.isin(self.labels, codes), np.searchsorted(codes, self.labels), -1))
        pairs = torch.tensor(self.split.decode(codes))
        for block in blockwise.score_blocks(self.method, self.images, pairs, self.pair_cache):
            yield block, columns[block.rows] - block.columns.start

    def _add(self, reducer: Reducer, block: Block, scores: Tensor, seen: bool, columns: Tensor) -> None:
        if not reducer.on_host:
            self.finite &= blockwise.all_finite(scores)
        elif not math.isfinite(scores.sum()):  # the sum is the fastest test, but very low finite scores can overflow it
            blockwise.require_finite(blockwise.all_finite(scores))
        self.dtype = scores.dtype
        reducer.add(block.rows, scores, block.pairs, seen, columns)
