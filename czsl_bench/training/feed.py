"""Turns picks of images and views into what a learner takes: from the bank, or by decoding them."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from czsl_bench.api import Batch, Needs, Partner
from czsl_bench.data import views
from czsl_bench.data.backbones import Backbone, load_backbone
from czsl_bench.data.bank import Bank
from czsl_bench.data.dataset import ImageSet
from czsl_bench.data.images import read_image
from czsl_bench.training.experiment import Experiment, method_input
from czsl_bench.training.sampler import Epoch, Picks

_IMAGES_IN_A_PASS = 32
_SHARE_OF_GPU_FOR_A_BANK = 0.25


class Store(Protocol):
    def request(self, images: Tensor, view_ids: Tensor) -> Callable[[], Tensor]:
        """Starts any slow work in the background. Calling the result waits for it."""


class BankStore:
    def __init__(self, bank: Bank, needs: Needs, device: torch.device, gpu_share: float) -> None:
        kind = "maps" if needs.maps else "pooled"
        self.features, self.views, self.device = bank.open(kind), bank.views, device
        self.on_gpu: Tensor | None = None
        if (
            device.type == "cuda"
            and bank.size(kind) < _SHARE_OF_GPU_FOR_A_BANK * gpu_share * torch.cuda.mem_get_info(device)[0]
        ):
            self.on_gpu = torch.empty(self.features.shape, dtype=torch.float16, device=device)
            for rows in torch.arange(len(self.on_gpu)).split(1024):
                self.on_gpu[rows] = torch.from_numpy(self.features.take(rows.numpy())).to(device)

    def request(self, images: Tensor, view_ids: Tensor) -> Callable[[], Tensor]:
        def gather() -> Tensor:
            rows = images * self.views + view_ids
            if self.on_gpu is None:
                x = torch.from_numpy(self.features.take(rows.numpy())).to(self.device).float()
            else:
                x = self.on_gpu[rows.to(self.device)].float()
            return x.permute(0, 3, 1, 2) if x.dim() == 4 else x

        return gather


class PixelStore:
    """Gives pixels, or a frozen backbone's features of them."""

    def __init__(
        self,
        images: ImageSet,
        size: int,
        augment: bool,
        frozen: Backbone | None,
        needs: Needs,
        device: torch.device,
        pool: Executor,
    ) -> None:
        self.paths, self.size, self.augment = images.paths, size, augment
        self.frozen, self.needs, self.device, self.pool = frozen, needs, device, pool

    def _view(self, image: int, chance: np.ndarray) -> np.ndarray:
        decoded = read_image(self.paths[image])
        return (
            views.training_view(decoded, self.size, chance) if self.augment else views.centre_view(decoded, self.size)
        )

    def request(self, images: Tensor, view_ids: Tensor) -> Callable[[], Tensor]:
        pending = self.pool.map(self._view, images.tolist(), views.crop_draws(view_ids))

        def collect() -> Tensor:
            pixels = torch.from_numpy(np.stack(list(pending))).to(self.device)
            if self.frozen is None:
                return pixels
            with torch.no_grad():
                return torch.cat(
                    [method_input(self.frozen(some), self.needs) for some in pixels.split(_IMAGES_IN_A_PASS)]
                )

        return collect


def open_store(
    experiment: Experiment, part: str, device: torch.device, pool: Executor, gpu_share: float = 1.0
) -> Store:
    protocol, needs = experiment.settings.protocol, experiment.blueprint.needs
    if part in experiment.banks:
        return BankStore(experiment.banks[part], needs, device, gpu_share)
    frozen = None if protocol.finetune else load_backbone(protocol.backbone, protocol.backbone_precision).to(device)
    augment = part == "train" and protocol.views == "fresh"
    return PixelStore(experiment.dataset.images(part), protocol.image_size, augment, frozen, needs, device, pool)


class Feed:
    """The training batches."""

    def __init__(self, experiment: Experiment, store: Store, device: torch.device) -> None:
        split = experiment.dataset.split
        codes = split.labels[split.rows("train")]
        self.pairs = torch.tensor(split.decode(codes))
        self.labels = torch.tensor(np.stack([*split.decode(codes).T, np.searchsorted(split.seen, codes)]))
        self.store, self.device = store, device

    def batches(self, epoch: Epoch, slices: Iterable[slice]) -> Iterator[tuple[Batch, Picks]]:
        """Each batch with the picks of its main images. The next one is decoded while this one is used."""
        waiting = None
        for places in slices:
            requested = self._request(epoch, places)
            if waiting:
                yield waiting()
            waiting = requested
        if waiting:
            yield waiting()

    def _request(self, epoch: Epoch, places: slice) -> Callable[[], tuple[Batch, Picks]]:
        roles = [picks.take(places) for picks in epoch.roles]
        inputs = [self.store.request(picks.images, picks.views) for picks in roles]

        def assemble() -> tuple[Batch, Picks]:
            labels = [self.labels[:, picks.images].to(self.device) for picks in roles]
            x, (attr, obj, pair) = inputs[0](), labels[0]
            partners = [
                Partner(wait(), own[0], own[1], picks.found.to(self.device))
                for wait, own, picks in zip(inputs[1:], labels[1:], roles[1:], strict=True)
            ]
            return Batch(x, attr, obj, pair, epoch.keys[places].to(self.device), *partners), roles[0]

        return assemble
