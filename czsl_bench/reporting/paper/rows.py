"""Finds the experiments that a suite last ran, and resolves the rows that its tables and plots name."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from czsl_bench.data.locations import name_of
from czsl_bench.errors import UserError, list_names, suggestion
from czsl_bench.records.conditions import describe
from czsl_bench.records.experiment_names import SuiteRun, read_names
from czsl_bench.records.result_set import ResultSet, grouped
from czsl_bench.records.run_argument import BY_VAL
from czsl_bench.records.scanning import number_versions, relate, scan, unequal_copies
from czsl_bench.sweeps.suite_file import Suite, as_key, cells_of, method_name


@dataclass(eq=False)
class Member:
    """One method with one variant and one grid point, on one dataset. Several members may share an experiment."""

    run: SuiteRun
    result: ResultSet

    @cached_property
    def cell(self) -> dict[str, Any]:
        """The values of the grid's settings for this member."""
        return dict(json.loads(self.run.cell))

    @property
    def title(self) -> str:
        """The member's name in messages."""
        world = f" in the {self.result.world} world" if self.run.rescored else ""
        return _title(self.run.method, self.run.variant, self.cell, self.run.dataset) + world


@dataclass(eq=False)
class Row:
    """One entry of `rows`. It takes several lines of a table if it has several variants or grid points."""

    name: str
    method: str
    variant: str | None  # if the name is that of a variant
    members: list[Member]

    @property
    def is_choice(self) -> bool:
        """Whether the name ends in @val, and so means the best experiment on val."""
        return self.name.endswith(BY_VAL)


class SuiteResults:
    """The results of one suite. Other revisions, grids, suites and seeds in the runs folder do not affect them."""

    def __init__(self, suite: Suite, runs: Path) -> None:
        self.suite = suite
        self.problems: list[str] = []
        stored = [run for run in read_names(runs).suite_runs if run.suite == suite.name]
        self.methods = list(map(method_name, suite.file.methods))
        if not self.methods or "all" in self.methods:
            self.methods = sorted({run.method for run in stored})
        found = scan(runs)
        by_id = {result.identity: result for result in found.experiments}
        current = list(self._current([run for run in stored if run.id in by_id]))
        if not current:
            raise UserError(f"The suite has no experiments under {runs} with its present settings. {self.how_to_run}")
        results = {
            identity: _first_seeds(by_id[identity], max(suite.file.seeds, *(run.seeds for run in own)))
            for identity, own in grouped(current, lambda run: run.id).items()
        }
        self.results = list(results.values())
        number_versions(self.results)
        relate(self.results)
        self.members = [Member(run, results[run.id]) for run in current]
        self.datasets = list(dict.fromkeys(run.dataset for run in current))
        self.problems += [problem for problem in found.problems if any(identity in problem for identity in results)]
        self.problems += [*unequal_copies(self.results), *self._unfinished(), *self._changed_on_the_command_line()]

    @property
    def how_to_run(self) -> str:
        """The sentences that tell the user how to run what is missing."""
        return f"Run `czsl-bench run --suite {self.suite.path}`. It trains only what is missing."

    def _current(self, stored: Sequence[SuiteRun]) -> Iterator[SuiteRun]:
        """Yields the stored runs that the suite file still asks for, in its order.

        Missing runs are added to `problems`.
        """
        suite = self.suite
        lacking = []
        by_key = {run.key: run for run in stored}
        for wanted in suite.file.datasets or sorted({run.dataset for run in stored}):
            # The dataset's files may be on another machine.
            dataset = next((run.dataset for run in stored if run.dataset_as_given == wanted), None) or name_of(wanted)
            for method in self.methods:
                for variant in suite.variants_of(method):
                    settings = suite.settings_digest(variant, method, dataset)
                    for cell in cells_of({**suite.grid, **(suite.variants[variant].grid if variant else {})}):
                        key = suite.name, method, variant, dataset, as_key(cell.values), settings
                        trained = by_key.get((*key, False))
                        rescored = by_key.get((*key, True))
                        title = _title(method, variant, cell.values, dataset)
                        if trained is None:
                            lacking.append(title)
                            continue
                        yield trained
                        if rescored and rescored.parent == trained.id:
                            yield rescored
                        elif suite.file.rescore:
                            lacking.append(f"{title} in the other world")
        if lacking:
            self.problems.append(f"Not run with the suite's present settings: {list_names(lacking)}. {self.how_to_run}")

    def _unfinished(self) -> Iterator[str]:
        for member in self.members:
            states = {"missing": member.result.missing, "failed": member.result.failed}
            if said := [f"{state} seeds: {list_names(seeds)}" for state, seeds in states.items() if seeds]:
                yield f"{member.title} has {' and '.join(said)}."
            elif not member.result.records:
                yield f"{member.title} has no finished seed."

    def _changed_on_the_command_line(self) -> Iterator[str]:
        for options, members in grouped(self.members, lambda member: tuple(member.run.options.items())).items():
            if options:
                typed = " ".join(f"--set {key}={value}" for key, value in options)
                yield f"The suite last ran {list_names(member.title for member in members)} with {typed}."

    @cached_property
    def names(self) -> list[str]:
        """All valid row names, each in its shortest form."""
        names = list(self.methods)
        for variant in self.suite.variants:
            methods = self._methods_with(variant)
            is_unique = len(methods) == 1 and variant not in self.methods
            names += [variant] if is_unique else [f"{method} ({variant})" for method in methods]
        return names

    def _methods_with(self, variant: str) -> list[str]:
        return [method for method in self.methods if variant in self.suite.variants_of(method)]

    def rows(self, names: Sequence[str]) -> list[Row]:
        """Returns the rows with these names. Without names, it returns a row for each method, with all its variants."""
        if not names:
            rows = [Row(method, method, None, self._all_variants(method)) for method in self.methods]
            return [row for row in rows if row.members]
        rows = [self.row(name) for name in names]
        for row in rows:
            if names.count(row.name) > 1:
                raise UserError(f"`rows` has '{row.name}' twice. Keep one.")
            if not row.members:
                raise UserError(f"The row '{row.name}' has not run with its present settings. {self.how_to_run}")
            self._require_own_experiment(row, rows)
        return rows

    def _require_own_experiment(self, row: Row, rows: Sequence[Row]) -> None:
        """Refuses a method's name beside one of its variants if the method did not run at the suite's own settings.

        The author expects those settings in that row, but it would repeat the variant.
        """
        if row.variant is not None or row.is_choice or self._unchanged_variants(row.method):
            return
        if variants := [other.name for other in rows if other.method == row.method and other.variant is not None]:
            raise UserError(
                f"The row '{row.name}' would repeat '{variants[0]}', because the suite runs {row.method} only in "
                f'variants that change its settings. Add a variant with no settings and with only = "{row.method}", '
                "and run the suite again."
            )

    def row(self, name: str) -> Row:
        """Returns the row with this name.

        A method's name means the method with the suite's own settings. If the suite only runs variants that change
        those, it means all the variants.
        """
        method, variant = self.meaning(name)
        by_val = name.endswith(BY_VAL)
        if variant is not None:
            members = self._members(method, variant)
        elif by_val or not (unchanged := self._unchanged_variants(method)):
            members = self._all_variants(method)
        else:
            members = self._members(method, unchanged[0])
        if by_val:
            members = [chosen_on_val(own) for own in grouped(members, lambda each: each.result.protocol_key).values()]
        return Row(name, method, variant, members)

    def meaning(self, name: str) -> tuple[str, str | None]:
        """Returns the method and the variant that a row's name refers to."""
        name = name.removesuffix(BY_VAL)
        if name in self.methods:
            return name, None
        found = [
            (method, variant)
            for variant in self.suite.variants
            for method in self._methods_with(variant)
            if name in (variant, f"{method} ({variant})")
        ]
        if not found:
            raise UserError(f"There is no row '{name}'. {suggestion(name, self.names)}")
        if len(found) > 1:
            names = list_names(f"'{method} ({variant})'" for method, variant in found)
            raise UserError(f"The row '{name}' fits several methods. Write one of {names}, or give the variant `only`.")
        return found[0]

    def _members(self, method: str, variant: str | None) -> list[Member]:
        return [member for member in self.members if (member.run.method, member.run.variant) == (method, variant)]

    def _unchanged_variants(self, method: str) -> list[str | None]:
        return [
            variant
            for variant in self.suite.variants_of(method)
            if not any(self.suite.changes(variant, method, dataset) for dataset in self.datasets)
        ]

    def _all_variants(self, method: str) -> list[Member]:
        """Returns the members of all a method's variants, except variants that repeat an earlier one.

        A variant does that if it is meant for another method.
        """
        distinct: dict[frozenset[str], list[Member]] = {}
        for variant in self.suite.variants_of(method):
            members = self._members(method, variant)
            distinct.setdefault(frozenset(member.run.id for member in members), members)
        return [member for members in distinct.values() for member in members]


def chosen_on_val(members: Sequence[Member]) -> Member:
    """Returns the member with the best result on val."""
    return min(members, key=lambda member: member.result.val_order)


def _title(method: str, variant: str | None, cell: Any, dataset: str) -> str:
    details = ", ".join(filter(None, [variant, *(describe(key, value) for key, value in cell.items())]))
    return f"{method} ({details}) on {dataset}" if details else f"{method} on {dataset}"


def _first_seeds(result: ResultSet, seeds: int) -> ResultSet:
    """Returns the experiment with only its first `seeds` seeds, as other commands may have added more.

    Seeds that may not be averaged count as missing.
    """
    files = {path: run for path, run in result.files.items() if run.seed < seeds}
    first = ResultSet.of(result.identity, files).seed_groups()[0] if files else ResultSet(result.identity, result.run)
    first.wanted_seeds = seeds
    first.apart = {}
    return first
