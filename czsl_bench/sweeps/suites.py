"""Joins a command's options and its suite into one description of a sweep."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from czsl_bench.config.precedence import Source, UserSettings
from czsl_bench.config.validation import flatten
from czsl_bench.errors import UserError
from czsl_bench.sweeps.plan import SweepSpec
from czsl_bench.sweeps.suite_file import Suite, cells_of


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
    name: str | None = None,
) -> SweepSpec:
    """Combines a command's options with its suite. The options override the suite."""
    read = Suite.read(Path(suite)) if suite else Suite.empty()
    config = UserSettings.load(overrides).including(read.settings)
    # `tune` trains no experiment to its end, so its parents must be stored ones.
    parent_methods = [*read.file.methods, *methods] if trains_parents else []
    methods = methods or read.file.methods
    datasets = datasets or read.file.datasets
    if not methods or not datasets:
        raise UserError("Give --method and --dataset, or a --suite that names them. `czsl-bench list` shows the names.")
    given = config.sources[-1].values
    own = Source("--grid", flatten(grid or {})).values
    if both := sorted(own.keys() & given.keys()):
        raise UserError(f"{both[0]} is given to both --grid and --set. Keep one.")
    return SweepSpec(
        methods,
        datasets,
        config,
        seeds or read.file.seeds,
        processes,
        {name: variant.settings for name, variant in read.variants.items()},
        tuned,
        read.file.rescore if rescore is None else rescore,
        cells_of({**read.grid, **own}, given),
        parent_methods=parent_methods,
        suite=read,
        variant_cells={name: cells_of(variant.grid, {*given, *own}) for name, variant in read.variants.items()},
        name=name,
    )
