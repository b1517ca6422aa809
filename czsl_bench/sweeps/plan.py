"""Turns what a command asks for into experiments and seeds. Planning writes nothing."""

import functools
import itertools
import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from czsl_bench.config.cards import Preset
from czsl_bench.config.precedence import Source, UserSettings, preset_settings
from czsl_bench.config.settings import Settings
from czsl_bench.errors import Unsupported, UserError, list_names, printable
from czsl_bench.experiments.continuing import continuing
from czsl_bench.experiments.presets import chosen_settings
from czsl_bench.experiments.resolve import resolve
from czsl_bench.experiments.sources import FromDataset
from czsl_bench.experiments.spec import ExperimentSpec
from czsl_bench.experiments.workspace import Workspace
from czsl_bench.launch.isolation.imports import import_method
from czsl_bench.launch.isolation.supervisor import STALL_TIMEOUT
from czsl_bench.launch.memory import Room
from czsl_bench.plugins import registry
from czsl_bench.plugins.inheritance import starting_card
from czsl_bench.plugins.plugin import NoMethod, Plugin
from czsl_bench.records.formats import Run
from czsl_bench.records.layout import RunsFolder
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.records.tuned_settings import Tuning
from czsl_bench.sweeps.parents import NamedStage, own_parent, stored_parent
from czsl_bench.sweeps.planned import PlannedExperiment
from czsl_bench.sweeps.stale import ChangedBehaviour, require_unchanged
from czsl_bench.sweeps.suite_file import Suite

log = logging.getLogger(__name__)
_NO_CELL = Source("The grid", {})


@dataclass(frozen=True)
class SweepSpec:
    """Everything that a command and its suite ask for."""

    methods: Sequence[str]
    datasets: Sequence[str]
    config: UserSettings
    seeds: int = 1
    processes: int = 1
    variants: Mapping[str, Source] = field(default_factory=dict)
    tuned: bool = False  # use the settings that `tune` chose
    rescore: bool = False  # also score each seed in the other world
    cells: Sequence[Source] = (_NO_CELL,)
    only_variant: str | None = None
    only_seeds: Collection[int] | None = None
    parent_methods: Sequence[str] = ()  # the methods of this command or its suite, which train.init_from may name
    suite: Suite = field(default_factory=Suite.empty)
    variant_cells: Mapping[str, Sequence[Source]] = field(default_factory=dict)  # of each variant's own grid
    name: str | None = None  # what --name gave


@dataclass(frozen=True)
class Request:
    """One method on one dataset, in one variant and one cell of the grid."""

    dataset: str
    entry: registry.Entry
    plugin: Plugin
    variant: str | None
    cell: Source
    variant_cell: Source = field(default_factory=lambda: _NO_CELL)

    @property
    def cell_values(self) -> dict[str, Any]:
        return {**self.cell.values, **self.variant_cell.values}


class Plan:
    """The experiments of a command, each with the seeds that are done and those that are missing.

    Args:
        load: Imports a method for the first time in this process.
        timeout: The seconds after which a method that hangs in its probe is stopped.
    """

    def __init__(
        self,
        spec: SweepSpec,
        load: Callable[[Plugin], object] = import_method,
        workspace: Workspace | None = None,
        timeout: float = STALL_TIMEOUT,
    ) -> None:
        self.spec = spec
        self.paths = spec.config.paths
        self.workspace = workspace or Workspace(self.paths)
        self.runs = RunsFolder(self.paths.runs)
        self._load = load
        self.refused: list[str] = []  # why some experiments cannot run; the others still do
        self.requests: dict[PlannedExperiment, Request] = {}
        self._stored_experiments = functools.cache(lambda method: list(self.runs.experiments_of(method)))
        self._plugins: dict[registry.Entry, Plugin] = {}
        self.asked_for = list(self._asked_for())  # with repeats, and without the parents that they need
        self._asked_ids = {planned.experiment.run.identity() for planned in self.asked_for}
        if spec.name is not None:
            _require_usable_name(spec.name, self.asked_for)
        self.experiments = _without_repeats(_with_parents(self.asked_for))
        if spec.rescore:
            rescored = list(map(self._rescored, self.asked_for))
            self.asked_for += rescored
            self.experiments = _without_repeats([*self.experiments, *rescored])
        self._drop_changed(timeout)
        self.require_something()

    def identities(self) -> set[str]:
        """Returns the ids of the experiments."""
        return {planned.experiment.run.identity() for planned in self.experiments}

    def without_added_parents(self) -> list[PlannedExperiment]:
        """Returns the experiments that the command named, without the parents that they need."""
        return [planned for planned in self.experiments if planned.experiment.run.identity() in self._asked_ids]

    def require_something(self) -> None:
        """Raises UserError if no experiment is left to run."""
        if not self.experiments:
            raise UserError("\n".join(self.refused) or "There is nothing to run. Name a method and a dataset.")

    def measure(self, room: Room, timeout: float = STALL_TIMEOUT) -> None:
        """Finds out how much memory each unfinished experiment needs, and whether it has anything to train."""
        to_rescore = [each.parent for each in self.experiments if each.experiment.is_rescored and each.pending()]
        for planned in self.experiments:
            if planned.parent and planned.experiment.is_rescored:  # scoring takes no more memory than training
                planned.memory_estimate = planned.parent.memory_estimate
                if not planned.memory_estimate.trains:
                    planned.runs_once()
            elif planned.pending() or planned in to_rescore:
                planned.fit_into(room, timeout)

    def with_values(self, planned: PlannedExperiment, values: Mapping[str, Any]) -> ExperimentSpec:
        """Resolves an experiment of this plan again, as if these settings had been given on the command line."""
        request = self.requests[planned]
        config = UserSettings((*self._config(request).sources, Source("The search space", values)))
        return self._resolved(request, self._settings(request, config), planned.experiment.parent)

    def planned(
        self,
        entry: registry.Entry,
        experiment: ExperimentSpec,
        parent: PlannedExperiment | None = None,
        parent_folders: Mapping[int, SeedFolder] | None = None,
    ) -> PlannedExperiment:
        """Finds the folders of an experiment's seeds. `parent_folders` are those of a parent outside this plan."""
        experiment = continuing(experiment, self._stored_experiments(experiment.run.method), self.workspace)
        run = experiment.run
        stored = self.runs.stored_experiment(run, self.runs.experiment(run))
        plugin = replace(experiment.model_spec.plugin, experiment_folder=stored.folder)
        experiment = replace(experiment, model_spec=replace(experiment.model_spec, plugin=plugin))
        folders = [self.runs.seed(run, seed) for seed in range(run.seeds)]
        if parent:
            parent_folders = dict(enumerate(parent.folders))
        planned = PlannedExperiment(
            experiment, entry, stored, folders, self.spec.only_seeds, parent, parent_folders or {}
        )
        first = folders[0].record()
        if first and not first.marks.trained:
            planned.runs_once()
        if not parent:
            planned.require_finished_parent()
        return planned

    def _asked_for(self) -> Iterator[PlannedExperiment]:
        spec = self.spec
        methods = _entries(spec.methods)
        datasets = [self.workspace.dataset(wanted)[0].name for wanted in spec.datasets]
        for source in [None, *spec.variants.values(), spec.cells[0], *(own[0] for own in spec.variant_cells.values())]:
            config = spec.config.including(source) if source else spec.config
            config.check_scopes("method", methods, registry.methods())
            config.check_scopes("dataset", datasets, registry.datasets())
        entries = list(self._loadable(methods))
        skipped: dict[str, dict[str, None]] = {}  # the methods' names, by the reason
        for request in self._requests(entries):
            entry = request.entry
            try:
                yield self._plan(request)
            except Unsupported as error:
                if "all" not in spec.methods or entry.name in spec.methods:
                    raise
                skipped.setdefault(error.reason, {})[entry.name] = None
        for reason, names in skipped.items():
            log.info(f"Skipped {', '.join(names)}: {'each' if len(names) > 1 else 'it'} {reason}")

    def _requests(self, entries: Sequence[registry.Entry]) -> Iterator[Request]:
        spec = self.spec
        for dataset, entry in itertools.product(spec.datasets, entries):
            for variant in spec.suite.variants_of(entry.name):
                if spec.only_variant in (None, variant):
                    for cells in itertools.product(spec.cells, spec.variant_cells.get(variant or "", [_NO_CELL])):
                        yield Request(dataset, entry, self._plugin(entry), variant, *cells)

    def _loadable(self, methods: Mapping[str, list[registry.Entry]]) -> Iterator[registry.Entry]:
        for found in methods.values():
            try:
                entry = registry.only(found, "method")
                if len(found) > 1:
                    log.info(f"'{entry.name}' is your {entry.origin}, not the built-in method of that name.")
                self._plugin(entry)
                registry.method_card(entry)
            except UserError as error:
                # methods/ may also hold packages of helpers.
                is_helper = isinstance(error, NoMethod) and entry.is_folder and entry.name not in self.spec.methods
                if is_helper and "all" in self.spec.methods:
                    log.info(f"Skipped {entry.origin}: it defines no method.")
                else:
                    self.refused.append(str(error))
            else:
                yield entry

    def _plugin(self, entry: registry.Entry) -> Plugin:
        if entry not in self._plugins:
            plugin = Plugin.read(entry, [folder.resolve() for _, folder in self.paths])
            plugin.watch_opened_files()
            self._load(plugin)
            self._plugins[entry] = plugin
        return self._plugins[entry]

    def _config(self, request: Request) -> UserSettings:
        config = self.spec.config
        if request.variant is not None:
            config = config.including(self.spec.variants[request.variant])
        return config.including(Source("The grid", request.cell_values))

    def _settings(self, request: Request, config: UserSettings) -> Settings:
        return chosen_settings(self.workspace, request.entry, request.plugin, request.dataset, config)

    def _resolved(
        self, request: Request, settings: Settings, parent: Run | None = None, rescored: bool = False
    ) -> ExperimentSpec:
        source = FromDataset(self.workspace, request.dataset)
        experiment = resolve(request.plugin, source, settings.model_dump(), self.spec.processes, parent, rescored)
        return experiment.annotated(seeds=self.spec.seeds, variant=request.variant, cell=request.cell_values)

    def _plan(self, request: Request, children: Sequence[Request] = ()) -> PlannedExperiment:
        """Plans one request. `children` are the requests that wait for it, so they cannot be its parents too."""
        config = self._config(request)
        _, dataset = self.workspace.dataset(request.dataset)
        tunings = Tuning.stored(self.runs.root, request.entry.name, dataset.name)
        if self.spec.tuned and not any(tuning.split == dataset.fingerprint for tuning in tunings):
            where = f"this split of {dataset.name}" if tunings else dataset.name
            raise Unsupported(request.entry.name, f"has not been tuned on {where}. Run `czsl-bench tune` first.")
        settings = self._settings(request, config)
        if self.spec.tuned:
            # A search does not change the protocol, so the untuned experiment tells which search is nearest.
            tunings = Tuning.nearest_first(tunings, self._resolved(request, settings).run)
            config = config.including(Source("the tuned settings", tunings[0].values))
            config = config.including(Source("The grid", request.cell_values))
            settings = self._settings(request, config)
        if self.spec.name and settings.train.init_from == self.spec.name:
            raise UserError(f"--name and train.init_from are both '{self.spec.name}'. Give the new stage another name.")
        if not settings.train.init_from:
            planned = self.planned(request.entry, self._resolved(request, settings))
        elif parent := self._planned_parent(request, settings.train.init_from, children):
            planned = self.planned(request.entry, self._resolved(request, settings, parent.experiment.run), parent)
        else:
            header, folders = stored_parent(self.runs.root, settings.train.init_from, dataset.name)
            planned = self.planned(request.entry, self._resolved(request, settings, header), parent_folders=folders)
        self._mark_choices(planned, settings, config, tunings)
        self.requests[planned] = request
        return planned

    def _planned_parent(self, child: Request, wanted: str, children: Sequence[Request]) -> PlannedExperiment | None:
        """Returns the experiment of this command or its suite that train.init_from names, if there is one."""
        methods = _entries(self.spec.parent_methods)
        dataset = self.workspace.dataset(child.dataset)[0].name
        suite = self.spec.suite
        # A variant's own grid stays with the child, so that all its cells start from one trained model.
        shared = replace(child, variant_cell=_NO_CELL)
        stages = []
        for method in methods:
            for variant in suite.variants_of(method):
                values = self._config(replace(shared, variant=variant)).user_values(method, dataset)
                at_defaults = not suite.changes(variant, method, dataset)
                stages.append(NamedStage(method, variant, str(values.get("train.init_from", "")), at_defaults))
        stage = own_parent(wanted, NamedStage(child.entry.name, child.variant, wanted), stages)
        if stage is None:
            return None
        if stage.variant and suite.variants[stage.variant].grid:
            raise UserError(f"train.init_from = '{wanted}' has a grid, so it is several experiments. Name only one.")
        entry = registry.only(methods[stage.method], "method")
        request = replace(shared, entry=entry, plugin=self._plugin(entry), variant=stage.variant)
        if request in children:
            names = list_names(each.variant or each.entry.name for each in (*children, child))
            raise UserError(f"train.init_from goes in a circle through {names}. One stage must start from nothing.")
        return self._plan(request, [*children, shared])

    def _mark_choices(
        self, planned: PlannedExperiment, settings: Settings, config: UserSettings, tunings: Sequence[Tuning]
    ) -> None:
        """Notes whether the settings came from a search, and in which of them the user overrode the preset."""
        run = planned.experiment.run
        method = planned.experiment.model_spec.plugin.load()
        given = config.for_all_datasets(planned.entry.name)
        if tuning := next((tuning for tuning in Tuning.nearest_first(tunings, run) if tuning.chose(settings)), None):
            budget = tuning.budget_for(run)
            planned.mark(tuned=budget)
            given -= tuning.values.keys()
            if budget.origin and self.spec.tuned:
                log.warning(f"{planned.experiment.title} takes settings that were tuned with {budget.origin}.")
        preset = starting_card(planned.entry, method).presets.get(settings.preset or "", Preset())
        plain = preset_settings(preset, method.Config)
        chosen = run.choices()
        planned.mark(changed=tuple(sorted(key for key in given if key in chosen and chosen[key] != plain.get(key))))

    def _rescored(self, parent: PlannedExperiment) -> PlannedExperiment:
        trained = parent.experiment
        experiment = self._resolved(self.requests[parent], trained.settings, trained.run, rescored=True)
        planned = self.planned(parent.entry, experiment.annotated(seeds=len(parent.folders)), parent)
        self.requests[planned] = self.requests[parent]
        return planned

    def _drop_changed(self, timeout: float) -> None:
        """Refuses each experiment whose method no longer behaves as it did for its stored seeds."""
        for planned in list(self.experiments):
            try:
                if planned.parent and planned.parent not in self.experiments:
                    raise ChangedBehaviour(f"{planned.experiment.title} needs {planned.parent.experiment.title}.")
                require_unchanged(planned, timeout)
            except ChangedBehaviour as error:
                self.refused.append(str(error))
                self.experiments.remove(planned)


def _entries(methods: Sequence[str]) -> dict[str, list[registry.Entry]]:
    """Returns, for each wanted method, all the plugins that have its name."""
    named = [registry.method_entries(wanted) for wanted in methods if wanted != "all"]
    everything = list(registry.methods().values()) if "all" in methods else []
    entries = {}
    for found in [*everything, *named]:
        namesakes = [entry for other in named for entry in other if entry.name == found[0].name]
        entries[found[0].name] = list(dict.fromkeys([*namesakes, *found]))
    return entries


def _with_parents(experiments: Sequence[PlannedExperiment]) -> Iterator[PlannedExperiment]:
    """Yields each experiment after the parents that it needs."""
    for planned in experiments:
        if planned.parent:
            yield from _with_parents([planned.parent])
        yield planned


def _without_repeats(experiments: Iterable[PlannedExperiment]) -> list[PlannedExperiment]:
    """Keeps one experiment for each id, because variants and grid cells can have equal settings.

    The last one is kept, and it becomes the parent of the children of the others.
    """
    alike: dict[str, list[PlannedExperiment]] = {}
    for planned in experiments:
        alike.setdefault(planned.experiment.run.identity(), []).append(planned)
    for repeats in alike.values():
        kept = repeats[-1]
        if kept.parent:
            kept.parent = alike[kept.parent.experiment.run.identity()][-1]
    return [repeats[-1] for repeats in alike.values()]


def _require_usable_name(name: str, asked_for: Sequence[PlannedExperiment]) -> None:
    runs = [planned.experiment.run for planned in asked_for]
    if name.lower() in map(str.lower, {"all", *registry.methods(), *(run.method for run in runs)}):
        raise UserError(f"--name cannot be '{name}', as that already names a method. Choose another name.")
    looks_like_something_else = re.search(r",|^-|^[0-9a-f]{12}$|(\.py|\.zip|@val)$", name, re.IGNORECASE)
    if not name or name != printable(name).strip() or looks_like_something_else:
        raise UserError(
            f"--name cannot be {name!r}. A name is one line without commas, does not start with a dash, is not an id, "
            "and does not end in .py, .zip or @val."
        )
    if len({run.identity() for run in runs}) > len({(run.method, run.dataset) for run in runs}):
        raise UserError("--name names one experiment for each method and dataset. Leave out the grid or the variants.")
