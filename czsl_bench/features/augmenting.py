"""Runs torchvision's transforms so that each view depends only on the image and a key.

The transforms draw from the global random generator, which a process's threads share with dropout. They therefore run
in worker processes, which are seeded again for every view.
"""

import multiprocessing
import os
import queue
import random
import signal
import traceback
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from czsl_bench import system
from czsl_bench.data.images import own_size_limit, read_image
from czsl_bench.errors import UserError
from czsl_bench.features.crops import Framing, centre_view

_MOST_SPAWNED_WORKERS = 4  # each loads its own copy of torch


@dataclass(frozen=True)
class Augmentation:
    """A built-in augmentation, or the transform in a user's file."""

    name: str  # a built-in name, or the path of a transform file
    source: str  # the text of the transform file
    framing: Framing

    @cached_property
    def _transform(self) -> Callable[[Image.Image], Any]:
        from torchvision import transforms as T

        flip = T.RandomHorizontalFlip()
        named = {
            "flip": [flip],
            "mild": [flip, T.RandomPerspective(), T.RandomRotation(5)],
            "randaugment": [T.RandomResizedCrop(self.framing.size), flip, T.RandAugment()],
        }
        if self.name in named:
            return T.Compose(named[self.name])
        _seed(0)
        namespace: dict[str, Any] = {"__name__": "transform", "__file__": self.name}
        exec(compile(self.source, self.name, "exec"), namespace)
        transform: Callable[[Image.Image], Any] | None = namespace.get("transform")
        if not callable(transform):
            raise UserError(f"{self.name} defines no `transform`. Write `transform = transforms.Compose([...])` there.")
        return transform

    def views(self, path: Path, image_key: int, view_keys: Sequence[int]) -> list[np.ndarray]:
        """Returns one uint8 [H, W, 3] view for each key. This reseeds the global generators, so call it in a worker."""
        image = read_image(path, image_key)
        transform = self._transform
        made = []
        if self.name in ("flip", "mild"):
            image = Image.fromarray(centre_view(image, self.framing))
        for key in view_keys:
            _seed(key)
            made.append(self._as_pixels(transform(image.copy()), path))
        return made

    def _as_pixels(self, view: Any, path: Path) -> np.ndarray:
        if isinstance(view, torch.Tensor) and view.dtype == torch.uint8 and view.dim() == 3:
            pixels = view.permute(1, 2, 0).numpy()
        elif isinstance(view, Image.Image):
            pixels = np.asarray(view.convert("RGB"))
        else:
            raise UserError(
                f"The transform of {self.name} gives a {getattr(view, 'dtype', '')} {type(view).__name__}. It must "
                "give a PIL image or a uint8 tensor: leave out ToTensor and Normalize, as the backbone does that."
            )
        size = self.framing.size
        if pixels.shape != (size, size, 3):
            height, width, channels = pixels.shape
            raise UserError(
                f"The transform of {self.name} gives {width} x {height} pixels in {channels} channels for {path.name}, "
                f"and protocol.image_size asks for {size} x {size} in 3. The transform gets the whole image, so it "
                "must resize or crop it."
            )
        return pixels


def _seed(key: int) -> None:
    seed = (key ^ key >> 32) % 2**32
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


class Augmenters:
    """Worker processes that serve `count` calling threads. They end with this object, or with this process."""

    def __init__(self, augmentation: Augmentation, count: int) -> None:
        import torchvision  # noqa: F401  # imported before the fork, so that each worker need not

        self.name = augmentation.name
        self.idle = queue.SimpleQueue[Connection]()
        context: Any = multiprocessing.get_context(system.START_METHOD)
        if system.START_METHOD != "fork":
            count = min(count, _MOST_SPAWNED_WORKERS)
        for _ in range(count):
            ours, theirs = context.Pipe()
            with theirs:
                process = context.Process(target=_serve, args=(augmentation, theirs, ours), daemon=True)
                process.start()
            weakref.finalize(self, _end, process, os.getpid())
            self.idle.put(ours)

    def views(self, path: Path, image_key: int, view_keys: Sequence[int]) -> list[np.ndarray]:
        """Runs `Augmentation.views` in an idle worker."""
        worker = self.idle.get()
        try:
            worker.send((path, image_key, view_keys))
            answer: list[np.ndarray] | str = worker.recv()
        except (EOFError, ConnectionError):
            answer = f"A process that runs the augmentation {self.name} ended abruptly, on {path}."
        finally:
            self.idle.put(worker)
        if isinstance(answer, str):
            raise UserError(answer)
        return answer


def _end(process: multiprocessing.process.BaseProcess, owner: int) -> None:
    if os.getpid() == owner:  # a later fork has a copy of the object
        process.kill()
        process.join()


def _serve(augmentation: Augmentation, requests: Connection, parents_end: Connection) -> None:
    parents_end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    torch.set_default_dtype(torch.float32)  # a method may have chosen another, which would change the draws
    while True:
        try:
            request = requests.recv()
        except (EOFError, ConnectionError):
            return
        try:
            with own_size_limit():
                requests.send(augmentation.views(*request))
        except UserError as error:
            requests.send(str(error))
        except (Exception, SystemExit) as error:
            lines = [
                frame.lineno
                for frame in traceback.extract_tb(error.__traceback__)
                if frame.filename == augmentation.name
            ]
            where = f", line {lines[-1]}," if lines else ""
            requests.send(f"{augmentation.name}{where} failed on {request[0].name}: {type(error).__name__}: {error}")
