"""How much memory a trial will take, and what it must save to fit, found from one step before it starts."""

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
from czsl_bench.launch.isolation.child import Child
from czsl_bench.launch.isolation.supervisor import STALL_TIMEOUT, ProcessLost, Supervisor
from czsl_bench.launch.tensor_tracker import TensorTracker, untouched_zeros
from czsl_bench.model.building import ModelSpec
from czsl_bench.model.made_up import made_up_batch
from czsl_bench.scoring import blockwise, pair_cache
from czsl_bench.system import usable_memory

PROCESS_BYTES = 700_000_000  # Python, torch and Ray, before any model
_COPIES_OF_TRAINED = 4  # beside the gradient: two moments, the best so far, and a checkpoint being written
_ROOM_FOR_THE_ALLOCATOR = 1.2  # and for kernels' own buffers
_IMAGES_IN_A_FROZEN_PASS = 32
_SMALL_CHUNK = 256  # tokens
_TIMEOUT_IN_A_STEP = 60  # seconds; each of its operations is a heartbeat


@dataclass(frozen=True)
class Room:
    """What one rank's model can have."""

    size: float
    gpu: int | None = None  # the whole memory of its GPU, which sets the sizes of its work


@dataclass(frozen=True)
class MemoryEstimate:
    trains: bool = True
    memory: int = 0  # of one rank's model, on its device; 0 if it could not be measured
    savings: Mapping[str, Any] = field(default_factory=dict)  # the train settings that it takes to get that low
    embeddings: int = 0  # what scoring holds at once. It is part of `memory`, and beside a GPU it may be on the host
    cure: str = "Lower the method's widths, or train in the closed world and use `czsl-bench rescore`."


def estimate_memory(
    model_spec: ModelSpec, processes: int, room: Room, timeout: float = STALL_TIMEOUT, scored_images: int = 0
) -> MemoryEstimate:
    """Runs in a child, so that no plugin can take the driver down. A plugin's bugs are left for its trials to show.

    `scored_images` is the size of the larger of val and test.
    """
    estimates = [MemoryEstimate()]

    def note(estimate: MemoryEstimate | None) -> None:
        """None comes before a model is built, which may be slow."""
        supervisor.timeout = min(timeout, _TIMEOUT_IN_A_STEP) if estimate else timeout
        estimates.extend([estimate] if estimate else [])

    supervisor = Supervisor(str, timeout, Path(os.devnull), note)
    with suppress(ProcessLost), gpus.hidden():
        supervisor.run(functools.partial(_measure, model_spec, processes, room, scored_images))
    return estimates[-1]


def _savings(model_spec: ModelSpec) -> Iterator[dict[str, Any]]:
    """From none to all. Each costs time, and leaves the experiment what it is."""
    train, needs = model_spec.settings.train, model_spec.needs
    yield {}
    recomputing = {} if train.gradient_checkpointing else {"gradient_checkpointing": True}
    if recomputing and (needs.text or needs.image_tower):
        yield recomputing
    # An adapter in the text tower draws its dropout chunk by chunk.
    if needs.text and not needs.text_tower and not 0 < train.text_chunk <= _SMALL_CHUNK:
        yield {**recomputing, "text_chunk": _SMALL_CHUNK}


def _measure(model_spec: ModelSpec, processes: int, room: Room, scored_images: int, child: Child) -> None:
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    train = model_spec.settings.train
    images = math.ceil(min(train.batch_size, int(model_spec.vocabulary.seen_counts.sum())) / processes)
    images = min(images, train.micro_batch or images)
    estimate, step = MemoryEstimate(), _Step(math.ceil(scored_images / processes))
    with devices.standing_for(room.gpu) if room.gpu else nullcontext():
        for savings in _savings(model_spec):
            child.send(None)
            step.build(model_spec.with_savings(savings))
            child.send(replace(estimate, trains=step.trains))
            memory = step.memory(images)
            child.send(estimate := MemoryEstimate(step.trains, memory, savings, step.embeddings or 0))
            if estimate.memory <= room.size or not step.trains:
                return
        while step.model and (images := images // 2) >= 2:
            if step.memory(images) <= room.size:
                cure = f"Set train.micro_batch to {images}: the batch stays whole, and its gradient is summed in parts."
                if step.model.owns_step:
                    cure = f"Its own step takes whole batches, so lower train.batch_size to {images * processes}."
                child.send(replace(estimate, cure=cure))
                return


class _Step:
    """A training step of one model. Whatever this machine cannot even hold counts as a byte more than it has."""

    def __init__(self, scored_images: int) -> None:
        self.scored_images = scored_images
        self.embeddings: int | None = None

    def build(self, spec: ModelSpec) -> None:
        self.spec, self.model, self.trains = spec, None, True
        self.tracker = TensorTracker(usable_memory())
        try:
            self.model = model = spec.build(0, torch.device("cpu"))
        except (MemoryError, RuntimeError) as error:
            _require_lack_of_memory(error)
            return
        self.trains, self.trained = (
            model.trains,
            [p for p in model.parameters() if p.requires_grad and model.takes_steps],
        )
        for parameter in self.trained:
            parameter.grad = untouched_zeros(torch.empty_like(parameter, device="meta"))
        self.tracker.hold([*model.parameters(), *model.buffers(), *(parameter.grad for parameter in self.trained)])
        self.frozen_pass = self._frozen_pass()

    def memory(self, images: int) -> int:
        if self.model is None:
            return self.tracker.ceiling + 1
        try:
            step = self.tracker.peak_of(functools.partial(self._descend, images)) if self.trained else 0
        except (MemoryError, OSError, RuntimeError) as error:
            _require_lack_of_memory(error)
            return self.tracker.ceiling + 1
        if self.embeddings is None:
            self.embeddings = self._embeddings()
        copies = _COPIES_OF_TRAINED * sum(parameter.nbytes for parameter in self.trained)
        return int(self.tracker.held + copies + _ROOM_FOR_THE_ALLOCATOR * max(step, self.frozen_pass, self.embeddings))

    def _descend(self, images: int) -> None:
        assert self.model is not None
        train = self.spec.settings.train
        self.model.train().method.start_epoch(train.epochs - 1)  # some methods grow after their first
        with torch.autocast("cpu", torch.bfloat16, enabled=train.precision in ("bf16", "fp16")):
            total = functools.reduce(torch.add, self.model(made_up_batch(self.spec, images)).values())
        if total.requires_grad:
            total.backward()

    @torch.no_grad()
    def _embeddings(self) -> int:
        """Counts a group of images, the copy of one block that `score` gets, and the pairs kept between groups."""
        model, images, cpu = self.model, self.scored_images, torch.device("cpu")
        assert model is not None
        if not images:
            return 0
        try:
            with self.tracker:
                blockwise.start(model)
                x = model.features(made_up_batch(self.spec, 2).x)
                per_image = blockwise.bytes_per_row(model.method.embed_images(x))
                per_pair = blockwise.bytes_per_row(model.method.embed_pairs(model.method.seen[:2].clone()))
        except Exception:  # the step's estimate still stands
            return 0
        group = min(blockwise.group_size(per_image, cpu), images)
        block = min(blockwise.IMAGE_BLOCK * devices.scale(cpu), images)
        vocabulary = self.spec.vocabulary
        pairs = len(vocabulary.seen) + len(vocabulary.unseen_in(self.spec.settings.protocol.world))
        kept_pairs = min(pairs * per_pair, pair_cache.MOST_BYTES) if group < images else 0
        return (group + block) * per_image + kept_pairs

    def _frozen_pass(self) -> int:
        """Features that no bank holds come from a frozen backbone in the trial."""
        protocol, kinds = self.spec.settings.protocol, self.spec.frozen_kinds
        if not kinds or (self.spec.uses_bank and protocol.views != "fresh"):
            return 0
        self.backbone, side = backbone_of(protocol), protocol.image_size
        pixels = torch.zeros(_IMAGES_IN_A_FROZEN_PASS, side, side, 3, dtype=torch.uint8)
        return self.tracker.peak_of(functools.partial(self.backbone, pixels, kinds))


def _require_lack_of_memory(error: Exception) -> None:
    refused = isinstance(error, OSError) and error.errno == errno.ENOMEM
    torch_refused = "can't allocate memory" in str(error) or "not enough memory" in str(error)
    if not (refused or torch_refused or isinstance(error, MemoryError)):
        raise error
