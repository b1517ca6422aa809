"""What a command asks for, spelt out as experiments and seeds."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from czsl_bench import registry
from czsl_bench.config import Config, Source
from czsl_bench.errors import UserError
from czsl_bench.plugins import Plugin
from czsl_bench.results.layout import RunsFolder, SeedFolder
from czsl_bench.results.records import Record, read_run
from czsl_bench.results.tuning import Tuning
from czsl_bench.training.experiment import Experiment
from czsl_bench.training.footprint import Footprint, footprint
from czsl_bench.training.planner import NoTextSide, Planner

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Order:
    methods: Sequence[str]
    datasets: Sequence[str]
    config: Config
    seeds: int = 1
    processes: int = 1
    variants: Mapping[str, Source] = field(default_factory=dict)
    tuned: bool = False  # use the settings that `tune` chose


@dataclass
class Item:
    experiment: Experiment
    entry: registry.Entry
    folders: list[SeedFolder]  # one for each seed
    footprint: Footprint = field(default_factory=Footprint)

    def pending(self) -> list[int]:
        return [seed for seed, folder in enumerate(self.folders) if not folder.result.exists()]

    def runs_once(self) -> None:
        del self.folders[1:]
        self.mark(trained=False)

    def mark(self, **marks: object) -> None:
        run = self.experiment.run
        run = run.model_copy(update={"marks": run.marks.model_copy(update=marks), "seeds": len(self.folders)})
        self.experiment = dataclasses.replace(self.experiment, run=run)


class Plan:
    def __init__(self, order: Order) -> None:
        self.order, self.paths = order, order.config.paths
        self.planner, self.runs = Planner(self.paths), RunsFolder(self.paths.runs)
        self.refused: list[str] = []  # why some methods cannot run; the others still do
        entries = {found[0].name: found for found in self._entries()}
        datasets = [self.planner.dataset(wanted)[0].name for wanted in order.datasets]
        for source in [None, *order.variants.values()]:
            (order.config.including(source) if source else order.config).check_scopes(entries, datasets)
        items = {self.runs.experiment(item.experiment.run).name: item for item in self._items(list(entries.values()))}
        self.items = list(items.values())
        self.require_something()

    def require_something(self) -> None:
        if not self.items:
            raise UserError("\n".join(self.refused) or "There is nothing to run. Name a method and a dataset.")

    def identities(self) -> set[str]:
        return {item.experiment.run.identity() for item in self.items}

    def _entries(self) -> Iterator[list[registry.Entry]]:
        named = [registry.method_entries(wanted) for wanted in self.order.methods if wanted != "all"]
        everything = list(registry.methods().values()) if "all" in self.order.methods else []
        for found in [*everything, *named]:
            rivals = [entry for other in named for entry in other if entry.name == found[0].name]
            yield list(dict.fromkeys([*rivals, *found]))

    def _items(self, entries: list[list[registry.Entry]]) -> Iterator[Item]:
        loaded = []
        for found in entries:
            try:
                entry = registry.only(found, "method")
                plugin = Plugin.read(entry)
                plugin.load()
                registry.method_card(entry)
                loaded.append((entry, plugin))
            except UserError as error:
                self.refused.append(str(error))
        skipped = {}
        variants: list[str | None] = [*self.order.variants] or [None]
        for dataset, (entry, plugin), variant in itertools.product(self.order.datasets, loaded, variants):
            try:
                yield self._item(dataset, entry, plugin, variant)
            except NoTextSide:
                if "all" not in self.order.methods or entry.name in self.order.methods or not plugin.load().needs.text:
                    raise
                skipped[entry.name] = True
        if skipped:
            log.info(f"Skipped, as the backbone has no text side: {', '.join(skipped)}.")

    def _item(self, dataset: str, entry: registry.Entry, plugin: Plugin, variant: str | None) -> Item:
        order, config = self.order, self.order.config
        if variant is not None:
            config = config.including(order.variants[variant])
        data = self.planner.dataset(dataset)[1]
        tuning = Tuning.find(self.runs.root, entry.name, data.name, data.fingerprint)
        if order.tuned:
            if tuning is None:
                raise UserError(f"{entry.name} has not been tuned on {data.name}. Run `czsl-bench tune` first.")
            config = config.including(Source("the tuned settings", tuning.values))
        settings = self.planner.settings(entry, plugin, dataset, config)
        experiment = self.planner.experiment(plugin, dataset, settings, order.processes, order.seeds, variant)
        item = Item(experiment, entry, [self.runs.seed(experiment.run, seed) for seed in range(order.seeds)])
        with suppress(UserError):  # no such record yet, or one that the sweep will set aside
            if not read_run(Record, item.folders[0].result).marks.trained:
                item.runs_once()
        if tuning and tuning.chose(settings):
            item.mark(tuned=tuning.budget)
        return item

    def measure(self, ceiling: int) -> None:
        """Finds out what each unfinished experiment needs, and whether it has anything to train."""
        for item in self.items:
            if item.pending():
                experiment = item.experiment
                map_shape = self.planner.extractor(experiment.settings.protocol).shapes["maps"]
                item.footprint = footprint(experiment.blueprint, map_shape, self.order.processes, ceiling)
                if not item.footprint.trains:
                    item.runs_once()
