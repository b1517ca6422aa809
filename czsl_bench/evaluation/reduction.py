"""Reduces blocks of scores to a Summary, so that the whole [images, candidates] matrix is never in memory."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from czsl_bench import devices
from czsl_bench.evaluation.summary import DEPTH, Summary

_PAIR, _ATTR = 0, 1  # the index 2 is the object
_OBJECTS = 1 << 31  # more than any split has; a pair's code is its attribute times this, plus its object
_BITS = (-1, -_OBJECTS, _OBJECTS - 1)  # the masks that take the pair, the attribute and the object from a code


class Reducer:
    """Collects the few scores of each image that the metrics need. The order of the candidates does not matter.

    `right` [2, 3, N] holds the best score of a right candidate, and `wrong` [2, 3, N, DEPTH] holds the best scores of
    wrong candidates. Their first axis is the side: 0 for unseen candidates and 1 for seen ones. Their second axis says
    what a candidate must match to be right: the true pair, the true attribute or the true object.
    """

    def __init__(self, true_pairs: Tensor, true_seen: Tensor, others: Tensor | None = None) -> None:
        """`others` [N, most, 2] holds each image's other true pairs, padded with -1. Their scores are kept apart."""
        self.true_pairs = true_pairs
        self.true_seen = true_seen
        shape = (2, 3, len(true_pairs))
        device = true_pairs.device
        self.bits = torch.tensor(_BITS, device=device)[:, None, None]
        self.truths = _codes(true_pairs)[:, None] & self.bits
        self.right = torch.full(shape, -torch.inf, dtype=torch.float64, device=device)
        self.wrong = torch.full((*shape, DEPTH), -torch.inf, dtype=torch.float64, device=device)
        # The code of the best wrong pair on each side.
        self.competitor = torch.zeros((2, len(true_pairs)), dtype=torch.int64, device=device)
        self.others = None if others is None else _codes(others.flatten(0, 1)).clamp(min=-1).view(others.shape[:2])
        self.aside = self.right.new_full((2, len(true_pairs), 0 if others is None else others.shape[1]), -torch.inf)
        self.on_host = devices.memory(device) is None

    def add(self, rows: slice, scores: Tensor, pairs: Tensor, seen: bool, true_columns: Tensor) -> None:
        """Adds the finite scores of some images for `pairs`, which must be all seen or all unseen.

        `true_columns` is the column of each image's true pair. It is out of range if that pair is in another block.
        """
        side = int(seen)
        codes = _codes(pairs)
        if self.others is not None:
            scores = self._without_others(side, rows, scores, codes, self.others[rows])
        # On a GPU, selecting rows by their values would make the CPU wait for the GPU.
        if not self.on_host or len(pairs) <= DEPTH + 1:
            self._merge(side, rows, scores, codes[None])
            return
        best, columns = scores.topk(DEPTH + 1, dim=1)
        # If the last two scores tie, `topk` may have left out other pairs with that score, so such rows are read whole.
        if (tied := best[:, -1] == best[:, -2]).any():
            images = torch.arange(len(self.true_pairs), device=scores.device)[rows]
            self._merge(side, images[tied], scores[tied], codes[None])
            self._merge(side, images[~tied], best[~tied], codes[columns[~tied]])
        else:  # the images are made the innermost axis in memory, because a CPU vectorises along that axis
            self._merge(side, rows, best.T.contiguous().T, codes.take(columns.T.contiguous()).T)
        nearest = true_columns.clamp(0, len(pairs) - 1)
        right = self.right[side, _PAIR, rows]
        right.copy_(scores.gather(1, nearest[:, None])[:, 0].double().where(nearest == true_columns, right))

    def _without_others(self, side: int, rows: slice, scores: Tensor, codes: Tensor, others: Tensor) -> Tensor:
        ordered, order = codes.sort()
        columns = order[torch.searchsorted(ordered, others).clamp(max=len(codes) - 1)]
        here = codes[columns] == others
        if self.on_host and not here.any():
            return scores
        scores = scores if scores.is_floating_point() else scores.double()
        self.aside[side, rows] = scores.gather(1, columns).double().where(here, self.aside[side, rows])
        return scores.scatter_reduce(1, columns, torch.where(here, -torch.inf, torch.inf).to(scores.dtype), "amin")

    def _copy(self) -> "Reducer":
        new = copy.copy(self)
        new.right = self.right.clone()
        new.wrong = self.wrong.clone()
        new.competitor = self.competitor.clone()
        new.aside = self.aside.clone()
        return new

    def _merge(self, side: int, images: Tensor | slice, scores: Tensor, codes: Tensor) -> None:
        right = (codes & self.bits) == self.truths[:, images]
        scores = scores if scores.is_floating_point() else scores.double()
        best = scores.where(right, -torch.inf).amax(2).double()
        self.right[side, :, images] = self.right[side, :, images].maximum(best)
        wrong = torch.where(right, -torch.inf, scores)
        self._merge_competitor(side, images, wrong[_PAIR], codes)
        if wrong.shape[2] > DEPTH + 1:  # drop most scores before the conversion to float64 doubles their size
            wrong = wrong.topk(DEPTH, dim=2, sorted=False).values
        wrong = torch.cat([self.wrong[side, :, images], wrong.double()], dim=2)
        if self.on_host:  # NumPy sorts short rows twice as fast
            wrong.numpy().sort()
            self.wrong[side, :, images] = wrong[..., -DEPTH:].flip(2)
        else:
            self.wrong[side, :, images] = wrong.topk(DEPTH, dim=2).values

    def _merge_competitor(self, side: int, images: Tensor | slice, competitors: Tensor, codes: Tensor) -> None:
        """Updates the best competing pair. Among equal scores, the first pair by attribute and then object wins."""
        best = competitors.amax(1)
        new = codes.where(competitors == best[:, None], _OBJECTS**2).amin(1)
        old = self.competitor[side, images]
        old_best = self.wrong[side, _PAIR, images, 0]
        self.competitor[side, images] = new.where((best > old_best) | ((best == old_best) & (new < old)), old)

    def with_dropped(self, dropped: Tensor, score: float) -> "Reducer":
        """Returns a copy to which the unseen pairs of the [attrs, objs] mask `dropped` are added, all with `score`."""
        new = self._copy()
        attr, obj = self.true_pairs.unbind(1)
        count = dropped.sum()
        right = torch.stack([dropped[attr, obj].long(), dropped.sum(1)[attr], dropped.sum(0)[obj]])
        if self.others is not None:
            codes = self.others.clamp(min=0)
            gone = dropped[codes // _OBJECTS, codes % _OBJECTS] & (self.others >= 0)
            new.aside[0].masked_fill_(gone, score)
            right = right - (gone & ((self.others & self.bits) == self.truths)).sum(2)
            count = count - gone.sum(1)
        scores = torch.full_like(self.wrong[0], score)
        new.right[0] = self.right[0].maximum(scores[..., 0].where(right > 0, -torch.inf))
        places = torch.arange(DEPTH, device=dropped.device)
        wrong = scores.where(places < (count - right)[..., None], -torch.inf)
        # The first wrong pair is the first dropped pair, or the second if the first is the true pair.
        leading = torch.searchsorted(dropped.flatten().cumsum(0), places[1:3])
        first, second = leading // dropped.shape[1] * _OBJECTS + leading % dropped.shape[1]
        codes = first.where(first != self.truths[_PAIR], second)
        new._merge_competitor(0, slice(None), wrong[_PAIR, :, :1], codes)
        new.wrong[0] = torch.cat([self.wrong[0], wrong], dim=2).topk(DEPTH, dim=2).values
        return new

    def summary(self) -> Summary:
        """Returns the Summary of all scores that were added."""
        if self.others is None:
            return self._summary()
        whole = self._copy()
        for side in (0, 1):
            whole._merge(side, slice(None), self.aside[side], self.others)
        return replace(whole._summary(), filtered=self._summary())

    def _summary(self) -> Summary:
        # Every unseen candidate outranks every seen one at infinite bias. A tie counts as a wrong prediction.
        ahead = (self.wrong[:, _ATTR:] >= self.right[:, _ATTR:, :, None]) & (self.wrong[:, _ATTR:] > -torch.inf)
        ahead = ahead.sum(3)
        ahead = (ahead[0] + ahead[1] * self.right[0, _ATTR:].isinf()).clamp(max=DEPTH).byte()
        true = self.right[:, _PAIR].amax(0)
        arrays = (self.true_pairs, self.true_seen, true, self.wrong[1, _PAIR], self.wrong[0, _PAIR], *ahead)
        competitors = torch.stack([self.competitor // _OBJECTS, self.competitor % _OBJECTS], dim=2)
        values: list[Any] = [array.cpu().numpy() for array in (*arrays, competitors[1], competitors[0])]
        return Summary(*values)


def _codes(pairs: Tensor) -> Tensor:
    return pairs[:, 0].long() * _OBJECTS + pairs[:, 1]
