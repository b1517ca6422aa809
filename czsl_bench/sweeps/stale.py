"""Decides whether an experiment's stored seeds still count as done: whether today's code gives their results."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from czsl_bench.errors import UserError, list_names
from czsl_bench.experiments.probe import HOW_TO_DECLARE, USUAL_CAUSES
from czsl_bench.launch.child_probe import probe_in_new_python
from czsl_bench.model import checkpoints
from czsl_bench.plugins import opened_files
from czsl_bench.records.formats import FORMAT, Record
from czsl_bench.records.io import NewerFormat, read_run, reads_of
from czsl_bench.records.migrations import ledger_reads
from czsl_bench.records.probes import Probe
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.sweeps.planned import PlannedExperiment
from czsl_bench.version import __version__

log = logging.getLogger(__name__)


class ChangedBehaviour(UserError):
    """A method no longer behaves as it did for its stored seeds. The command's other experiments still run."""


class _StoredSeed(NamedTuple):
    seed: int
    reads: Mapping[str, str]
    probe: Probe | None


def require_unchanged(planned: PlannedExperiment, timeout: float) -> None:
    """Compares the experiment as it is now with its finished seeds and its checkpoints. It writes nothing."""
    stored, root = list(_stored_seeds(planned)), planned.experiment.model_spec.plugin.snapshot.root
    for seed, reads, _ in stored:
        if names := opened_files.changed(reads, root):
            raise _refusal(planned, f"reads {list_names(names)}, which has changed since seed {seed} was trained.")
    probes = {seed: probe for seed, _, probe in stored if probe}
    if probes and (now := planned.take_probe(timeout)):
        for seed, probe in probes.items():
            if isinstance(now, str) or now.differences(probe):
                _require_same_in_new_python(planned, seed, probe, now, timeout)
                planned.probe = probe  # so that the experiment's seeds stay together in tables
                return


def _require_same_in_new_python(
    planned: PlannedExperiment, seed: int, then: Probe, now: Probe | str, timeout: float
) -> None:
    """Refuses the experiment if a new process confirms the difference. Draws without a seed must raise no alarm."""
    differing = [] if isinstance(now, str) else now.differences(then)
    if not planned.experiment.inputs.image_probe.keys() & differing:
        again = probe_in_new_python(planned.experiment, timeout)
        if isinstance(now, str) and isinstance(again, str):
            cause = f"worked on a made-up batch when seed {seed} was trained, and now it fails:\n{now}\n{USUAL_CAUSES}"
            raise _refusal(planned, cause)
        if isinstance(again, Probe):
            unrepeatable = [] if isinstance(now, str) else now.differences(again)
            differing = [name for name in again.differences(then) if name not in unrepeatable]
    if differing:
        raise _refusal(
            planned,
            f"does not compute what it did when seed {seed} was trained. On a made-up batch, these have changed: "
            f"{list_names(differing)}. {USUAL_CAUSES}",
        )


def _refusal(planned: PlannedExperiment, cause: str) -> ChangedBehaviour:
    return ChangedBehaviour(
        f"{planned.experiment.title} {cause}\nIts stored seeds therefore do not count as done. Undo the change, or "
        f"delete them with `czsl-bench remove {planned.experiment.run.identity()}`. {HOW_TO_DECLARE}"
    )


def _stored_seeds(planned: PlannedExperiment) -> Iterator[_StoredSeed]:
    """Yields the finished and the interrupted seeds, except those that will be trained again anyway."""
    for folder in map(SeedFolder, planned.stored.finished):
        record = folder.record()
        if record and not planned.waits_for_parent(record.seed) and not planned.has_outdated_parent(folder):
            yield _StoredSeed(record.seed, reads_of(record, folder.path), record.probe)
    for path in sorted(planned.stored.folder.glob("seed-*[0-9]")):
        folder = SeedFolder(path)
        if folder.checkpoint.exists() and not folder.result.exists():
            with suppress(UserError):  # the seed's own job reports a damaged checkpoint
                history = checkpoints.load_notes(folder.checkpoint)["history"]
                reads = history.get("reads") or ledger_reads(planned.stored.folder) or {}
                probe = Probe.model_validate(history["probe"]) if history.get("probe") else None
                yield _StoredSeed(int(path.name.rpartition("-")[2]), reads, probe)


def set_aside_stale_records(experiments: Iterable[PlannedExperiment]) -> None:
    """Renames the damaged and the outdated records, so that their seeds count as missing."""
    for planned in experiments:
        records = [_kept_record(planned, folder) for folder in planned.folders if folder.result.exists()]
        if any(record and _was_edited_by_the_user(record, planned) for record in records):
            log.warning(
                f"The source of {planned.entry.name} has changed since its finished seeds, but its `version` has "
                "not, so they are kept. If you changed what it computes, raise that number."
            )


def _was_edited_by_the_user(record: Record, planned: PlannedExperiment) -> bool:
    """Returns whether the source has changed within one release. Between releases, built-in sources change anyway."""
    is_of_this_release = record.format == FORMAT and record.versions.get("czsl-bench") == __version__
    return is_of_this_release and record.content.source != planned.experiment.run.content.source


def _kept_record(planned: PlannedExperiment, folder: SeedFolder) -> Record | None:
    """Returns the seed's record, or sets it aside and returns None if it is damaged or outdated."""
    try:
        record = read_run(Record, folder.result)
    except NewerFormat:
        raise
    except UserError as error:
        folder.result.replace(folder.result.with_suffix(".damaged"))
        log.warning(f"{error} It was set aside, and its seed will be trained again.")
        return None
    parent = planned.parent_folders.get(record.seed)
    parent_was_set_aside = parent and parent.result.with_suffix(".outdated").exists() and not parent.is_done()
    if record.marks.outdated:
        cause = "is from before a correction"
    elif parent_was_set_aside or planned.has_outdated_parent(folder):
        cause = "comes from weights that its parent no longer has"
    else:
        return record
    folder.set_aside()
    log.warning(f"{folder.result} {cause}. It was set aside, and its seed will be computed again.")
    return None
