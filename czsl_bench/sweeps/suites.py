"""A suite: one file that names methods, datasets, seeds, settings and variants."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from czsl_bench.config.precedence import Source, UserSettings
from czsl_bench.config.validation import Strict, flatten, validated
from czsl_bench.errors import UserError, suggestion
from czsl_bench.files import read_toml
from czsl_bench.plugins import registry
from czsl_bench.sweeps.plan import SweepSpec

MAX_SEEDS = 10_000
MAX_CELLS = 1000
DEFAULT_SEEDS = 3
Names = Annotated[list[str], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)]


class Suite(Strict):
    methods: Names = Field(default_factory=list)
    datasets: Names = Field(default_factory=list)
    seeds: int = Field(default=DEFAULT_SEEDS, ge=1, le=MAX_SEEDS)
    rescore: bool = False
    settings: dict[str, Any] = Field(default_factory=dict)
    grid: dict[str, Any] = Field(default_factory=dict)
    variants: dict[str, dict[str, Any]] = Field(default_factory=dict)


def _suite_file(wanted: Path) -> Path:
    """A file or a name. A built-in suite also answers to its path in the checkout, suites/NAME.toml."""
    if wanted.exists() and not wanted.is_dir():
        return wanted
    known, name = registry.suites(), wanted.name.removesuffix(".toml")
    if name in known and wanted.parent in (Path(), Path("suites")):
        return known[name]
    raise UserError(f"There is no suite or file '{wanted}'. {suggestion(name, known)}")


def make_sweep_spec(
    methods: Sequence[str],
    datasets: Sequence[str],
    overrides: Mapping[str, Any],
    seeds: int | None = None,
    suite: Path | None = None,
    processes: int = 1,
    tuned: bool = False,
    rescore: bool | None = None,
    grid: Mapping[str, Any] | None = None,
    trains_parents: bool = True,
) -> SweepSpec:
    """The command line outweighs the suite."""
    suite = suite and _suite_file(Path(suite))
    named = validated(Suite, read_toml(suite), str(suite)) if suite else Suite()
    config = UserSettings.load(overrides).including(Source(str(suite), flatten(named.settings)))
    variants = {name: Source(f"{suite}, variant {name}", flatten(values)) for name, values in named.variants.items()}
    if any(key.startswith("paths.") for source in variants.values() for key in source.values):
        raise UserError(f"{suite}: all variants share the paths. Move them under [settings].")
    # `tune` trains no experiment to its end, so its parents must be stored ones.
    parent_methods = [*named.methods, *methods] if trains_parents else []
    methods, datasets = methods or named.methods, datasets or named.datasets
    if not methods or not datasets:
        raise UserError("Give --method and --dataset, or a --suite that names them. `czsl-bench list` shows the names.")
    given, own = config.sources[-1].values, Source("--grid", flatten(grid or {})).values
    if both := sorted(own.keys() & given.keys()):
        raise UserError(f"{both[0]} is given to both --grid and --set. Keep one.")
    cells = _cells({**Source(f"{suite}, grid", flatten(named.grid)).values, **own}, given)
    rescore = named.rescore if rescore is None else rescore
    return SweepSpec(
        methods,
        datasets,
        config,
        seeds or named.seeds,
        processes,
        variants,
        tuned,
        rescore,
        cells,
        parent_methods=parent_methods,
    )


def _cells(grid: Mapping[str, Any], overridden: Collection[str]) -> list[Source]:
    """Every combination of the grid's values."""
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
