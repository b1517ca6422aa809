"""Chooses the images, views and partners of an epoch. Each draw depends only on the seed, epoch, image and role."""

from typing import NamedTuple

import torch
from torch import Tensor

from czsl_bench import draws
from czsl_bench.api import Needs


class Samples(NamedTuple):
    """The images and views for one role: the main images, or one kind of partner."""

    images: Tensor  # indices into the training images
    views: Tensor  # a view's number in the bank, or the key of a fresh crop
    second_views: Tensor  # a different view of the same image, if there is one
    found: Tensor  # false where an image has no partner and is used as its own

    def take(self, places: Tensor | slice) -> "Samples":
        return Samples(*(column[places] for column in self))


class EpochPlan(NamedTuple):
    """The samples of one epoch, in the order in which they are trained on over all ranks."""

    keys: Tensor
    # The main images come first. Then come the same-attribute and the same-object partners, or only the latter.
    roles: tuple[Samples, ...]


class _Partners:
    """Draws partners from the images that share one label and differ in the other, without rejection sampling."""

    def __init__(self, shared: Tensor, other: Tensor) -> None:
        stride = int(other.max()) + 1
        codes = shared * stride + other
        ordered, self.order = codes.sort(stable=True)
        self.start = torch.searchsorted(ordered, shared * stride)
        self.own_start = torch.searchsorted(ordered, codes)
        self.own_count = torch.searchsorted(ordered, codes, right=True) - self.own_start
        self.choices = torch.searchsorted(ordered, (shared + 1) * stride) - self.start - self.own_count

    def draw(self, keys: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a partner for each image, and a mask of the images that have one."""
        found = self.choices[images] > 0
        place = self.start[images] + draws.below(keys, self.choices[images])
        # Skip the images of the image's own pair.
        place = (place + self.own_count[images] * (place >= self.own_start[images])).where(found, 0)
        return self.order[place].where(found, images), found


class _RarePartners:
    """Draws partners with the same object and another attribute.

    An image's probability is proportional to 1 / n^2, where n is the number of images of its pair.
    """

    def __init__(self, pairs: Tensor) -> None:
        classes, self.class_of, self.counts = pairs.unique(dim=0, return_inverse=True, return_counts=True)
        self.order = self.class_of.argsort(stable=True)
        self.starts = self.counts.cumsum(0) - self.counts
        weights = torch.zeros(int(pairs[:, 1].max()) + 1, int(pairs[:, 0].max()) + 1, dtype=torch.float64)
        self.row_of = torch.zeros_like(weights, dtype=torch.long)
        weights[classes[:, 1], classes[:, 0]] = 1 / self.counts.double()  # the total weight of a pair's n images
        self.row_of[classes[:, 1], classes[:, 0]] = torch.arange(len(classes))
        self.edges = weights[classes[:, 1]].scatter(1, classes[:, :1], 0).cumsum(1)  # [pairs, attrs]
        self.obj = pairs[:, 1]

    def draw(self, keys: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a partner for each image, and a mask of the images that have one."""
        totals = self.edges[self.class_of[images], -1:]
        # Work in chunks, so that the memory stays bounded.
        chunks = zip(self.class_of[images].split(4096), (draws.uniform(keys, 1) * totals).split(4096), strict=True)
        attr = torch.cat([(self.edges[classes] > marks).byte().argmax(1) for classes, marks in chunks])
        row = self.row_of[self.obj[images], attr]
        found = totals[:, 0] > 0
        place = self.starts[row] + draws.below(draws.subkeys(keys, "image"), self.counts[row])
        return self.order[place].where(found, images), found


class Sampler:
    """Plans the epochs of one seed. `pairs` holds the [N, 2] labels of the training images."""

    def __init__(self, pairs: Tensor, views: int | str, seed: int, needs: Needs) -> None:
        self.views = views
        self.seed = seed
        self.rows = torch.arange(len(pairs))
        attr, obj = pairs.T.contiguous()
        self.partners: dict[str, _Partners | _RarePartners] = {}
        if needs.partners:
            self.partners = {"same attr": _Partners(attr, obj), "same obj": _Partners(obj, attr)}
        if needs.rare_partner:
            self.partners["same obj"] = _RarePartners(pairs)

    def epoch(self, epoch: int, weights: Tensor | None = None) -> EpochPlan:
        """Returns the shuffled images of an epoch, with their views and partners.

        With `weights`, N images are drawn in proportion to the weights, and each draw gets its own view.
        """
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
    weight: float  # with this weight on each rank's loss, the mean over ranks is the mean over the whole batch
    batch_size: int


def batch_shards(images: int, batch_size: int, rank: int, ranks: int) -> list[Shard]:
    """Returns this rank's shard of each batch of an epoch.

    The batches are the same for any number of ranks, and no image is dropped or repeated.
    """
    starts = list(range(0, images, batch_size))
    if len(starts) > 1 and images - starts[-1] == 1:
        starts.pop()  # BatchNorm cannot train on one image, so it joins the batch before
    result = []
    for start, stop in zip(starts, [*starts[1:], images], strict=True):
        size = stop - start
        if size < 2 * ranks:  # too few to divide: every rank computes the same gradient
            result.append(Shard(slice(start, stop), 1.0, size))
        else:
            low = size * rank // ranks
            high = size * (rank + 1) // ranks
            result.append(Shard(slice(start + low, start + high), (high - low) * ranks / size, size))
    return result
