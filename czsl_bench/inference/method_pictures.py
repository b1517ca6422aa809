"""Implements `czsl-bench inspect`, which draws a method's own pictures for a few training images."""

import textwrap
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.neighbors import NearestNeighbors
from torch.utils._pytree import tree_leaves

from czsl_bench.api import Heatmap, Retrieval
from czsl_bench.data.images import read_image
from czsl_bench.errors import UserError, printable
from czsl_bench.experiments.readers import open_reader
from czsl_bench.features.crops import centre_view
from czsl_bench.plotting import plain_text
from czsl_bench.scoring import blockwise
from czsl_bench.scoring.evaluator import Evaluator
from czsl_bench.training.loader import TrainLoader
from czsl_bench.training.sampler import EpochPlan, Sampler

_NEIGHBOURS = 4
_ROLES = {"image": 0, "same_attr": 1, "same_obj": -1}


class Panel(NamedTuple):
    """One image in the grid, with its heatmap or with whether it was rightly retrieved."""

    title: str
    row: int  # the image's index in the split
    weights: np.ndarray | None = None
    right: bool | None = None


def _examples(evaluator: Evaluator, loader: TrainLoader, count: int, seed: int) -> EpochPlan:
    """Chooses the training images to show.

    If the method uses partners, it prefers images whose partners combine into an unseen pair that occurs in val.
    """
    split = evaluator.experiment.dataset.split
    epoch = Sampler(loader.pairs, 0, seed, evaluator.model.needs).epoch(0)
    order = np.arange(len(epoch.keys))
    if len(epoch.roles) == 3:
        _, same_attr, same_obj = epoch.roles
        made_up = loader.pairs[same_obj.images, 0] * len(split.objs) + loader.pairs[same_attr.images, 1]
        order = np.lexsort(
            (~np.isin(made_up, split.unseen("closed", "val")), ~(same_attr.found & same_obj.found).numpy())
        )
    places = torch.tensor(order[:count])
    return EpochPlan(epoch.keys[places], tuple(samples.take(places) for samples in epoch.roles))


def _columns(evaluator: Evaluator, count: int, seed: int) -> Iterator[list[Panel]]:
    experiment = evaluator.experiment
    model = evaluator.model
    device = evaluator.rank.device
    loader = TrainLoader(
        experiment, open_reader(experiment, "train", device, evaluator.pool), device, model.method.task.seed
    )
    examples = _examples(evaluator, loader, count, seed)
    batch, _ = next(loader.batches(examples, [slice(None)]))
    offered = model.method.pictures(model.with_features(batch))
    if not offered:
        raise UserError(
            f"{experiment.run.method} offers no pictures. A method adds them with pictures(batch). Try --show."
        )
    for picture in offered:
        if isinstance(picture, Heatmap):
            rows = loader.rows[examples.roles[_ROLES[picture.over]].images.numpy()]
            title = f"{picture.over.replace('_', ' ')}: {picture.title}"
            yield [Panel(title, row, weights) for row, weights in zip(rows, picture.weights.cpu().numpy(), strict=True)]
        else:
            yield from _nearest(evaluator, picture)


def _vectors(embeddings: blockwise.Embeddings) -> np.ndarray:
    return torch.cat([tensor.reshape(len(tensor), -1) for tensor in tree_leaves(embeddings)], dim=1).cpu().numpy()


def _nearest(evaluator: Evaluator, picture: Retrieval) -> Iterator[list[Panel]]:
    split = evaluator.experiment.dataset.split
    rows = split.rows("val")
    reader = open_reader(evaluator.experiment, "val", evaluator.rank.device, evaluator.pool)
    blockwise.start(evaluator.model)
    embedded = _vectors(blockwise.embed_images(evaluator.model, reader, torch.arange(len(rows))))
    index = NearestNeighbors(n_neighbors=min(_NEIGHBOURS, len(rows)), metric="cosine").fit(embedded)
    nearest = rows[index.kneighbors(_vectors(picture.queries), return_distance=False)]
    codes = (picture.pairs[:, 0] * len(split.objs) + picture.pairs[:, 1]).cpu().numpy()
    for column in nearest.T:
        yield [
            Panel(f"near {picture.title} {' '.join(pair)}", row, right=split.labels[row] == code)
            for row, code, pair in zip(column, codes, split.names(codes), strict=True)
        ]


def draw_pictures(evaluator: Evaluator, count: int, seed: int) -> Figure:
    """Draws the result of the method's `pictures` hook for `count` training images."""
    split = evaluator.experiment.dataset.split
    framing = evaluator.experiment.viewing.framing
    columns = list(_columns(evaluator, count, seed))
    with plain_text():
        figure = Figure((1.5 * len(columns), 2.0 * len(columns[0])), layout="constrained")
        for panels, all_axes in zip(
            columns, figure.subplots(len(columns[0]), len(columns), squeeze=False).T, strict=True
        ):
            for panel, axes in zip(panels, all_axes, strict=True):
                axes.imshow(
                    centre_view(read_image(split.folder / split.images[panel.row]), framing), extent=(0, 1, 0, 1)
                )
                if panel.weights is not None:
                    axes.imshow(panel.weights, extent=(0, 1, 0, 1), cmap="inferno", alpha=0.55, interpolation="bicubic")
                label = " ".join(split.names(split.labels[[panel.row]])[0])
                axes.set_title(textwrap.fill(printable(panel.title), 24), fontsize=7)
                colour = {True: "green", False: "firebrick", None: "black"}[panel.right]
                axes.set_xlabel(textwrap.fill(printable(label), 24), fontsize=7, color=colour)
                axes.set(xticks=[], yticks=[], frame_on=False)
    return figure
