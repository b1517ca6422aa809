"""What a run of an earlier format would say today."""

import functools
from pathlib import Path
from typing import Any

from czsl_bench.files import read_toml


@functools.cache
def _facts() -> dict[str, Any]:
    return read_toml(Path(__file__).with_suffix(".toml"))


def _correction(run: Any) -> dict[str, Any] | None:
    correction = _facts()["corrected"].get(run.method) if run.built_in else None
    return correction if correction and str(run.method_version) in correction["versions"] else None


def marks_of(run: Any) -> dict[str, Any]:
    """Those that follow from a record of format 1 or 2."""
    if run.marks.imported:
        return {}
    marks: dict[str, Any] = {"outdated": _correction(run) is not None}
    if run.built_in:
        marks["reads_from_backbone"] = tuple(_facts()["reads_from_backbone"].get(run.method, ["pooled"]))
    if run.settings.protocol.finetune or not run.marks.adapted:
        marks["backbone_trained"] = float(run.settings.protocol.finetune)
    elif run.built_in:
        marks["backbone_trained"] = _facts()["backbone_trained"].get(run.method)
    return marks


def settings_of(run: Any) -> dict[str, Any]:
    """A run's settings, with those that it had before they could be set."""
    values: dict[str, Any] = run.settings.model_dump()
    values["train"].setdefault("ema_warmup", not values["train"].get("ema"))
    if correction := _correction(run):
        values["method"] |= correction["settings"]
    return values


def scoring_version(run: Any) -> int:
    """The version of the method that scores a run's model as the run did."""
    correction = _correction(run)
    return int(correction["versions"][str(run.method_version)] if correction else run.method_version)
