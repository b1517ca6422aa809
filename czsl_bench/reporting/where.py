"""`--where KEY=VALUE`, and the short names of settings."""

from collections.abc import Collection, Sequence
from typing import Any

from czsl_bench.config.precedence import parse_alternatives
from czsl_bench.errors import UserError, some, suggestion
from czsl_bench.reporting.rows import Row, as_typed


def full_key(name: str, keys: Collection[str]) -> str:
    """`world` is short for protocol.world, and `lr` for train.lr."""
    wanted = name.strip().lower()
    found = [key for key in keys if key.lower() == wanted] or [
        key for key in keys if key.lower().endswith(f".{wanted}")
    ]
    if len(found) > 1:
        raise UserError(f"'{name}' may mean {some(sorted(found))}. Give one of these.")
    if not found:
        raise UserError(f"These rows have no '{name}'. {suggestion(name, keys)}")
    return found[0]


def kept_where(rows: list[Row], conditions: Sequence[str]) -> list[Row]:
    for condition in conditions:
        name, wanted = parse_alternatives(condition, "--where")
        facts = {row: {"method": row.run.method, "variant": row.run.variant, **row.settings} for row in rows}
        key = full_key(name, {key for own in facts.values() for key in own})
        if not (rows := [row for row in rows if any(_same(facts[row].get(key), value) for value in wanted)]):
            found = some(sorted({as_typed(own[key]) for own in facts.values() if key in own}))
            raise UserError(f"No row has {condition}. {key} is: {found}.")
    return rows


def _same(stored: Any, given: Any) -> bool:
    return stored in (given, [given]) or as_typed(stored).lower() == as_typed(given).lower()
