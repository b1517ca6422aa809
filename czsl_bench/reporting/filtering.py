"""Filters experiments with `--where KEY=VALUE`, and expands the short names of settings."""

import logging
from collections.abc import Collection, Sequence
from typing import Any

from czsl_bench.config.precedence import parse_alternatives
from czsl_bench.errors import UserError, list_names, suggestion
from czsl_bench.records.conditions import as_typed
from czsl_bench.records.result_set import ResultSet

log = logging.getLogger(__name__)


def full_key(name: str, keys: Collection[str]) -> str:
    """Returns the full key of a setting. For example, `world` is short for protocol.world, and `lr` for train.lr."""
    wanted = name.strip().lower()
    found = [key for key in keys if key.lower() == wanted]
    found = found or [key for key in keys if key.lower().endswith(f".{wanted}")]
    if len(found) > 1:
        raise UserError(f"'{name}' may mean {list_names(sorted(found))}. Give one of these.")
    if not found:
        raise UserError(f"These experiments have no '{name}'. {suggestion(name, keys)}")
    return found[0]


def filter_where(results: list[ResultSet], conditions: Sequence[str]) -> list[ResultSet]:
    """Returns the experiments that meet all `KEY=VALUE` conditions. Raises UserError if none does."""
    for condition in conditions:
        name, wanted = parse_alternatives(condition, "--where")
        facts = {result: {"method": result.method, "variant": None, **result.settings} for result in results}
        key = full_key(name, {key for own in facts.values() for key in own})
        if lacking := {result.method: None for result in results if key not in facts[result]}:
            log.warning(
                f"--where {condition} leaves out experiments that have no {key}: those of {list_names(lacking)}."
            )
        stored = {result: _spellings(result, key, own[key]) for result, own in facts.items() if key in own}
        results = [result for result, own in stored.items() if any(_same(x, y) for x in own for y in wanted)]
        if not results:
            found = list_names(sorted({as_typed(own[-1]) for own in stored.values()}))
            raise UserError(f"No experiment has {condition}. {key} is: {found}.")
    return results


def _spellings(result: ResultSet, key: str, setting: Any) -> list[Any]:
    """Returns the values that select an experiment.

    A file's name selects all its versions, and its label selects one.
    """
    if key == "variant":
        return list(result.variants) or [None]
    return [setting, result.conditions.get(key, setting)]


def _same(stored: Any, given: Any) -> bool:
    return stored in (given, [given]) or as_typed(stored).lower() == as_typed(given).lower()
