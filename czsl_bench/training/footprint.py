"""How much memory a trial will take, found before it starts from two very small batches."""

import logging
import multiprocessing
import warnings
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch
from torch import Tensor

from czsl_bench.api import Batch, Partner
from czsl_bench.training.experiment import Blueprint, Learner

log = logging.getLogger(__name__)
PROCESS_BYTES = 700_000_000  # Python, torch and Ray, before any model
_COPIES_OF_WEIGHTS = 6  # themselves, the gradient, two moments, the best so far, and a checkpoint being written
_ROOM_FOR_BACKWARD = 1.3
_SMALL_BATCHES = (4, 8)
_SECONDS_OF_SILENCE = 5


@dataclass(frozen=True)
class Footprint:
    trains: bool = True
    memory: int = 0  # of one rank's model, on its device


def footprint(blueprint: Blueprint, map_shape: tuple[int, ...], processes: int, ceiling: int) -> Footprint:
    """Runs in a child, so that no plugin can take the driver down. A plugin's bugs are left for its trials to show."""
    context = multiprocessing.get_context("fork")
    answers, sender = context.Pipe(duplex=False)
    child = context.Process(target=_measure, args=(blueprint, map_shape, processes, ceiling, sender), daemon=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads; the child starts none
        child.start()
    sender.close()
    try:
        if not answers.poll(_SECONDS_OF_SILENCE):
            log.info(f"Measuring the memory that {blueprint.plugin.name} needs.")
        answer: Footprint = answers.recv()
    except EOFError:
        answer = Footprint()
    finally:
        child.kill()
        child.join()
    return answer


def _measure(
    blueprint: Blueprint, map_shape: tuple[int, ...], processes: int, ceiling: int, sender: Connection
) -> None:
    torch.set_num_threads(1)
    try:
        learner = blueprint.build(0, torch.device("cpu"))
        weights = sum(parameter.nbytes for parameter in learner.parameters())
        if not learner.trains:
            sender.send(Footprint(False, weights))
            return
        learner.train().method.start_epoch(blueprint.settings.train.epochs - 1)  # some methods grow after their first
        small, large = (_kept_for_backward(learner, blueprint, map_shape, size, ceiling) for size in _SMALL_BATCHES)
        for_each_image = max(large - small, 0) / (_SMALL_BATCHES[1] - _SMALL_BATCHES[0])
        images = min(blueprint.settings.train.batch_size, int(blueprint.vocabulary.seen_counts.sum())) / processes
        kept = small + for_each_image * (images - _SMALL_BATCHES[0])
        sender.send(Footprint(True, int(_COPIES_OF_WEIGHTS * weights + _ROOM_FOR_BACKWARD * kept)))
    except BaseException as error:
        out_of_memory = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
        sender.send(Footprint(True, ceiling + 1 if out_of_memory else 0))


def _kept_for_backward(
    learner: Learner, blueprint: Blueprint, map_shape: tuple[int, ...], size: int, ceiling: int
) -> int:
    protocol, seen = blueprint.settings.protocol, torch.tensor(blueprint.vocabulary.seen)
    pair = torch.arange(size) % len(seen)

    def x() -> Tensor:
        if protocol.finetune:
            return torch.randint(256, (size, protocol.image_size, protocol.image_size, 3), dtype=torch.uint8)
        return (
            torch.rand(size, *map_shape).permute(0, 3, 1, 2) if learner.needs.maps else torch.rand(size, map_shape[-1])
        )

    attr, obj = seen[pair].unbind(1)
    partners = [Partner(x(), attr, obj, torch.ones(size, dtype=torch.bool)) for _ in range(2 * learner.needs.partners)]
    storages: dict[int, Tensor] = {}
    total = 0

    def note(tensor: Tensor) -> None:
        nonlocal total
        if tensor.layout == torch.strided and (storage := tensor.untyped_storage()).data_ptr() not in storages:
            storages[storage.data_ptr()] = tensor.detach()  # held, so that no other tensor gets its address
            total += storage.nbytes()
            if total > ceiling:
                raise MemoryError

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        learner(Batch(x(), attr, obj, pair, torch.arange(size), *partners))
    return total
