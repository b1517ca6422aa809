"""What a command asks for, spelt out as experiments and seeds."""

import dataclasses
import functools
import itertools
import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from czsl_bench.config.cards import Preset
from czsl_bench.config.precedence import Source, UserSettings, preset_settings
from czsl_bench.config.settings import OTHER_WORLD, Settings
from czsl_bench.errors import Unsupported, UserError, some
from czsl_bench.experiments.spec import Experiment
from czsl_bench.experiments.workspace import Workspace
from czsl_bench.launch.isolation.imports import import_method
from czsl_bench.launch.isolation.supervisor import STALL_TIMEOUT
from czsl_bench.launch.memory import MemoryEstimate, Room, estimate_memory, with_savings
from czsl_bench.plugins import reads, registry
from czsl_bench.plugins.inheritance import starting_card
from czsl_bench.plugins.plugin import NoMethod, Plugin
from czsl_bench.records.formats import Record
from czsl_bench.records.identity import in_its_row, rescored
from czsl_bench.records.io import read_run
from czsl_bench.records.layout import RunsFolder
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.records.tuning import Tuning
from czsl_bench.sweeps.first_weights import FirstRow

log = logging.getLogger(__name__)


class ChangedReads(UserError):
    """It stops one experiment, and the others still run."""


@dataclass(frozen=True)
class SweepSpec:
    methods: Sequence[str]
    datasets: Sequence[str]
    config: UserSettings
    seeds: int = 1
    processes: int = 1
    variants: Mapping[str, Source] = field(default_factory=dict)
    tuned: bool = False  # use the settings that `tune` chose
    rescore: bool = False  # also score each seed in the other world
    cells: Sequence[Source] = (Source("The grid", {}),)


@dataclass
class PlannedExperiment:
    experiment: Experiment
    entry: registry.Entry
    folders: list[SeedFolder]  # one for each seed
    memory_estimate: MemoryEstimate = field(default_factory=MemoryEstimate)
    source: "PlannedExperiment | None" = None  # whose models it scores, if it is rescored

    def pending(self) -> list[int]:
        return [seed for seed, folder in enumerate(self.folders) if not folder.is_done()]

    def runs_once(self) -> None:
        del self.folders[1:]
        self.mark(trained=False)

    def fit_into(self, room: Room, timeout: float = STALL_TIMEOUT) -> None:
        """Measures a step, and takes the savings that it needs. They are outside the id, so the row stays the same."""
        experiment = self.experiment
        scored = max(len(experiment.dataset.split.rows(split)) for split in ("val", "test"))
        found = estimate_memory(experiment.model_spec, experiment.run.processes, room, timeout, scored)
        self.memory_estimate = found
        if found.savings:
            model_spec = with_savings(experiment.model_spec, found.savings)
            train = {**experiment.run.settings.train, **found.savings}
            run = experiment.run.model_copy(
                update={"settings": experiment.run.settings.model_copy(update={"train": train})}
            )
            self.experiment = dataclasses.replace(experiment, model_spec=model_spec, run=run)
        if found.savings and found.memory <= room.size:
            taken = " and ".join(f"train.{key} = {json.dumps(value)}" for key, value in found.savings.items())
            log.info(f"To fit in memory, {experiment.title} takes {taken}. That costs only time.")
        if not found.trains:
            self.runs_once()

    def mark(self, **marks: object) -> None:
        run = self.experiment.run.marked(**marks).model_copy(update={"seeds": len(self.folders)})
        self.experiment = dataclasses.replace(self.experiment, run=run)


def _one_row(alike: Sequence[PlannedExperiment]) -> PlannedExperiment:
    """A row goes by the variants that its seeds were trained as, so the user is told what to call the others."""
    kept, names = alike[-1], set()
    if kept.experiment.run.variant is None:  # a suite has variants throughout, or none
        return kept
    for folder in kept.folders:
        with suppress(UserError):  # no such record yet, or one that the sweep will set aside
            names.add(read_run(Record, folder.result).variant)
    if kept.pending():
        names.add(kept.experiment.run.variant)
    for experiment in (planned.experiment for planned in alike):
        if experiment.run.variant not in names:
            log.info(f"{experiment.title} is a row that has another name. Call it {experiment.run.identity()}.")
    return kept


class Plan:
    def __init__(
        self, spec: SweepSpec, load: Callable[[Plugin], object] = import_method, workspace: Workspace | None = None
    ) -> None:
        """`load` imports a method for the first time in this process."""
        self.spec, self.paths, self._load = spec, spec.config.paths, load
        self.workspace, self.runs = workspace or Workspace(self.paths), RunsFolder(self.paths.runs)
        self._stored_rows = functools.cache(lambda method: list(self.runs.rows_of(method)))
        self.refused: list[str] = []  # why some methods cannot run; the others still do
        by_folder: dict[str, list[PlannedExperiment]] = {}
        for planned in self._asked_for():
            by_folder.setdefault(self.runs.experiment(planned.experiment.run).name, []).append(planned)
        self.experiments = [_one_row(alike) for alike in by_folder.values()]
        if spec.rescore:
            self.experiments += [self._rescored(planned) for planned in self.experiments]
        self.require_something()

    def _asked_for(self) -> Iterator[PlannedExperiment]:
        spec = self.spec
        entries = {found[0].name: found for found in self._entries()}
        datasets = [self.workspace.dataset(wanted)[0].name for wanted in spec.datasets]
        for source in [None, *spec.variants.values(), spec.cells[0]]:
            config = spec.config.including(source) if source else spec.config
            config.check_scopes("method", entries, registry.methods())
            config.check_scopes("dataset", datasets, registry.datasets())
        return self._experiments(list(entries.values()))

    def require_something(self) -> None:
        if not self.experiments:
            raise UserError("\n".join(self.refused) or "There is nothing to run. Name a method and a dataset.")

    def earlier_runs(self) -> Path:
        """Where train.init_from is looked up."""
        return self.runs.root

    def identities(self) -> set[str]:
        return {planned.experiment.run.identity() for planned in self.experiments}

    def _entries(self) -> Iterator[list[registry.Entry]]:
        named = [registry.method_entries(wanted) for wanted in self.spec.methods if wanted != "all"]
        everything = list(registry.methods().values()) if "all" in self.spec.methods else []
        for found in [*everything, *named]:
            rivals = [entry for other in named for entry in other if entry.name == found[0].name]
            yield list(dict.fromkeys([*rivals, *found]))

    def _experiments(self, entries: list[list[registry.Entry]]) -> Iterator[PlannedExperiment]:
        loaded, skipped_folders = [], [folder.resolve() for _, folder in self.paths]
        for found in entries:
            try:
                entry = registry.only(found, "method")
                if len(found) > 1:
                    log.info(f"'{entry.name}' is your {entry.origin}, not the built-in method of that name.")
                self._load(plugin := Plugin.read(entry, skipped_folders))
                registry.method_card(entry)
                loaded.append((entry, plugin))
            except UserError as error:
                # methods/ may also hold packages of helpers.
                helpers = isinstance(error, NoMethod) and entry.is_folder and entry.name not in self.spec.methods
                if helpers and "all" in self.spec.methods:
                    log.info(f"Skipped {entry.origin}: it defines no method.")
                else:
                    self.refused.append(str(error))
        skipped: dict[str, dict[str, None]] = {}  # the methods, by the reason
        variants: list[str | None] = [*self.spec.variants] or [None]
        for dataset, (entry, plugin), variant, cell in itertools.product(
            self.spec.datasets, loaded, variants, self.spec.cells
        ):
            try:
                yield self._experiment(dataset, entry, plugin, variant, cell)
            except ChangedReads as error:
                self.refused.append(str(error))
            except Unsupported as error:
                if "all" not in self.spec.methods or entry.name in self.spec.methods:
                    raise
                skipped.setdefault(error.reason, {})[entry.name] = None
        for reason, names in skipped.items():
            log.info(f"Skipped {', '.join(names)}: {'each' if len(names) > 1 else 'it'} {reason}")

    def _experiment(
        self, dataset: str, entry: registry.Entry, plugin: Plugin, variant: str | None, cell: Source
    ) -> PlannedExperiment:
        config = self.spec.config
        if variant is not None:
            config = config.including(self.spec.variants[variant])
        config, data = config.including(cell), self.workspace.dataset(dataset)[1]
        tunings = Tuning.stored(self.runs.root, entry.name, data.name)
        if self.spec.tuned and not any(tuning.split == data.fingerprint for tuning in tunings):
            where = f"this split of {data.name}" if tunings else data.name
            raise Unsupported(entry.name, f"has not been tuned on {where}. Run `czsl-bench tune` first.")
        settings = self.workspace.settings(entry, plugin, dataset, config)
        if self.spec.tuned:
            # A search changes no part of the protocol, so the header of the untuned run tells which one is nearest.
            tunings = Tuning.nearest_first(tunings, self.workspace.experiment(plugin, dataset, settings).run)
            config = config.including(Source("the tuned settings", tunings[0].values)).including(cell)
            settings = self.workspace.settings(entry, plugin, dataset, config)
        planned = self.planned(entry, plugin, dataset, settings, variant)
        planned.experiment = dataclasses.replace(planned.experiment, cell=cell.values)
        run = planned.experiment.run
        if tuning := next((tuning for tuning in Tuning.nearest_first(tunings, run) if tuning.chose(settings)), None):
            planned.mark(tuned=(budget := tuning.budget_for(run)))
            if budget.origin and self.spec.tuned:
                log.warning(f"{planned.experiment.title} takes settings that were tuned with {budget.origin}.")
        preset = starting_card(entry, plugin.load()).presets.get(settings.preset or "", Preset())
        plain, chosen = preset_settings(preset, plugin.load().Config), run.choices()
        given = config.for_all_datasets(entry.name) - (tuning.values.keys() if tuning else set())
        planned.mark(changed=tuple(sorted(key for key in given if key in chosen and chosen[key] != plain.get(key))))
        return planned

    def planned(
        self, entry: registry.Entry, plugin: Plugin, dataset: str, settings: Settings, variant: str | None
    ) -> PlannedExperiment:
        """Under the id that its row shows. Nothing is written."""
        spec, first = self.spec, None
        if settings.train.init_from:
            first = FirstRow.find(
                self.earlier_runs(), settings.train.init_from, self.workspace.dataset(dataset)[1].name
            )
            settings = first.named_by_id(settings)
        experiment = self.workspace.experiment(plugin, dataset, settings, spec.processes, spec.seeds, variant)
        split = experiment.dataset.split
        run = in_its_row(experiment.run, self._stored_rows(entry.name), plugin, [*split.attrs, *split.objs])
        row = self.runs.row(run, self.runs.experiment(run))
        model_spec = dataclasses.replace(experiment.model_spec, plugin=dataclasses.replace(plugin, row=row.folder))
        experiment = dataclasses.replace(experiment, run=run, model_spec=model_spec)
        for seed, read in [] if plugin.built_in else row.reads_by_seed():
            if unlike := reads.changed(read, plugin.snapshot.root):
                raise ChangedReads(
                    f"{experiment.title} reads {some(unlike)}, which has changed since seed {seed} was trained, so "
                    f"that seed is not done. Restore it, or `czsl-bench remove {run.identity()}`.\n"
                    + reads.HOW_TO_DECLARE
                )
        planned = PlannedExperiment(experiment, entry, [self.runs.seed(run, seed) for seed in range(spec.seeds)])
        if first:
            planned.experiment = first.given_to(experiment, planned.pending())
        with suppress(UserError):  # no such record yet, or one that the sweep will set aside
            if not read_run(Record, planned.folders[0].result).marks.trained:
                planned.runs_once()
        return planned

    def _rescored(self, source: PlannedExperiment) -> PlannedExperiment:
        experiment, settings = source.experiment, source.experiment.settings
        protocol = settings.protocol.model_copy(update={"world": OTHER_WORLD[settings.protocol.world]})
        spec = dataclasses.replace(experiment.model_spec, settings=settings.model_copy(update={"protocol": protocol}))
        run = rescored(experiment.run, spec.settings, spec.plugin, spec.needs)
        folders = [self.runs.seed(run, seed) for seed in range(len(source.folders))]
        experiment = dataclasses.replace(experiment, model_spec=spec, run=run)
        return PlannedExperiment(experiment, source.entry, folders, source=source)

    def measure(self, room: Room, timeout: float = STALL_TIMEOUT) -> None:
        """Finds out what each unfinished experiment needs, and whether it has anything to train."""
        to_rescore = {id(planned.source) for planned in self.experiments if planned.pending()}
        for planned in self.experiments:
            if planned.source:  # which came earlier. To score takes no more than to train
                planned.memory_estimate = planned.source.memory_estimate
                if not planned.memory_estimate.trains:
                    planned.runs_once()
            elif planned.pending() or id(planned) in to_rescore:
                planned.fit_into(room, timeout)
