"""Fills banks in a child that ends with the work, so that the command itself keeps no hold on a GPU."""

import functools
import math
import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from czsl_bench.config.settings import Protocol
from czsl_bench.data.dataset import ImageSet
from czsl_bench.errors import UserError, explain_os_error
from czsl_bench.features.extractor import Extractor
from czsl_bench.features.viewing import Viewing
from czsl_bench.launch.isolation.child import Child
from czsl_bench.launch.isolation.supervisor import ProcessLost, Supervisor

BankProgress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class BankJob:
    protocol: Protocol
    images: ImageSet
    viewing: Viewing
    kinds: Collection[str]


def fill_in_child(jobs: Sequence[BankJob], cache: Path, on: Sequence[torch.device], show: BankProgress) -> None:
    # Spawned, as a method's import may have started CUDA here.
    supervisor = Supervisor(_explain, math.inf, on_message=lambda progress: show(*progress), start_method="spawn")
    try:
        fault = supervisor.run(functools.partial(_fill, jobs, cache, on))
    except ProcessLost as lost:
        fault = f"While the feature bank was built, {lost}. The same command goes on from there."
    if fault:
        raise UserError(fault)


def _fill(jobs: Sequence[BankJob], cache: Path, on: Sequence[torch.device], child: Child) -> None:
    extractor_of = functools.lru_cache(1)(Extractor)

    def show(*progress: object) -> None:
        child.send(progress)

    for job in jobs:
        extractor = extractor_of(*Extractor.arguments(job.protocol))
        bank = extractor.bank(cache, job.images, job.viewing)
        extractor.fill(bank, job.images, job.viewing, job.kinds, functools.partial(show, job.images.name), on=on)


def _explain(error: BaseException) -> str:
    if isinstance(error, UserError):
        return str(error)
    return (isinstance(error, OSError) and explain_os_error(error)) or "".join(traceback.format_exception(error))
