"""Converts a method's settings into JSON values that are the same in every process."""

import json
import math
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python


def _holds(value: Any, kind: Any) -> bool:
    """Returns whether the value contains an instance of `kind` at any depth. Finite floats do not count."""
    if isinstance(value, kind):
        return not (isinstance(value, float) and math.isfinite(value))
    if isinstance(value, dict):
        return any(_holds(item, kind) for item in value.values())
    if isinstance(value, list | tuple | set):
        return any(_holds(item, kind) for item in value)
    return False


def _ordered(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _ordered(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        items = map(_ordered, value)
        return sorted(items, key=lambda item: (item if isinstance(item, int | float) else 0, json.dumps(item)))
    if isinstance(value, list | tuple):
        return list(map(_ordered, value))
    return to_jsonable_python(value)


def plain_values(config: BaseModel) -> dict[str, Any]:
    """Returns the settings as pydantic writes them to JSON, except that sets are sorted and infinities are kept."""
    exact = config.model_dump(by_alias=True, warnings=False)
    awkward = {name: value for name, value in exact.items() if _holds(value, set | frozenset | float)}
    return config.model_dump(mode="json", by_alias=True, warnings=False) | to_jsonable_python(_ordered(awkward))


def without_infinities(value: Any) -> Any:
    """Replaces non-finite floats, which JSON cannot hold, by "inf", "-inf" and "nan". Pydantic reads these back."""
    if isinstance(value, dict):
        return {key: without_infinities(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_infinities, value))
    return str(value) if _holds(value, float) else value


def allow_infinite_defaults(config: type[BaseModel]) -> None:
    """Lets a method's settings be infinite or NaN if one of its defaults is. Otherwise they must be finite."""
    if config.model_config.get("allow_inf_nan", True):
        return
    settings = [setting for setting in config.model_fields.values() if not setting.default_factory_takes_validated_data]
    if _holds([setting.get_default(call_default_factory=True) for setting in settings], float):
        config.model_config["allow_inf_nan"] = True
        config.model_rebuild(force=True)


def renamed(value: Any, names: Mapping[str, str]) -> Any:
    """Returns a copy of JSON values in which each string that is a key of `names` is replaced, at any depth."""
    if isinstance(value, dict):
        return {key: renamed(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [renamed(item, names) for item in value]
    return names.get(value, value) if isinstance(value, str) else value
