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
    """The training batches."""

    def __init__(self, experiment: ExperimentSpec, reader: InputReader, device: torch.device, seed: int = 0) -> None:
        split = experiment.dataset.split
        self.chosen = torch.tensor(experiment.dataset.shots(experiment.settings.protocol.shots, seed))
        self.rows = split.rows("train")[self.chosen.numpy()]  # in the split; `chosen` counts the training images alone
        codes = split.labels[self.rows]
        self.pairs = torch.tensor(split.decode(codes))
        self.labels = torch.tensor(np.stack([*split.decode(codes).T, np.searchsorted(split.seen, codes)]))
        self.reader, self.device, self.ids = reader, device, torch.tensor(experiment.dataset.keys[self.rows])

    def batches(self, epoch: EpochPlan, slices: Iterable[slice]) -> Iterator[tuple[Batch, Samples]]:
        """Each batch, with the samples of its main images on the CPU.

        The epoch goes to the device once. A batch holds copies of its parts, so a method may do as it likes with them.
        """
        slices, keys = list(slices), epoch.keys.to(self.device)
        labels = [self.labels[:, samples.images].to(self.device).unbind() for samples in epoch.roles]
        found = [samples.found.to(self.device) for samples in epoch.roles[1:]]
        read = self.reader.read(
            [(self.chosen[role.images], role.views, role.second_views) for role in epoch.roles], slices
        )
        for places, (x, *others) in zip(slices, read, strict=True):
            partners = [
                Partner(own_x, _part(attr, places), _part(obj, places), _part(own_found, places))
                for own_x, (attr, obj, _), own_found in zip(others, labels[1:], found, strict=True)
            ]
            attr, obj, pair, key = (_part(column, places) for column in (*labels[0], keys))
            same_attr = partners[0] if len(partners) == 2 else None
            same_obj = partners[-1] if partners else None
            yield Batch(x, attr, obj, pair, key, same_attr, same_obj), epoch.roles[0].take(places)


def _part(column: Tensor, places: slice) -> Tensor:
    return column[places].clone()


class LoadedTrainingSet:
    """The api.TrainingSet of one epoch. Every rank reads all that is asked for, so that all get the same."""

    def __init__(self, loader: TrainLoader, model: Model, sampler: Sampler, epoch: int, batch_size: int) -> None:
        self.attr, self.obj, self.pair = loader.labels.clone().unbind()
        self.id = loader.ids.clone()
        self._loader, self._model, self._batch_size = loader, model, batch_size
        self._sampler, self._epoch = sampler, epoch

    def batches(self, rows: Tensor | None = None, own_views: bool = False) -> Iterator[Batch]:
        rows = torch.arange(len(self.id))[slice(None) if rows is None else torch.as_tensor(rows).cpu()]
        whole = self._sampler.in_order(self._epoch, own_views)
        plan = EpochPlan(whole.keys[rows], (whole.roles[0].take(rows),))
        slices = [slice(start, start + self._batch_size) for start in range(0, len(rows), self._batch_size)]
        for batch, _ in self._loader.batches(plan, slices):
            heartbeat.beat()
            yield self._model.featured(batch)
