"""Reads a batch's inputs from the bank or from the image files. Every returned tensor is a new copy."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from czsl_bench import devices
from czsl_bench.data.dataset import ImageSet
from czsl_bench.features import crops, streaming
from czsl_bench.features.backbones.base import Backbone
from czsl_bench.features.bank import Bank
from czsl_bench.features.bank_reader import BankReader
from czsl_bench.features.inputs import SECOND_VIEW, kind_of
from czsl_bench.features.viewing import Viewing, ViewMaker

_IMAGES_IN_A_PASS = 32
_IMAGES_IN_A_TASK = 4
SHARE_FOR_A_BANK = 1 / 3  # the fraction of a trial's GPU memory that a bank may take
_BYTES_IN_A_COPY = 64_000_000
Inputs = dict[str, Tensor]


class Wanted(NamedTuple):
    """A request for some kinds of input, for one view of each image, in the order of an epoch or an evaluation."""

    images: Tensor
    view_ids: Tensor
    kinds: Collection[str]


class Store(Protocol):
    """A source of inputs."""

    def read(self, wanted: Sequence[Wanted], slices: Sequence[slice]) -> Iterator[list[Inputs]]:
        """Yields, for each slice, the inputs of each request in `wanted`, by kind and on the device."""


class BankStore:
    """Reads features from a bank. On a GPU, it streams them at first, and later keeps a copy there if that fits."""

    def __init__(
        self,
        bank: Bank,
        kinds: Collection[str],
        device: torch.device,
        pool: Executor,
        gpu_share: float = 1.0,
        progress: Callable[[], None] = lambda: None,
    ) -> None:
        self.bank = bank
        self.device = device
        self.pool = pool
        self.progress = progress
        self.features = {kind: bank.open(kind) for kind in kinds}
        self.gpu_share = gpu_share
        self.on_device: Inputs = {}
        self.read_before = False

    def read(self, wanted: Sequence[Wanted], slices: Sequence[slice]) -> Iterator[list[Inputs]]:
        rows = [(each.images * self.bank.views + each.view_ids, each.kinds) for each in wanted]
        if not (memory := devices.memory(self.device)):
            return self._on_host(rows, slices)
        # We copy the bank only from the second pass on. By then the model has taken its memory, and a split that is
        # read only once is never copied.
        room = min(memory.free / 2, memory.total * self.gpu_share * SHARE_FOR_A_BANK)
        if self.read_before and not self.on_device and sum(map(self.bank.size, self.features)) <= room:
            with suppress(torch.OutOfMemoryError):  # keep streaming
                self.on_device = {kind: self._uploaded(reader) for kind, reader in self.features.items()}
        self.read_before = True
        return self._resident(rows, slices) if self.on_device else self._streamed(rows, slices)

    def _uploaded(self, reader: BankReader) -> Tensor:
        copy = torch.empty(reader.shape, dtype=torch.float16, device=self.device)
        step = max(_BYTES_IN_A_COPY // copy[0].nbytes, 1)
        for start in range(0, len(copy), step):
            copy[start : start + step] = torch.from_numpy(reader.take(np.arange(start, min(start + step, len(copy)))))
            self.progress()
        return copy

    def _on_host(self, rows: list[tuple[Tensor, Collection[str]]], slices: Sequence[slice]) -> Iterator[list[Inputs]]:
        for places in slices:
            yield [
                {kind: torch.from_numpy(self.features[kind].take(order.numpy()[places])).float() for kind in kinds}
                for order, kinds in rows
            ]

    def _resident(self, rows: list[tuple[Tensor, Collection[str]]], slices: Sequence[slice]) -> Iterator[list[Inputs]]:
        rows = [(order.to(self.device), kinds) for order, kinds in rows]
        for places in slices:
            yield [
                {kind: self.on_device[kind].index_select(0, order[places]).float() for kind in kinds}
                for order, kinds in rows
            ]

    def _streamed(self, rows: list[tuple[Tensor, Collection[str]]], slices: Sequence[slice]) -> Iterator[list[Inputs]]:
        def stage(places: slice) -> streaming.Staged:
            staged = streaming.Staged([{} for _ in rows], [])
            for (order, kinds), buffers in zip(rows, staged.buffers, strict=True):
                for kind in kinds:
                    reader = self.features[kind]
                    batch_rows = order.numpy()[places]
                    buffers[kind] = streaming.buffer((len(batch_rows), *reader.shape[1:]), torch.float16, self.device)
                    staged.tasks.append(functools.partial(reader.take, batch_rows, buffers[kind].numpy()))
            return staged

        for halves in streaming.stream(map(stage, slices), self.pool, self.device):
            yield [{kind: x.float() for kind, x in each.items()} for each in halves]


class PixelStore:
    """Decodes image files, and can run a frozen backbone on them. A numbered view equals that view in a bank."""

    def __init__(
        self,
        images: ImageSet,
        viewing: Viewing,
        frozen: Backbone | None,
        device: torch.device,
        pool: Executor,
        workers: int = 1,
    ) -> None:
        """`workers` is the number of the pool's threads."""
        self.images = images
        self.size = viewing.framing.size
        self.make = ViewMaker(viewing, workers)
        self.frozen = frozen
        self.device = device
        self.pool = pool
        numbered = isinstance(viewing.count, int) and viewing.count > 0
        self.view_keys = crops.view_keys(torch.tensor(images.keys), int(viewing.count)) if numbered else None

    def read(self, wanted: Sequence[Wanted], slices: Sequence[slice]) -> Iterator[list[Inputs]]:
        staged = (self._stage(wanted, places) for places in slices)
        images_in_a_pass = _IMAGES_IN_A_PASS * devices.scale(self.device)
        for decoded in streaming.stream(staged, self.pool, self.device):
            yield [
                self._inputs(view["pixels"], each.kinds, images_in_a_pass)
                for view, each in zip(decoded, wanted, strict=True)
            ]

    def _stage(self, wanted: Sequence[Wanted], places: slice) -> streaming.Staged:
        staged = streaming.Staged([], [])
        for each in wanted:
            images, view_ids = each.images[places], each.view_ids[places]
            keys = view_ids if self.view_keys is None else self.view_keys[images, view_ids]
            pixels = streaming.buffer((len(images), self.size, self.size, 3), torch.uint8, self.device)
            staged.buffers.append({"pixels": pixels})
            work = list(zip(images.tolist(), keys.tolist(), pixels.numpy(), strict=True))
            for start in range(0, len(work), _IMAGES_IN_A_TASK):
                staged.tasks.append(functools.partial(self._decode, work[start : start + _IMAGES_IN_A_TASK]))
        return staged

    def _decode(self, work: list[tuple[int, int, np.ndarray]]) -> None:
        for image, key, pixels in work:
            (pixels[:],) = self.make(self.images.paths[image], int(self.images.keys[image]), [key])

    def _inputs(self, pixels: Tensor, kinds: Collection[str], images_in_a_pass: int) -> Inputs:
        inputs = {"pixels": pixels}
        if features := [kind for kind in kinds if kind != "pixels"]:
            assert self.frozen is not None
            with torch.no_grad():
                passes = [self.frozen(batch, features) for batch in pixels.split(images_in_a_pass)]
            inputs |= {kind: torch.cat([each[kind] for each in passes]) for kind in features}
        return {kind: inputs[kind] for kind in kinds}


class InputReader:
    """Reads the named inputs of some images from a store, in one or two views."""

    def __init__(self, store: Store, names: Collection[str], keys: np.ndarray, device: torch.device) -> None:
        self.store = store
        self.device = device
        self.ids = torch.tensor(keys) if "id" in names else None
        first = [name for name in names if name != "id" and not name.endswith(SECOND_VIEW)]
        self.kinds = {"": first, SECOND_VIEW: [kind_of(name) for name in names if name.endswith(SECOND_VIEW)]}

    def read(self, roles: Sequence[tuple[Tensor, Tensor, Tensor]], slices: Sequence[slice]) -> Iterator[list[Inputs]]:
        """Yields, for each slice, the inputs of each role, such as the batch's images or their partners.

        A role is three tensors for a whole pass: the images, their views, and their second views.
        """
        wanted = {
            (role, suffix): Wanted(images, ids, kinds)
            for role, (images, *view_ids) in enumerate(roles)
            for ids, (suffix, kinds) in zip(view_ids, self.kinds.items(), strict=True)
            if kinds
        }
        ids = [] if self.ids is None else [self.ids[images].to(self.device) for images, _, _ in roles]
        for places, read in zip(slices, self.store.read(list(wanted.values()), slices), strict=True):
            inputs: list[Inputs] = [{} for _ in roles]
            for (role, suffix), by_kind in zip(wanted, read, strict=True):
                inputs[role] |= {kind + suffix: x for kind, x in by_kind.items()}
            for role, order in enumerate(ids):
                inputs[role]["id"] = order[places].clone()
            yield inputs
