"""Which images, views and partners an epoch has. Every draw is keyed by seed, epoch, image and role."""

from typing import NamedTuple

import torch
from torch import Tensor

from czsl_bench import draws
from czsl_bench.api import Needs


class Samples(NamedTuple):
    images: Tensor  # rows among the training images
    views: Tensor  # a view's number in the bank, or the key of a fresh crop
    second_views: Tensor  # another view, wherever there is one
    found: Tensor

    def take(self, places: Tensor | slice) -> "Samples":
        return Samples(*(column[places] for column in self))


class EpochPlan(NamedTuple):
    """Everything is in the epoch's global order."""

    keys: Tensor
    roles: tuple[Samples, ...]  # the main images, then any partners: same attribute, same object; or the latter alone


class _Partners:
    """Draws from the images that share one label and differ in the other, with no rejection loop."""

    def __init__(self, shared: Tensor, other: Tensor) -> None:
        stride = int(other.max()) + 1
        codes = shared * stride + other
        ordered, self.order = codes.sort(stable=True)
        self.start = torch.searchsorted(ordered, shared * stride)
        self.own_start = torch.searchsorted(ordered, codes)
        self.own_count = torch.searchsorted(ordered, codes, right=True) - self.own_start
        self.choices = torch.searchsorted(ordered, (shared + 1) * stride) - self.start - self.own_count

    def draw(self, keys: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        found = self.choices[images] > 0
        place = self.start[images] + draws.below(keys, self.choices[images])
        place = (place + self.own_count[images] * (place >= self.own_start[images])).where(found, 0)
        return self.order[place].where(found, images), found


class _RarePartners:
    """Draws from the images with the same object and another attribute, in proportion to 1 / (its pair's images)^2."""

    def __init__(self, pairs: Tensor) -> None:
        classes, self.class_of, self.counts = pairs.unique(dim=0, return_inverse=True, return_counts=True)
        self.order, self.starts = self.class_of.argsort(stable=True), self.counts.cumsum(0) - self.counts
        weights = torch.zeros(int(pairs[:, 1].max()) + 1, int(pairs[:, 0].max()) + 1, dtype=torch.float64)
        self.row_of = torch.zeros_like(weights, dtype=torch.long)
        weights[classes[:, 1], classes[:, 0]] = 1 / self.counts.double()  # of a whole pair
        self.row_of[classes[:, 1], classes[:, 0]] = torch.arange(len(classes))
        self.edges = weights[classes[:, 1]].scatter(1, classes[:, :1], 0).cumsum(1)  # [pairs, attrs]
        self.obj = pairs[:, 1]

    def draw(self, keys: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        totals = self.edges[self.class_of[images], -1:]
        parts = zip(self.class_of[images].split(4096), (draws.uniform(keys, 1) * totals).split(4096), strict=True)
        attr = torch.cat([(self.edges[some] > marks).byte().argmax(1) for some, marks in parts])  # in bounded memory
        row, found = self.row_of[self.obj[images], attr], totals[:, 0] > 0
        place = self.starts[row] + draws.below(draws.subkeys(keys, "image"), self.counts[row])
        return self.order[place].where(found, images), found


class Sampler:
    def __init__(self, pairs: Tensor, views: int | str, seed: int, needs: Needs) -> None:
        """`pairs` is [N, 2], the labels of the training images."""
        self.views, self.seed, self.rows = views, seed, torch.arange(len(pairs))
        attr, obj = pairs.T.contiguous()
        self.partners: dict[str, _Partners | _RarePartners] = {}
        if needs.partners:
            self.partners = {"same attr": _Partners(attr, obj), "same obj": _Partners(obj, attr)}
        if needs.rare_partner:
            self.partners["same obj"] = _RarePartners(pairs)

    def epoch(self, epoch: int, weights: Tensor | None = None) -> EpochPlan:
        """With `weights`, as many images are drawn in proportion to them, each with a view of its own."""
        keys, (main,) = self.in_order(epoch)
        if weights is not None:
            edges = weights.double().cumsum(0)
            marks = draws.uniform(draws.subkeys(keys, "weighted"), 1)[:, 0] * edges[-1]
            main = self._samples(torch.searchsorted(edges, marks, right=True), keys, "main", main.found)
        roles = [main]
        for role, partners in self.partners.items():
            images, found = partners.draw(draws.subkeys(keys, "partner", role), main.images)
            roles.append(self._samples(images, keys, role, found))
        order = draws.subkeys(keys, "order").argsort(stable=True)
        return EpochPlan(keys[order], tuple(samples.take(order) for samples in roles))

    def in_order(self, epoch: int, own_views: bool = False) -> EpochPlan:
        """Returns each image once, unshuffled and without partners.

        With `own_views`, the views are drawn independently of those that the epoch trains on.
        """
        keys = draws.subkeys(self.rows, "image", self.seed, epoch)
        if own_views:
            views = self._drawn_views(keys, "study")
        elif isinstance(self.views, int) and self.views:
            views = (draws.below(draws.subkeys(self.rows, "first view", self.seed), self.views) + epoch) % self.views
        else:
            views = self._drawn_views(keys, "main")
        found = torch.ones(len(keys), dtype=torch.bool)
        return EpochPlan(keys, (Samples(self.rows, views, self._other_views(views, keys, "main"), found),))

    def _samples(self, images: Tensor, keys: Tensor, role: str, found: Tensor) -> Samples:
        views = self._drawn_views(keys, role)
        return Samples(images, views, self._other_views(views, keys, role), found)

    def _other_views(self, views: Tensor, keys: Tensor, role: str) -> Tensor:
        keys = draws.subkeys(keys, "second view", role)
        if not isinstance(self.views, int):
            return keys
        return (views + 1 + draws.below(keys, self.views - 1)) % self.views if self.views > 1 else views

    def _drawn_views(self, keys: Tensor, role: str) -> Tensor:
        keys = draws.subkeys(keys, "view", role)
        return draws.below(keys, self.views) if isinstance(self.views, int) else keys


class Shard(NamedTuple):
    """One rank's part of a batch."""

    places: slice
    weight: float  # makes the mean over ranks of their weighted losses the mean over the whole batch
    batch_size: int


def batch_shards(images: int, batch_size: int, rank: int, ranks: int) -> list[Shard]:
    """The same global batches for any number of ranks, with no image dropped or repeated."""
    starts = list(range(0, images, batch_size))
    if len(starts) > 1 and images - starts[-1] == 1:
        starts.pop()  # BatchNorm cannot train on one image, so it joins the batch before
    result = []
    for start, stop in zip(starts, [*starts[1:], images], strict=True):
        size = stop - start
        if size < 2 * ranks:  # too few to divide: every rank computes the same gradient
            result.append(Shard(slice(start, stop), 1.0, size))
        else:
            low, high = size * rank // ranks, size * (rank + 1) // ranks
            result.append(Shard(slice(start + low, start + high), (high - low) * ranks / size, size))
    return result
