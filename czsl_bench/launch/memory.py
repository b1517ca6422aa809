"""How much memory a trial will take, found before it starts from two very small batches."""

import functools
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from czsl_bench.features.backbones import load_backbone
from czsl_bench.features.inputs import feature_kinds
from czsl_bench.launch.isolation.child import Child
from czsl_bench.launch.isolation.supervisor import STALL_TIMEOUT, ProcessLost, Supervisor
from czsl_bench.training import heartbeat
from czsl_bench.training.loader import made_up_batch
from czsl_bench.training.model import ModelSpec

PROCESS_BYTES = 700_000_000  # Python, torch and Ray, before any model
_COPIES_OF_TRAINED = 5  # the gradient, two moments, the best so far, and a checkpoint being written
_ROOM_FOR_BACKWARD = 1.3
_SMALL_BATCHES = (4, 8)
_IMAGES_IN_A_FROZEN_PASS = 32
_TIMEOUT_IN_A_STEP = 60  # seconds; each of its operations is a heartbeat


@dataclass(frozen=True)
class MemoryEstimate:
    trains: bool = True
    memory: int = 0  # of one rank's model, on its device; 0 if it could not be measured


def estimate_memory(
    model_spec: ModelSpec, processes: int, ceiling: int, timeout: float = STALL_TIMEOUT
) -> MemoryEstimate:
    """Runs in a child, so that no plugin can take the driver down. A plugin's bugs are left for its trials to show."""
    estimates = [MemoryEstimate()]

    def note(estimate: MemoryEstimate) -> None:
        estimates.append(estimate)
        supervisor.timeout = min(timeout, _TIMEOUT_IN_A_STEP)  # the model is built

    supervisor = Supervisor(str, timeout, Path(os.devnull), note)
    with suppress(ProcessLost):
        supervisor.run(functools.partial(_measure, model_spec, processes, ceiling))
    return estimates[-1]


def _measure(model_spec: ModelSpec, processes: int, ceiling: int, child: Child) -> None:
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    train = model_spec.settings.train
    try:
        model = model_spec.build(0, torch.device("cpu"))
        tracker = _Tracker(ceiling)
        tracker.hold([*model.parameters(), *model.buffers()])
        frozen_pass = _frozen_pass(model_spec, tracker)
        if not model.trains:
            child.send(MemoryEstimate(False, tracker.held + frozen_pass))
            return
        child.send(MemoryEstimate())
        model.train().method.start_epoch(train.epochs - 1)  # some methods grow after their first
        images = min(train.batch_size, int(model_spec.vocabulary.seen_counts.sum())) / processes
        step = tracker.peak_for(images, lambda size: model(made_up_batch(model_spec, size)))
        trained = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
        total = tracker.held + _COPIES_OF_TRAINED * trained + max(_ROOM_FOR_BACKWARD * step, frozen_pass)
        child.send(MemoryEstimate(True, int(total)))
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            child.send(MemoryEstimate(True, ceiling + 1))


def _frozen_pass(model_spec: ModelSpec, tracker: "_Tracker") -> int:
    """Features that no bank holds come from a frozen backbone in the trial."""
    protocol, kinds = model_spec.settings.protocol, feature_kinds(model_spec.needs)
    if protocol.finetune or not kinds or (model_spec.uses_bank and protocol.views != "fresh"):
        return 0
    backbone, side = load_backbone(protocol.backbone, protocol.backbone_precision), protocol.image_size
    return tracker.peak_for(
        _IMAGES_IN_A_FROZEN_PASS, lambda size: backbone(torch.zeros(size, side, side, 3, dtype=torch.uint8), kinds)
    )


class _Tracker(TorchDispatchMode):
    """Sees every tensor that an operation takes or gives, so it finds a tower's weights wherever they are kept."""

    def __init__(self, ceiling: int) -> None:
        super().__init__()
        self.ceiling, self.known = ceiling, set[int]()
        self.held = self.made = self.peak = 0  # bytes that were there before; made here and still alive; their most

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation imports it

    def peak_for(self, images: float, work: Callable[[int], object]) -> int:
        peaks = []
        for size in _SMALL_BATCHES:
            self.peak = self.made
            with self:
                work(size)
            peaks.append(self.peak)
        for_each_image = max(peaks[1] - peaks[0], 0) / (_SMALL_BATCHES[1] - _SMALL_BATCHES[0])
        return int(peaks[0] + for_each_image * (images - _SMALL_BATCHES[0]))

    def hold(self, values: Any) -> None:
        self._count(values, "held")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        heartbeat.beat()
        self.hold((args, kwargs))
        self._count(result := func(*args, **(kwargs or {})), "made")
        self.peak = max(self.peak, self.made)
        if self.made > self.ceiling:
            raise MemoryError
        return result

    def _count(self, values: Any, total: str) -> None:
        def change(key: int, size: int) -> None:
            self.known ^= {key}
            setattr(self, total, getattr(self, total) + size)

        for tensor in tree_leaves(values):
            if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
                storage = tensor.untyped_storage()
                if id(storage) not in self.known:
                    change(id(storage), storage.nbytes())
                    weakref.finalize(storage, change, id(storage), -storage.nbytes())
