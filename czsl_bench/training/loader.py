"""Turns an epoch's plan into batches."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from czsl_bench.api import Batch, Partner
from czsl_bench.experiments.spec import ExperimentSpec
from czsl_bench.features.stores import InputReader
from czsl_bench.model.module import Model
from czsl_bench.runtime import heartbeat
from czsl_bench.training.sampler import EpochPlan, Sampler, Samples


class TrainLoader:
    """Reads the training images of one seed, and puts them into batches."""

    def __init__(self, experiment: ExperimentSpec, reader: InputReader, device: torch.device, seed: int = 0) -> None:
        split = experiment.dataset.split
        self.chosen = torch.tensor(experiment.dataset.shots(experiment.settings.protocol.shots, seed))
        # `chosen` indexes the training images, and `rows` indexes all images of the dataset.
        self.rows = split.rows("train")[self.chosen.numpy()]
        codes = split.labels[self.rows]
        self.pairs = torch.tensor(split.decode(codes))
        self.labels = torch.tensor(np.stack([*split.decode(codes).T, np.searchsorted(split.seen, codes)]))
        self.reader = reader
        self.device = device
        self.ids = torch.tensor(experiment.dataset.keys[self.rows])

    def batches(self, epoch: EpochPlan, slices: Iterable[slice]) -> Iterator[tuple[Batch, Samples]]:
        """Yields each batch, together with the Samples of its main images, which are on the CPU.

        The epoch's labels are moved to the device once. A batch holds copies of them, so a method may modify it in
        place.
        """
        slices = list(slices)
        keys = epoch.keys.to(self.device)
        labels = [self.labels[:, samples.images].to(self.device).unbind() for samples in epoch.roles]
        found = [samples.found.to(self.device) for samples in epoch.roles[1:]]
        read = self.reader.read(
            [(self.chosen[role.images], role.views, role.second_views) for role in epoch.roles], slices
        )
        for places, (x, *others) in zip(slices, read, strict=True):
            partners = [
                Partner(own_x, _copy_of(attr, places), _copy_of(obj, places), _copy_of(own_found, places))
                for own_x, (attr, obj, _), own_found in zip(others, labels[1:], found, strict=True)
            ]
            attr, obj, pair, key = (_copy_of(column, places) for column in (*labels[0], keys))
            same_attr = partners[0] if len(partners) == 2 else None
            same_obj = partners[-1] if partners else None
            yield Batch(x, attr, obj, pair, key, same_attr, same_obj), epoch.roles[0].take(places)


def _copy_of(column: Tensor, places: slice) -> Tensor:
    return column[places].clone()


class LoadedTrainingSet:
    """Implements api.TrainingSet for one epoch. Every rank reads all requested images, so all get the same result."""

    def __init__(self, loader: TrainLoader, model: Model, sampler: Sampler, epoch: int, batch_size: int) -> None:
        self.attr, self.obj, self.pair = loader.labels.clone().unbind()
        self.id = loader.ids.clone()
        self._loader = loader
        self._model = model
        self._batch_size = batch_size
        self._sampler = sampler
        self._epoch = epoch

    def batches(self, rows: Tensor | None = None, own_views: bool = False) -> Iterator[Batch]:
        every_row = torch.arange(len(self.id))
        rows = every_row if rows is None else every_row[torch.as_tensor(rows).cpu()]
        whole = self._sampler.in_order(self._epoch, own_views)
        plan = EpochPlan(whole.keys[rows], (whole.roles[0].take(rows),))
        slices = [slice(start, start + self._batch_size) for start in range(0, len(rows), self._batch_size)]
        for batch, _ in self._loader.batches(plan, slices):
            heartbeat.beat()
            yield self._model.with_features(batch)
