"""From a method's scores to a Summary under each of its test-time options, in one pass over the candidates."""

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
    """One summary for each option. `labels` and `unseen` are pair codes, and `others` is as a Reducer takes it.

    Off the CPU, nothing is read from the device while blocks are scored.
    """
    work = _Pass(method, images, labels, split, others, pair_cache)
    thresholds = sorted({option for option in options if option is not None}, reverse=True)
    if len(thresholds) > 1 and (rule := _nested_rule(method, thresholds[0])):
        by_option = work.under_thresholds(unseen, rule, thresholds)
        reducers = [by_option[option] for option in options]
    else:
        reducers = work.under_each(unseen, options)
    blockwise.require_finite(work.finite)
    return [reducer.summary() for reducer in reducers]


def _nested_rule(method: Method, highest: float) -> Dropping | None:
    if blockwise.overrides(method, "apply_option") or blockwise.overrides(method, "score_option"):
        return None
    rule = method.dropping()
    return rule if rule and not (rule.feasibility[*method.seen.unbind(1)] < highest).any() else None


class _Pass:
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
        """Each threshold keeps the candidates of the higher ones, so it goes on from where they stopped."""
        reducer, found = self._reducer(), dict[float | None, Reducer]()
        feasibility = rule.feasibility.cpu()
        waiting = torch.zeros(feasibility.shape, dtype=torch.bool)
        waiting.view(-1)[torch.tensor(unseen)] = True
        for block, columns in self._blocks(self.split.seen):
            self._add(reducer, block, block.scores, True, columns)
        for threshold in [*falling, None]:
            dropped = waiting & (False if threshold is None else feasibility < threshold)
            for block, columns in self._blocks(np.flatnonzero((waiting & ~dropped).numpy())):
                self._add(reducer, block, block.scores, False, columns)
            score, waiting = torch.tensor(rule.score, dtype=self.dtype).item(), dropped
            found[threshold] = reducer.with_dropped(dropped.to(self.device), score)
        return found

    def _reducer(self) -> Reducer:
        true_pairs = torch.tensor(self.split.decode(self.labels), device=self.device)
        return Reducer(true_pairs, torch.tensor(np.isin(self.labels, self.split.seen), device=self.device), self.others)

    def _blocks(self, codes: np.ndarray) -> Iterator[tuple[Block, Tensor]]:
        """For sorted `codes`. Each comes with the columns of its images' true pairs, which may lie outside it."""
        columns = torch.tensor(np.where(np.isin(self.labels, codes), np.searchsorted(codes, self.labels), -1))
        pairs = torch.tensor(self.split.decode(codes))
        for block in blockwise.score_blocks(self.method, self.images, pairs, self.pair_cache):
            yield block, columns[block.rows] - block.columns.start

    def _add(self, reducer: Reducer, block: Block, scores: Tensor, seen: bool, columns: Tensor) -> None:
        if not reducer.on_host:
            self.finite &= blockwise.all_finite(scores)
        elif not math.isfinite(scores.sum()):  # the quickest look, but low scores can overflow it
            blockwise.require_finite(blockwise.all_finite(scores))
        self.dtype = scores.dtype
        reducer.add(block.rows, scores, block.pairs, seen, columns)
