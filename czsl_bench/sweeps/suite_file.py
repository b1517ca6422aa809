"""Reads a suite: the experiments to run, and the tables and plots of its paper. This module imports no torch."""

import itertools
import json
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from czsl_bench.config.precedence import Source
from czsl_bench.config.validation import Strict, flatten, validated
from czsl_bench.errors import UserError, suggestion
from czsl_bench.files import digest, read_toml
from czsl_bench.plugins import registry

MAX_SEEDS = 10_000
MAX_CELLS = 1000
DEFAULT_SEEDS = 3
Listed = Annotated[list[str], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)]
# TOML reads `train.lr = ...` as a nested table.
Dotted = BeforeValidator(lambda table: flatten(table) if isinstance(table, Mapping) else table)


def _without_lost_backslashes(latex: str) -> str:
    """Refuses LaTeX in which TOML's double quotes have turned an escape, as in \\textbf, into a control character."""
    if re.search(r"[\t\b\f\r][A-Za-z]", latex):
        raise ValueError("Write LaTeX between single quotes, so that its backslashes stay")
    return latex


Latex = Annotated[str, AfterValidator(_without_lost_backslashes)]


class Exhibit(Strict):
    """What a table and a plot have in common. `caption`, `label` and the values of `names` are the author's LaTeX."""

    rows: Listed = Field(default_factory=list)
    datasets: Listed = Field(default_factory=list)
    columns: Listed = Field(default_factory=list)
    where: Listed = Field(default_factory=list)
    caption: Latex = ""
    label: Latex = ""
    names: Annotated[dict[str, Latex], Dotted] = Field(default_factory=dict)
    width: Literal["column", "page"] = "column"
    notes: Literal["below", "caption", "none"] = "below"


class PaperTable(Exhibit):
    """The keys of one `[tables.NAME]`."""

    cite: Annotated[dict[str, bool | str], Dotted] = Field(default_factory=dict)
    quote: Listed = Field(default_factory=list)
    quote_heading: Latex = ""
    by: Literal["attr", "obj", "frequency"] | None = None
    std: bool = True
    highlight: Literal["top2", "ties", "none"] = "top2"
    average: bool = False
    mean_rank: bool = False


class PaperPlot(Exhibit):
    """The keys of one `[plots.NAME]`."""

    x: str = ""
    y: str = ""
    show: Literal["curves", "learning", "predictions", "retrieval", "embedding", "pictures"] | None = None
    count: int = Field(default=4, ge=1, le=32)
    draw: int = 0


class SuiteFile(Strict):
    """The keys of a suite's TOML file."""

    methods: Listed = Field(default_factory=list)
    datasets: Listed = Field(default_factory=list)
    seeds: int = Field(default=DEFAULT_SEEDS, ge=1, le=MAX_SEEDS)
    rescore: bool = False
    settings: dict[str, Any] = Field(default_factory=dict)
    grid: dict[str, Any] = Field(default_factory=dict)
    variants: dict[str, dict[str, Any]] = Field(default_factory=dict)
    names: Annotated[dict[str, Latex], Dotted] = Field(default_factory=dict)  # for all tables and plots
    tables: dict[str, PaperTable] = Field(default_factory=dict)
    plots: dict[str, PaperPlot] = Field(default_factory=dict)


class _VariantKeys(Strict):
    """The keys of a variant that are not settings."""

    only: Listed = Field(default_factory=list)
    grid: dict[str, Any] = Field(default_factory=dict)


@dataclass(frozen=True)
class Variant:
    """A named set of settings in a suite."""

    settings: Source
    only: Collection[str] = ()  # the methods that it applies to; empty for all
    grid: Mapping[str, Any] = field(default_factory=dict)  # unlike the suite's grid, it does not apply to a parent


@dataclass(frozen=True)
class Suite:
    """A suite's file, with its settings, its grid and its variants checked."""

    path: Path | None
    file: SuiteFile
    settings: Source
    grid: Mapping[str, Any]
    variants: Mapping[str, Variant]

    @classmethod
    def empty(cls) -> "Suite":
        return cls(None, SuiteFile(), Source("No suite", {}), {}, {})

    @classmethod
    def read(cls, wanted: Path) -> "Suite":
        path = _suite_path(wanted)
        file = validated(SuiteFile, read_toml(path), str(path))
        variants = {name: _variant(f"{path}, variant {name}", values, file) for name, values in file.variants.items()}
        grid = Source(f"{path}, grid", flatten(file.grid)).values
        return cls(path, file, Source(str(path), flatten(file.settings)), grid, variants)

    @property
    def name(self) -> str:
        return self.path.stem if self.path else ""

    def variants_of(self, method: str) -> list[str | None]:
        """Returns the variants that apply to a method, or [None] if there are none, so that it runs once."""
        own: list[str | None] = [name for name, each in self.variants.items() if not each.only or method in each.only]
        return own or [None]

    def changes(self, variant: str | None, method: str, dataset: str) -> bool:
        """Returns whether a variant sets anything for this method on this dataset."""
        if variant is None:
            return False
        own = self.variants[variant]
        return bool(own.settings.for_run(method, dataset) or Source("The grid", own.grid).for_run(method, dataset))

    def settings_digest(self, variant: str | None, method: str, dataset: str) -> str:
        """Returns a digest of the suite's settings for one experiment, which shows whether they have been edited."""
        values = self.settings.for_run(method, dataset)
        if variant is not None:
            values |= self.variants[variant].settings.for_run(method, dataset)
        return digest(as_key(values))


def as_key(values: Mapping[str, Any]) -> str:
    """Returns a text that is equal for equal settings."""
    return json.dumps(values, sort_keys=True, default=str)


def method_name(wanted: str) -> str:
    """Returns the name of a method that may be given by its path."""
    return Path(wanted).name.removesuffix(".py")


def cells_of(grid: Mapping[str, Any], overridden: Collection[str] = ()) -> list[Source]:
    """Returns every combination of the grid's values."""
    axes = {key: values for key, values in grid.items() if key not in overridden}
    for key, values in axes.items():
        if not isinstance(values, list) or not values or key.startswith("paths."):
            raise UserError(f"The grid's {key} must be a list of values, of a setting that is not a path.")
    if (cells := math.prod(map(len, axes.values()))) > MAX_CELLS:
        raise UserError(
            f"The grid has {cells:,} cells, and the limit is {MAX_CELLS:,}. Use `czsl-bench tune` for so many."
        )
    return [
        Source("The grid", flatten(dict(zip(axes, cell, strict=True)))) for cell in itertools.product(*axes.values())
    ]


def _variant(where: str, values: Mapping[str, Any], file: SuiteFile) -> Variant:
    own = validated(_VariantKeys, {key: values[key] for key in _VariantKeys.model_fields if key in values}, where)
    settings = Source(where, flatten({key: values[key] for key in values if key not in _VariantKeys.model_fields}))
    if any(key.startswith("paths.") for key in settings.values):
        raise UserError(f"{where}: all variants share the paths. Move them under [settings].")
    known = set(map(method_name, file.methods))
    if not known or "all" in known:
        known |= registry.methods().keys()
    for method in own.only:
        if method not in known:
            raise UserError(
                f"{where}: `only` has '{method}', which the suite does not run. {suggestion(method, known)}"
            )
    return Variant(settings, own.only, Source(where, flatten(own.grid)).values)


def _suite_path(wanted: Path) -> Path:
    """Returns the file of a suite that is given by its path or its name. suites/NAME.toml finds a built-in one too."""
    if wanted.exists() and not wanted.is_dir():
        return wanted
    known, name = registry.suites(), wanted.name.removesuffix(".toml")
    if name in known and wanted.parent in (Path(), Path("suites")):
        return known[name]
    raise UserError(f"There is no suite or file '{wanted}'. {suggestion(name, known)}")
