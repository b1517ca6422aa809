"""Builds a bank's missing chunks. Some threads decode images ahead, while others run the backbone on them."""

import copy
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from czsl_bench import devices
from czsl_bench.data.dataset import ImageSet
from czsl_bench.errors import UserError
from czsl_bench.features import crops
from czsl_bench.features.backbones.base import Backbone
from czsl_bench.features.bank import Bank
from czsl_bench.features.viewing import Viewing, ViewMaker

Progress = Callable[[int, int], None]  # gets the views done and the views to do
_LANES_ON_A_GPU = 2  # one copies and writes while the other computes
_MIN_VIEWS_IN_A_PASS = 16


@dataclass
class _Lane:
    """A thread that runs a backbone. It takes `chunks` chunks at a time, and runs `views` views in one forward pass."""

    backbone: Backbone
    chunks: int
    views: int


@dataclass
class Build:
    """The job of computing and writing a bank's missing chunks."""

    bank: Bank
    images: ImageSet
    viewing: Viewing
    missing: Mapping[str, set[int]]  # chunks, by kind
    backbone_name: str
    show: Progress

    def run(self, backbone: Backbone, on: Sequence[torch.device], threads: int) -> None:
        """Builds the chunks on the devices `on`, with `threads` threads for decoding."""
        make = ViewMaker(self.viewing, threads)
        lanes = [lane for device in on for lane in self._lanes(backbone, device, threads)]
        chunks = sorted(set().union(*self.missing.values()))
        done = 0
        total = sum(map(self._views_in, chunks))
        stop = threading.Event()
        taking = threading.Lock()
        showing = threading.Lock()

        def work(lane: _Lane, decoding: Iterator[tuple[int, Future[list[np.ndarray]]]]) -> None:
            nonlocal done
            try:
                while not stop.is_set():
                    with taking:
                        taken = list(itertools.islice(decoding, lane.chunks))
                    if not taken:
                        return
                    pixels = np.stack([view for _, decoded in taken for view in decoded.result()])
                    self._write([chunk for chunk, _ in taken], self._features(lane, torch.from_numpy(pixels)))
                    with showing:
                        done += len(pixels)
                        self.show(done, total)
            except BaseException:
                stop.set()
                raise

        self.show(0, total)
        with (
            exact_and_single_threaded(),
            ThreadPoolExecutor(threads) as decoders,
            ThreadPoolExecutor(len(lanes)) as runners,
        ):
            started = ((chunk, decoders.submit(self.pixels, chunk, make)) for chunk in chunks)
            decoding = devices.prefetch(started, max(sum(lane.chunks for lane in lanes), threads))
            try:
                for task in [runners.submit(work, lane, decoding) for lane in lanes]:
                    task.result()
            finally:
                stop.set()
        lanes.clear()
        torch.cuda.empty_cache()

    def pixels(self, chunk: int, make: ViewMaker) -> list[np.ndarray]:
        """Returns all views of a chunk's images, as uint8 [H, W, 3] arrays."""
        rows = self.bank.rows(chunk)
        keys = self.images.keys[rows]
        view_keys = crops.view_keys(torch.tensor(keys), self.bank.views).tolist()
        return [view for made in map(make, self.images.paths[rows], keys.tolist(), view_keys) for view in made]

    def _lanes(self, backbone: Backbone, device: torch.device, threads: int) -> list[_Lane]:
        in_a_chunk = self._views_in(0)
        if not devices.memory(device):
            return [_Lane(backbone, 1, in_a_chunk) for _ in range(threads)]
        views = pass_size(device, self.viewing.framing.size)
        backbone = copy.deepcopy(backbone).to(device)
        return [_Lane(backbone, max(views // in_a_chunk, 1), views) for _ in range(_LANES_ON_A_GPU)]

    def _views_in(self, chunk: int) -> int:
        return len(self.images.keys[self.bank.rows(chunk)]) * self.bank.views

    @torch.inference_mode()
    def _features(self, lane: _Lane, pixels: Tensor) -> dict[str, np.ndarray]:
        def in_passes(views: int) -> dict[str, np.ndarray]:
            passes = [self._float16_features(lane.backbone, batch) for batch in pixels.split(views)]
            if len(passes) == 1:
                return passes[0]
            return {kind: np.concatenate([each[kind] for each in passes]) for kind in self.missing}

        features, lane.views = devices.within_memory(in_passes, lane.views, _MIN_VIEWS_IN_A_PASS)
        return features

    def _float16_features(self, backbone: Backbone, pixels: Tensor) -> dict[str, np.ndarray]:
        halves = {kind: x.half() for kind, x in backbone(pixels.to(backbone.mean.device), self.missing).items()}
        if not all(features.isfinite().all() for features in halves.values()):
            raise UserError(f"{self.backbone_name} gives features that float16 cannot hold. Choose another backbone.")
        return {kind: features.cpu().numpy() for kind, features in halves.items()}

    def _write(self, chunks: list[int], features: Mapping[str, np.ndarray]) -> None:
        edges = itertools.pairwise(itertools.accumulate(map(self._views_in, chunks), initial=0))
        for chunk, (start, stop) in zip(chunks, edges, strict=True):
            for kind, wanted in self.missing.items():
                if chunk in wanted:
                    self.bank.write(kind, chunk, features[kind][start:stop])


def pass_size(device: torch.device, image_size: int) -> int:
    """Returns the number of views in one forward pass on a GPU.

    At 224 pixels, it is 64 with 8 GB and 576 with 80 GB.
    """
    return max(
        int(_MIN_VIEWS_IN_A_PASS * devices.scale(device) ** 2 * min(224 / image_size, 1) ** 2), _MIN_VIEWS_IN_A_PASS
    )


@contextmanager
def exact_and_single_threaded() -> Iterator[None]:
    """Makes torch use full float32 precision, deterministic kernels and one thread for each operation.

    One chunk for each core scales better than several cores on one chunk. It also makes the rounding independent of the
    number of cores.
    """
    threads = torch.get_num_threads()
    matmul = torch.get_float32_matmul_precision()
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("highest")
    try:
        with (
            torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
            devices.prebuilt_kernels_only(),
        ):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_float32_matmul_precision(matmul)
