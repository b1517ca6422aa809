"""Fills the feature banks that some experiments need."""

import functools
import logging
import math
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from czsl_bench.config.settings import Protocol
from czsl_bench.data.dataset import ImageSet
from czsl_bench.errors import UserError, explain_os_error, size, some
from czsl_bench.experiments.spec import ExperimentSpec
from czsl_bench.experiments.workspace import Workspace
from czsl_bench.features.extractor import Extractor
from czsl_bench.features.inputs import BLOCK, STAGES
from czsl_bench.features.viewing import Viewing
from czsl_bench.files import require_disk
from czsl_bench.launch.isolation.child_process import Child
from czsl_bench.launch.isolation.supervisor import ProcessLost, Supervisor
from czsl_bench.runtime.rank import Rank

log = logging.getLogger(__name__)
_LARGE = ("tokens", *STAGES, BLOCK)
BankProgress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class BankJob:
    protocol: Protocol
    images: ImageSet
    viewing: Viewing
    kinds: Collection[str]


def fill_banks(
    workspace: Workspace,
    experiments: Iterable[ExperimentSpec],
    show: BankProgress,
    on: Sequence[torch.device] = (),
    rank: Rank | None = None,
    apart: bool = False,
) -> None:
    """`on` these devices, or the CPU; if `apart`, in a child. With a `rank`, all ranks call this, and share it."""
    experiments = list(experiments)
    wanted = wanted_banks(experiments)
    if needed := bytes_to_bank(wanted):
        cure = "Lower protocol.views, set it to 'fresh', or move paths.cache."
        large = {
            one.run.method
            for one in experiments
            if one.banks and any(kind.startswith(_LARGE) for kind in one.model_spec.frozen_kinds)
        }
        if large:
            cure += f" Or leave out {some(sorted(large))}: stages, tokens and blocks take the most room."
        require_disk(workspace.paths.cache, needed, "The feature bank", cure)
        log.info(f"The feature bank will take {size(needed)} more in {workspace.paths.cache}.")
    for_a_child = []
    for experiment, part, kinds in wanted.values():
        protocol, images, bank = (
            experiment.settings.protocol,
            experiment.dataset.images(part),
            experiment.banks[part],
        )
        work = bank, images, experiment.viewing.for_split(part), kinds, functools.partial(show, images.name)
        if rank:
            workspace.extractor(protocol).fill_together(*work, rank.index, rank.gather, rank.device)
        elif apart and not all(map(bank.is_finished, kinds)):
            bank.hold()
            for_a_child.append(BankJob(protocol, images, experiment.viewing.for_split(part), kinds))
        else:
            workspace.extractor(protocol).fill(*work, on=on)
    if for_a_child:
        fill_in_child(for_a_child, workspace.paths.cache.absolute(), on, show)


WantedBanks = Mapping[Path, tuple[ExperimentSpec, str, set[str]]]


def wanted_banks(
    experiments: Iterable[ExperimentSpec], parts: tuple[str, ...] = ("train", "val", "test")
) -> WantedBanks:
    wanted: dict[Path, tuple[ExperimentSpec, str, set[str]]] = {}
    for experiment in experiments:
        for part, bank in experiment.banks.items():
            if part in parts and (part != "train" or experiment.reads_training_images):
                kinds = wanted.setdefault(bank.folder, (experiment, part, set()))[2]
                kinds.update(["pooled", *experiment.model_spec.frozen_kinds])
    return wanted


def bytes_to_bank(wanted: WantedBanks) -> int:
    return sum(
        experiment.banks[part].bytes_to_write(kind) for experiment, part, kinds in wanted.values() for kind in kinds
    )


def fill_in_child(jobs: Sequence[BankJob], cache: Path, on: Sequence[torch.device], show: BankProgress) -> None:
    """The child ends with the work, so that the command itself keeps no hold on a GPU."""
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
