"""Keeps a run's id as it is while settings are added."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pydantic import BaseModel

from czsl_bench.config.settings import Train
from czsl_bench.config.validation import flatten
from czsl_bench.markers import AddedLater, SpeedOnly
from czsl_bench.records.formats import IdRule, Run

# Gives a method's stored settings as they would be stored today.
Canonical = Callable[[dict[str, Any]], dict[str, Any]]


def id_rule(tables: Mapping[str, BaseModel]) -> IdRule:
    """From the markers on the fields of the protocol, train and method settings."""
    omitted, counted_as = [], {}
    for table, values in tables.items():
        for name, setting in type(values).model_fields.items():
            key = f"{table}.{setting.serialization_alias or name}"
            markers = {type(marker): marker for marker in setting.metadata}
            if SpeedOnly in markers and markers[SpeedOnly].in_id_as is not None:
                counted_as[key] = markers[SpeedOnly].in_id_as
            elif SpeedOnly in markers or (
                AddedLater in markers and getattr(values, name) == setting.get_default(call_default_factory=True)
            ):
                omitted.append(key)
    train = tables["train"]
    if isinstance(train, Train) and not (train.ema and train.ema_warmup):
        omitted.append("train.ema_warmup")
    return IdRule(omitted=tuple(omitted), counted_as=counted_as)


def continuing(run: Run, stored: Iterable[Run], canonical: Canonical = dict) -> Run:
    """`run` under the id of a stored row that differs from it only in speed or in a set's order, if there is one.

    Such a row has another id if it was stored before its setting was marked SpeedOnly, or before sets were sorted.
    """
    speed_only = run.id_rule.counted_as.keys()

    def in_row_of(other: Run) -> Run:
        theirs = flatten({"train": other.settings.train, "method": other.settings.method}) | other.id_rule.counted_as
        counted_as = {key: theirs[key] for key in speed_only if key in theirs}
        own, listed = run.settings.method, other.settings.method
        if unlike := [name for name in own if isinstance(own[name], list | dict) and own[name] != listed.get(name)]:
            today = canonical(listed)
            counted_as |= {
                f"method.{name}": listed[name] for name in unlike if name in listed and today.get(name) == own[name]
            }
        return run.model_copy(update={"id_rule": run.id_rule.model_copy(update={"counted_as": counted_as})})

    rows = [(other, candidate) for other in stored if (candidate := in_row_of(other)).identity() == other.identity()]
    # Of several, the one that had these very settings.
    rows.sort(key=lambda row: (row[0].settings.method != run.settings.method, row[1].identity() != run.identity()))
    return rows[0][1] if rows else run
