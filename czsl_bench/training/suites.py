"""A suite: one file that names methods, datasets, seeds, settings and variants."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from czsl_bench.config import Config, Source
from czsl_bench.errors import UserError
from czsl_bench.files import read_toml
from czsl_bench.training.plan import Order
from czsl_bench.validation import Strict, flatten, validated

MAX_SEEDS = 10_000
DEFAULT_SEEDS = 3
Names = Annotated[list[str], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)]


class Suite(Strict):
    methods: Names = Field(default_factory=list)
    datasets: Names = Field(default_factory=list)
    seeds: int = Field(DEFAULT_SEEDS, ge=1, le=MAX_SEEDS)
    settings: dict[str, Any] = Field(default_factory=dict)
    variants: dict[str, dict[str, Any]] = Field(default_factory=dict)


def make_order(
    methods: Sequence[str],
    datasets: Sequence[str],
    seeds: int | None,
    overrides: Mapping[str, Any],
    suite_file: Path | None = None,
    processes: int = 1,
    tuned: bool = False,
) -> Order:
    """The command line outweighs the suite."""
    suite = validated(Suite, read_toml(suite_file), str(suite_file)) if suite_file else Suite()
    config = Config.load(overrides).including(Source(str(suite_file), flatten(suite.settings)))
    variants = {
        name: Source(f"{suite_file}, variant {name}", flatten(values)) for name, values in suite.variants.items()
    }
    if any(key.startswith("paths.") for source in variants.values() for key in source.values):
        raise UserError(f"{suite_file}: all variants share the paths. Move them under [settings].")
    methods, datasets = methods or suite.methods, datasets or suite.datasets
    if not methods or not datasets:
        raise UserError("Give --method and --dataset, or a --suite that names them. `czsl-bench list` shows the names.")
    return Order(methods, datasets, config, seeds or suite.seeds, processes, variants, tuned)
