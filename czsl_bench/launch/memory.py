"""Estimates a trial's memory from one training step, and finds the settings that make it fit."""

import errno
import functools
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from czsl_bench import devices
from czsl_bench.features.backbones import backbone_of
from czsl_bench.launch import gpus
from czsl_bench.launch.isolation.child_process import Child
from czsl_bench.launch.isolation.supervisor import STALL_TIMEOUT, ProcessLost, Supervisor
from czsl_bench.launch.tensor_tracker import TensorTracker, untouched_zeros
from czsl_bench.model.building import ModelSpec
from czsl_bench.model.made_up import made_up_batch
from czsl_bench.model.module import Model
from czsl_bench.scoring import blockwise, pair_cache
from czsl_bench.system import usable_memory

PROCESS_BYTES = 700_000_000  # Python, torch and Ray, before any model
_COPIES_OF_TRAINED = 4  # besides the gradient: two optimiser moments, the best weights, and a checkpoint being written
_ALLOCATOR_OVERHEAD = 1.2  # this also covers the buffers of kernels
_IMAGES_IN_A_FROZEN_PASS = 32
_SMALL_CHUNK = 256  # tokens
_TIMEOUT_IN_A_STEP = 60  # seconds; each operation of the step sends a heartbeat


@dataclass(frozen=True)
class Room:
    """The memory, in bytes, that is available for one rank's model."""

    size: float
    gpu: int | None = None  # the total memory of the rank's GPU, which determines the block sizes


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory that one rank needs, and the fix to suggest if it does not fit."""

    trains: bool = True
    memory: int = 0  # the bytes of one rank's model on its device; 0 if they could not be measured
    savings: Mapping[str, Any] = field(default_factory=dict)  # the train settings that are needed to reach `memory`
    # The bytes that scoring holds at once. They are part of `memory`, and with a GPU they may be in host memory.
    embeddings: int = 0
    fix: str = "Lower the method's widths, or train in the closed world and use `czsl-bench rescore`."


def estimate_memory(
    model_spec: ModelSpec, processes: int, room: Room, timeout: float = STALL_TIMEOUT, scored_images: int = 0
) -> MemoryEstimate:
    """Measures a method in a child process, so that a plugin cannot crash the driver.

    Errors in the plugin are ignored here, because its trials will report them.
    `scored_images` is the size of the larger of val and test.
    """
    estimates = [MemoryEstimate()]

    def note(estimate: MemoryEstimate | None) -> None:
        """Stores an estimate. The child sends None before it builds a model, which may be slow."""
        supervisor.timeout = min(timeout, _TIMEOUT_IN_A_STEP) if estimate else timeout
        if estimate:
            estimates.append(estimate)

    supervisor = Supervisor(str, timeout, Path(os.devnull), note)
    with suppress(ProcessLost), gpus.hidden():
        supervisor.run(functools.partial(_measure, model_spec, processes, room, scored_images))
    return estimates[-1]


def _savings(model_spec: ModelSpec) -> Iterator[dict[str, Any]]:
    """Yields settings that save more and more memory. They cost time, but do not change the experiment."""
    train = model_spec.settings.train
    needs = model_spec.needs
    yield {}
    recomputing = {} if train.gradient_checkpointing else {"gradient_checkpointing": True}
    if recomputing and (needs.text or needs.image_tower):
        yield recomputing
    # An adapter in the text tower draws its dropout masks for each chunk, so the chunk size would change its results.
    if needs.text and not needs.text_tower and not 0 < train.text_chunk <= _SMALL_CHUNK:
        yield {**recomputing, "text_chunk": _SMALL_CHUNK}


def _measure(model_spec: ModelSpec, processes: int, room: Room, scored_images: int, child: Child) -> None:
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    train = model_spec.settings.train
    images = math.ceil(min(train.batch_size, int(model_spec.vocabulary.seen_counts.sum())) / processes)
    images = min(images, train.micro_batch or images)
    estimate = MemoryEstimate()
    step = _Step(math.ceil(scored_images / processes))
    with devices.simulating_gpu(room.gpu) if room.gpu else nullcontext():
        for savings in _savings(model_spec):
            child.send(None)
            step.build(model_spec.with_memory_savings(savings))
            child.send(replace(estimate, trains=step.trains))
            memory = step.memory(images)
            estimate = MemoryEstimate(step.trains, memory, savings, step.embeddings or 0)
            child.send(estimate)
            if estimate.memory <= room.size or not step.trains:
                return
        while step.model and images >= 4:
            images //= 2
            if step.memory(images) <= room.size:
                fix = (
                    f"Set train.micro_batch to {images}. The batch size stays the same, and its gradient is "
                    "accumulated."
                )
                if step.model.owns_step:
                    fix = (
                        f"The method's own_step takes whole batches, so lower train.batch_size to {images * processes}."
                    )
                child.send(replace(estimate, fix=fix))
                return


class _Step:
    """Measures one training step of a model.

    If the step exceeds this machine's memory, the result is one byte more than that memory.
    """

    def __init__(self, scored_images: int) -> None:
        self.scored_images = scored_images
        self.embeddings: int | None = None

    def build(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.model: Model | None = None
        self.trains = True
        self.tracker = TensorTracker(usable_memory())
        try:
            self.model = model = spec.build(0, torch.device("cpu"))
        except (MemoryError, RuntimeError) as error:
            _raise_unless_out_of_memory(error)
            return
        self.trains = model.trains
        self.trained = [p for p in model.parameters() if p.requires_grad and model.takes_steps]
        for parameter in self.trained:
            parameter.grad = untouched_zeros(torch.empty_like(parameter, device="meta"))
        self.tracker.hold([*model.parameters(), *model.buffers(), *(parameter.grad for parameter in self.trained)])
        self.frozen_pass = self._frozen_pass()

    def memory(self, images: int) -> int:
        if self.model is None:
            return self.tracker.ceiling + 1
        try:
            step = self.tracker.peak_of(functools.partial(self._forward_and_backward, images)) if self.trained else 0
        except (MemoryError, OSError, RuntimeError) as error:
            _raise_unless_out_of_memory(error)
            return self.tracker.ceiling + 1
        if self.embeddings is None:
            self.embeddings = self._embeddings()
        copies = _COPIES_OF_TRAINED * sum(parameter.nbytes for parameter in self.trained)
        return int(self.tracker.held + copies + _ALLOCATOR_OVERHEAD * max(step, self.frozen_pass, self.embeddings))

    def _forward_and_backward(self, images: int) -> None:
        assert self.model is not None
        train = self.spec.settings.train
        self.model.train().method.start_epoch(train.epochs - 1)  # some methods need more memory after their first epoch
        with torch.autocast("cpu", torch.bfloat16, enabled=train.precision in ("bf16", "fp16")):
            total = functools.reduce(torch.add, self.model(made_up_batch(self.spec, images)).values())
        if total.requires_grad:
            total.backward()

    @torch.no_grad()
    def _embeddings(self) -> int:
        """Returns the bytes of a group of images, of the block that `score` gets, and of the cached pairs."""
        model = self.model
        images = self.scored_images
        cpu = torch.device("cpu")
        assert model is not None
        if not images:
            return 0
        try:
            with self.tracker:
                blockwise.start(model)
                x = model.features(made_up_batch(self.spec, 2).x)
                per_image = blockwise.bytes_per_row(model.method.embed_images(x))
                per_pair = blockwise.bytes_per_row(model.method.embed_pairs(model.method.seen[:2].clone()))
        except Exception:  # the estimate for the training step is still valid
            return 0
        group = min(blockwise.group_size(per_image, cpu), images)
        block = min(blockwise.IMAGE_BLOCK * devices.scale(cpu), images)
        vocabulary = self.spec.vocabulary
        pairs = len(vocabulary.seen) + len(vocabulary.unseen_in(self.spec.settings.protocol.world))
        kept_pairs = min(pairs * per_pair, pair_cache.MOST_BYTES) if group < images else 0
        return (group + block) * per_image + kept_pairs

    def _frozen_pass(self) -> int:
        """Returns the peak bytes of the frozen backbone, which runs in the trial if the features are not in a bank."""
        protocol = self.spec.settings.protocol
        kinds = self.spec.frozen_kinds
        if not kinds or (self.spec.uses_bank and protocol.views != "fresh"):
            return 0
        self.backbone = backbone_of(protocol)
        side = protocol.image_size
        pixels = torch.zeros(_IMAGES_IN_A_FROZEN_PASS, side, side, 3, dtype=torch.uint8)
        return self.tracker.peak_of(functools.partial(self.backbone, pixels, kinds))


def _raise_unless_out_of_memory(error: Exception) -> None:
    refused = isinstance(error, OSError) and error.errno == errno.ENOMEM
    torch_refused = "can't allocate memory" in str(error) or "not enough memory" in str(error)
    if not (refused or torch_refused or isinstance(error, MemoryError)):
        raise error
