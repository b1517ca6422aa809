"""Relates stored seeds to each other: a derived seed to its parent, and an old record to newer ones of its backbone."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from czsl_bench.records.formats import AnyRun, Parent, Record, Run
from czsl_bench.records.probes import Probe

PROBE = "probe"  # the key in `reads` that keeps apart the seeds whose probes differ


def completed(runs: Sequence[AnyRun]) -> list[AnyRun]:
    """Returns the runs in the same order, each completed with the facts that only the other runs can supply."""
    return _with_probe_groups(_with_parents(_with_backbone_configs(runs)))


def parent_of(child: Run, parent: Run) -> Parent:
    """Describes the experiment whose weights `child` starts from or rescores."""
    child_conditions = child.conditions()
    parent_conditions = parent.conditions()
    parent_settings = dict(parent.settings.protocol)
    child_settings = dict(child.settings.protocol)
    differing = {
        name: parent_settings.get(name, "default")
        for name in parent_settings | child_settings
        if parent_conditions.get(name) != child_conditions.get(name)
    }
    if parent.content.backbone == child.content.backbone and not parent.content.backbone_config:
        differing.pop("backbone", None)  # an earlier format did not record the configuration
    if child.marks.rescored:
        del differing["world"]
    inherited = parent.parent.protocol if parent.parent else {}
    return Parent(id=parent.identity(), method=parent.method, protocol=inherited | differing)


def is_outdated(child: Record, parents: Sequence[Record]) -> bool:
    """Returns whether a derived seed came from other weights than its parent has now.

    Args:
        child: The record of a second stage or of a rescored model.
        parents: The records of its parent experiment.
    """
    same_seed = [parent for parent in parents if parent.seed == child.seed]
    if same_seed and child.parent_weights and all(parent.weights for parent in same_seed):
        return all(parent.marks.outdated or parent.weights != child.parent_weights for parent in same_seed)
    # There is no digest to compare if the format is older, or if the parent's seed was removed. The times then decide:
    # a parent that finished after its child must have been trained again.
    finished = child.times.get("finished")
    if same_seed and all(parent.marks.outdated for parent in same_seed):
        return True
    times = [parent.times.get("finished", "") for parent in same_seed or parents]
    return bool(finished and times) and min(times) > finished


def _with_backbone_configs(runs: Sequence[AnyRun]) -> list[AnyRun]:
    """Gives an old record the backbone configuration of the newer records that have the same weights and name."""
    configs = defaultdict(set)
    for run in runs:
        if run.content.backbone_config:
            configs[_backbone_key(run)].add(run.content.backbone_config)
    result = []
    for run in runs:
        found = configs.get(_backbone_key(run), ()) if configs and not run.content.backbone_config else ()
        result.append(run.with_backbone_config(*found) if len(found) == 1 else run)
    return result


def _backbone_key(run: Run) -> tuple[object, ...]:
    return run.content.backbone, run.settings.protocol.backbone, getattr(run.settings.protocol, "resize", "imagenet")


def _with_parents(runs: list[AnyRun]) -> list[AnyRun]:
    derived = [index for index, run in enumerate(runs) if run.is_derived]
    if not derived:
        return runs
    ids = [run.identity() for run in runs]
    places = defaultdict(list)  # the indices into `runs`, by id
    for index, identity in enumerate(ids):
        places[identity].append(index)
    parent_ids = {identity: _parent_id(runs[own[0]], runs, places) for identity, own in places.items()}
    runs = list(runs)
    done = set[int]()

    def complete(index: int) -> None:
        if index in done:
            return
        done.add(index)
        parents = places.get(parent_ids[ids[index]] or "", [])
        for place in parents:  # a parent may itself be derived
            complete(place)
        if parents:
            runs[index] = _with_parent(runs[index], [runs[place] for place in parents])

    for index in derived:
        complete(index)
    return runs


def _parent_id(run: Run, runs: Sequence[Run], places: dict[str, list[int]]) -> str | None:
    if run.parent:
        return run.parent.id
    if not run.marks.rescored:
        return run.settings.train.get("init_from")
    return next((identity for identity, own in places.items() if _was_rescored_as(runs[own[0]], run)), None)


def _was_rescored_as(trained: Run, rescored: Run) -> bool:
    """Returns whether `rescored` came from `trained`. Before format 4, a rescored run did not name its parent."""
    if trained.marks.rescored or trained.method != rescored.method:
        return False
    if trained.settings.protocol.world == rescored.settings.protocol.world:
        return False
    if trained.conditions() | {"world": None} != rescored.conditions() | {"world": None}:
        return False
    theirs, ours = trained.choices(), rescored.choices()
    return all(theirs[key] == ours[key] for key in theirs.keys() & ours.keys() - {"rescored"})


def _with_parent(child: AnyRun, parents: Sequence[Run]) -> AnyRun:
    """Gives the child its parent's description and marks. `parents` are the parent's records, failures and plans."""
    records = [run for run in parents if isinstance(run, Record)]
    same_seed = [record for record in records if record.seed == child.seed]
    if child.parent is None:
        parent = [*same_seed, *records, *parents][0]
        child = child.model_copy(update={"parent": parent_of(child, parent)}).inheriting(parent.marks)
    return child.marked(outdated=True) if isinstance(child, Record) and is_outdated(child, records) else child


def _with_probe_groups(runs: list[AnyRun]) -> list[AnyRun]:
    """Separates the seeds of one experiment whose probes differ.

    Such seeds can come from two commands that ran at the same time, or in two folders.
    """
    probes = defaultdict[Any, dict[int, Probe]](dict)
    for index, run in enumerate(runs):
        if isinstance(run, Record) and run.probe:
            probes[run.identity()][index] = run.probe
    for own in probes.values():
        groups = _group_numbers(own.values())
        if max(groups) > 1:
            for index, group in zip(own, groups, strict=True):
                reads = getattr(runs[index], "reads") | {PROBE: str(group)}  # noqa: B009 (it is a Record)
                runs[index] = runs[index].model_copy(update={"reads": reads})
    return runs


def _group_numbers(probes: Iterable[Probe]) -> list[int]:
    """Numbers the probes from 1, so that those which agree get the same number."""
    distinct: list[Probe] = []
    numbers = []
    for probe in probes:
        place = next((place for place, other in enumerate(distinct) if not probe.differences(other)), len(distinct))
        if place == len(distinct):
            distinct.append(probe)
        numbers.append(place + 1)
    return numbers
