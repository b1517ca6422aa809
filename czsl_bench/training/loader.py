"""Turns an epoch's plan into batches."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor

import numpy as np
import torch
from torch import Tensor

from czsl_bench.api import Batch, Partner
from czsl_bench.features.backbones import backbone_of
from czsl_bench.features.inputs import kind_of
from czsl_bench.features.stores import BankStore, InputReader, PixelStore, Store
from czsl_bench.training import heartbeat
from czsl_bench.training.experiment import Experiment
from czsl_bench.training.model import Model, ModelSpec
from czsl_bench.training.sampler import EpochPlan, Samples


def open_reader(
    experiment: Experiment, part: str, device: torch.device, pool: Executor, gpu_share: float = 1.0, workers: int = 1
) -> InputReader:
    spec, protocol, images = experiment.model_spec, experiment.settings.protocol, experiment.dataset.images(part)
    kinds = spec.frozen_kinds
    store: Store
    if part in experiment.banks:
        store = BankStore(experiment.banks[part], kinds, device, pool, gpu_share, heartbeat.beat)
    else:
        frozen = backbone_of(protocol).to(device) if kinds else None
        store = PixelStore(images, experiment.viewing.for_part(part), frozen, device, pool, workers)
    return InputReader(store, spec.stored_inputs, images.keys, device)


class TrainLoader:
    """The training batches."""

    def __init__(self, experiment: Experiment, reader: InputReader, device: torch.device, seed: int = 0) -> None:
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
            same_attr, same_obj = [None, None, *partners][-2:]
            yield Batch(x, attr, obj, pair, key, same_attr, same_obj), epoch.roles[0].take(places)


def _part(column: Tensor, places: slice) -> Tensor:
    return column[places].clone()


class LoadedTrainingSet:
    """The api.TrainingSet of one epoch. Every rank reads all that is asked for, so that all get the same."""

    def __init__(self, loader: TrainLoader, model: Model, plan: EpochPlan, batch_size: int) -> None:
        """`plan` is in the images' own order."""
        self.attr, self.obj, self.pair = loader.labels.clone().unbind()
        self.id = loader.ids.clone()
        self._loader, self._model, self._plan, self._batch_size = loader, model, plan, batch_size

    def batches(self, rows: Tensor | None = None) -> Iterator[Batch]:
        rows = torch.arange(len(self.id))[slice(None) if rows is None else torch.as_tensor(rows).cpu()]
        plan = EpochPlan(self._plan.keys[rows], (self._plan.roles[0].take(rows),))
        slices = [slice(start, start + self._batch_size) for start in range(0, len(rows), self._batch_size)]
        for batch, _ in self._loader.batches(plan, slices):
            heartbeat.beat()
            yield self._model.featured(batch)


def made_up_batch(spec: ModelSpec, size: int) -> Batch:
    """Random inputs and real labels, in the form that a Model takes."""

    def made_up(name: str) -> Tensor:
        if kind_of(name) == "pixels":
            side = spec.settings.protocol.image_size
            return torch.randint(256, (size, side, side, 3), dtype=torch.uint8)
        shape = spec.vocabulary.input_shapes[name if name in spec.vocabulary.input_shapes else kind_of(name)]
        return (
            torch.arange(size)
            if name == "id"
            else torch.rand(size, *((*shape[1:], shape[0]) if len(shape) == 3 else shape))
        )

    def inputs() -> dict[str, Tensor]:
        return {name: made_up(name) for name in spec.stored_inputs}

    seen, needs = torch.tensor(spec.vocabulary.seen), spec.needs
    pair = torch.arange(size) % len(seen)
    attr, obj = seen[pair].unbind(1)
    same_attr, same_obj = (
        Partner(inputs(), attr, obj, torch.ones(size, dtype=torch.bool)) if wanted else None
        for wanted in (needs.partners, needs.partners or needs.rare_partner)
    )
    return Batch(inputs(), attr, obj, pair, torch.arange(size), same_attr, same_obj)
