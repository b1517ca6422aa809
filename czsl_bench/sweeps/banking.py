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
from czsl_bench.errors import UserError, explain_os_error, format_size, list_names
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
_LARGE_KINDS = ("tokens", *STAGES, BLOCK)
BankProgress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class BankJob:
    """One feature bank that a child process must fill."""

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
    in_child: bool = False,
) -> None:
    """Computes the features that these experiments need and that are not stored yet.

    Args:
        show: Is called with the name of the images, the number of finished views, and the total.
        on: The devices to use. The default is the CPU.
        rank: If it is given, every rank must call this function, and the ranks share the work.
        in_child: If true, the work runs in a child process, so that this process holds no GPU.
    """
    experiments = list(experiments)
    wanted = wanted_banks(experiments)
    if needed := bytes_to_bank(wanted):
        fix = "Lower protocol.views, set it to 'fresh', or move paths.cache."
        large = {
            one.run.method
            for one in experiments
            if one.banks and any(kind.startswith(_LARGE_KINDS) for kind in one.model_spec.frozen_kinds)
        }
        if large:
            fix += f" Or leave out {list_names(sorted(large))}: stages, tokens and blocks take the most room."
        require_disk(workspace.paths.cache, needed, "The feature bank", fix)
        log.info(f"The feature bank will take {format_size(needed)} more in {workspace.paths.cache}.")
    for_a_child = []
    for experiment, split_name, kinds in wanted.values():
        protocol, images, bank = (
            experiment.settings.protocol,
            experiment.dataset.images(split_name),
            experiment.banks[split_name],
        )
        work = bank, images, experiment.viewing.for_split(split_name), kinds, functools.partial(show, images.name)
        if rank:
            workspace.extractor(protocol).fill_together(*work, rank.index, rank.gather, rank.device)
        elif in_child and not all(map(bank.is_finished, kinds)):
            bank.hold()
            for_a_child.append(BankJob(protocol, images, experiment.viewing.for_split(split_name), kinds))
        else:
            workspace.extractor(protocol).fill(*work, on=on)
    if for_a_child:
        fill_in_child(for_a_child, workspace.paths.cache.absolute(), on, show)


WantedBanks = Mapping[Path, tuple[ExperimentSpec, str, set[str]]]


def wanted_banks(
    experiments: Iterable[ExperimentSpec], split_names: tuple[str, ...] = ("train", "val", "test")
) -> WantedBanks:
    """Returns, for each bank's folder, an experiment that uses it, the split, and the kinds of features to store."""
    wanted: dict[Path, tuple[ExperimentSpec, str, set[str]]] = {}
    for experiment in experiments:
        for split_name, bank in experiment.banks.items():
            if split_name in split_names and (split_name != "train" or experiment.reads_training_images):
                kinds = wanted.setdefault(bank.folder, (experiment, split_name, set()))[2]
                kinds.update(["pooled", *experiment.model_spec.frozen_kinds])
    return wanted


def bytes_to_bank(wanted: WantedBanks) -> int:
    """Returns the disk space that the missing features will take."""
    return sum(
        experiment.banks[split_name].bytes_to_write(kind)
        for experiment, split_name, kinds in wanted.values()
        for kind in kinds
    )


def fill_in_child(jobs: Sequence[BankJob], cache: Path, on: Sequence[torch.device], show: BankProgress) -> None:
    """Fills the banks in a child process, which releases its GPUs when it ends."""
    # We spawn, because importing a method may have started CUDA here, and a fork would then fail.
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
