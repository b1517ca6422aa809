"""`reproduce`: trains a stored row again, from what it recorded, and says what is not as it was."""

import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from czsl_bench.config.precedence import Config, checked_settings
from czsl_bench.config.settings import Settings
from czsl_bench.config.validation import flatten, nest, validated
from czsl_bench.errors import UserError, some
from czsl_bench.launch.external import ExternalLaunch
from czsl_bench.launch.jobs import SeedJob, run_seed
from czsl_bench.plugins import registry
from czsl_bench.plugins.ledger import changed_files
from czsl_bench.plugins.plugin import Plugin
from czsl_bench.records import migrations
from czsl_bench.records.formats import Record, read_run
from czsl_bench.records.layout import Origin, StoredRow
from czsl_bench.records.selection import Selection
from czsl_bench.records.sources import has_code_of, kept_plugin, named_plugin, reads_of
from czsl_bench.sweeps.in_process import InProcessSeed
from czsl_bench.sweeps.plan import Plan, PlannedExperiment, SweepSpec
from czsl_bench.sweeps.planner import Planner, stored
from czsl_bench.sweeps.progress import ProgressDisplay
from czsl_bench.sweeps.runner import announce
from czsl_bench.version import __version__


@dataclass(frozen=True)
class Original:
    records: list[Record]
    row: StoredRow

    @classmethod
    def of(cls, selection: Selection) -> "Original":
        finished = selection.finished()
        records = [record for _, record in finished]
        if records[0].marks.imported:
            raise UserError(f"{records[0].method} was imported as scores, so there is nothing to train again.")
        if records[0].marks.rescored:
            raise UserError(
                "This row was rescored. Reproduce the one that was trained, with --output, and rescore that."
            )
        first, folder = records[0], finished[0][0].parent
        # A record that was copied out alone has no row's folder above it.
        return cls(records, StoredRow(first, folder.parent if folder.name.startswith("seed-") else folder))


class Inputs:
    """What a stored row would be trained from today. To find that out runs none of a plugin's code.

    No card, preset or bench.toml has a say in the settings: only the record, and then --set.
    """

    def __init__(self, original: Original, config: Config, data: str | None, method_file: str | None) -> None:
        self.original, self.record, self.config = original, original.records[0], config
        self.origin, self.planner = Origin.of(self.record, original.row.folder), Planner(config.paths)
        self.dataset = data or self.origin.dataset
        try:
            self.planner.dataset(self.dataset)
        except UserError as error:
            raise UserError(f"{error}\nGive the place of the dataset {self.record.dataset} to --data.") from None
        self.plugin = named_plugin(original.row, method_file) if method_file else self._plugin()

    def _plugin(self) -> Plugin:
        """The present one if it is the row's; else the row's copy; else the present one."""
        row, present = self.original.row, None
        skipped = [folder.resolve() for _, folder in Config.load().paths]
        for wanted in (self.origin.method, self.record.method):
            with suppress(UserError):
                present = present or named_plugin(row, wanted, skipped)
        if present and (self.record.built_in or has_code_of(present, row)):
            return present
        kept = kept_plugin(row)
        if plugin := (kept if kept and has_code_of(kept, row) else present or kept):
            return plugin
        raise UserError(
            f"The method {self.record.method} is not here, and the run has no copy of it. Give it to --method-file."
        )

    def values(self) -> dict[str, Any]:
        values = migrations.settings_of(self.record)
        values["protocol"] |= {"backbone": self.origin.backbone, "words": self._words()}
        return values | self.config.sources[-1].for_run(self.record.method, self.record.dataset)

    def _words(self) -> Sequence[str]:
        """A record has only the files' names. They may be where the run had them, or where bench.toml has them."""
        configured = self.config.sources[0].values.get("protocol.words", [])
        paths = [*([configured] if isinstance(configured, str) else configured), *self.origin.words]
        places = {Path(path).name: path for path in paths if Path(path).expanduser().is_file()}
        return [places.get(name, name) for name in self.record.settings.protocol.words]

    def differences(self) -> dict[str, str]:
        """By topic. An empty text says that it is as it was."""
        then, dataset = self.record, self.planner.dataset(self.dataset)[1]
        settings = validated(Settings, nest(self.values()), "Settings")
        now, data = self.planner.content(dataset, settings.protocol, ""), _changes({"k": then.k}, {"k": dataset.k})
        if then.content.split != now.split:
            data.insert(0, f"another split, or other images, in {self.dataset}")
        shown = stored(settings)
        backbone = f"{shown.protocol.backbone} has other weights"
        values = [flatten(each.model_dump(exclude={"preset"})) for each in (then.settings, shown)]
        return {
            "data": "; ".join(data),
            "weights": backbone if then.content.backbone != now.backbone else "",
            "words": "other word vectors" if then.content.words != now.words else "",
            "source": "; ".join(self._source_differences([*dataset.split.attrs, *dataset.split.objs])),
            "settings": "; ".join(_changes(*values)),
            "libraries": "; ".join(_changes(then.versions, {name: _version(name) for name in then.versions})),
        }

    def _source_differences(self, names: Sequence[str]) -> Iterator[str]:
        then, row, plugin = self.record, self.original.row, self.plugin
        if then.built_in and plugin.built_in:
            if (version := plugin.load().version_for(names)) != then.method_version:
                yield f"version was {then.method_version}, is {version}"
            elif then.content.source != plugin.source:
                yield "the built-in method was edited, but has the same version"
        elif not has_code_of(plugin, row):
            yield f"{plugin.home} is not the code that the run had"
        if changed := changed_files(reads_of(row.folder) or then.reads, plugin.snapshot.root):
            yield f"files that it read have changed or gone: {some(changed)}"


class Reproduction(Plan):
    def __init__(self, inputs: Inputs) -> None:
        self.inputs, record = inputs, inputs.record
        seeds = inputs.original.records[-1].seed + 1
        spec = SweepSpec([record.method], [inputs.dataset], inputs.config, seeds, record.processes)
        super().__init__(spec, planner=inputs.planner)

    def _asked_for(self) -> Iterator[PlannedExperiment]:
        record, plugin = self.inputs.record, self.inputs.plugin
        self._load(plugin)
        settings = checked_settings(self.inputs.values(), plugin.name, plugin.load().Config)
        entry = registry.Entry(plugin.name, plugin.path)
        planned = self.planned(entry, plugin.with_imports(), self.inputs.dataset, settings, record.variant)
        planned.mark(tuned=record.marks.tuned, changed=record.marks.changed)
        if not record.marks.trained:
            planned.runs_once()
        yield planned

    def train(self, record: Record) -> Record:
        """On the kind of device and the number of threads that the record had, as these move the rounding."""
        planned, processes = self.experiments[0], record.processes
        launch = ExternalLaunch(0, processes, processes)
        resources = launch.resources(record.hardware.get("threads"), cpu=record.hardware.get("device") == "cpu")
        if processes == 1:
            return read_run(Record, InProcessSeed(self, record.seed, launch, resources).train().result)
        with ProgressDisplay() as display:
            self.planner.fill_banks([planned.experiment], display.bank)
        announce(self, planned)
        folder = planned.folders[record.seed]
        if error := run_seed(planned.experiment, SeedJob(record.seed, folder, wait=True), resources).get("error"):
            raise UserError(f"Seed {record.seed} failed.\n{error}")
        return read_run(Record, folder.result)


def _changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [f"{key} was {value}, is {now.get(key)}" for key, value in then.items() if now.get(key) != value]


def _version(library: str) -> str:
    with suppress(metadata.PackageNotFoundError):
        own = {"python": platform.python_version(), "czsl-bench": __version__}
        return own.get(library) or metadata.version(library)
    return "absent"


def hardware_differences(then: Record, now: Record) -> str:
    compared = {key: value for key, value in then.hardware.items() if key in ("device", "cpu", "threads")}
    return "; ".join(_changes(compared, now.hardware))


def figure_differences(then: Record, now: Record) -> dict[str, float]:
    """Now less then, in points, for every figure that both have."""
    before, after = (flatten(record.metrics.model_dump()) for record in (then, now))
    return {key.replace(".", "_", 1): after[key] - value for key, value in before.items() if key in after}
