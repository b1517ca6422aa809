"""Turns nested settings into validated models. An error message names the wrong key and says how to fix it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from czsl_bench.errors import UserError, suggestion

AnyModel = TypeVar("AnyModel", bound=BaseModel)


class Strict(BaseModel):
    """An immutable pydantic model that refuses unknown keys, infinities, and booleans in place of numbers."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, ser_json_inf_nan="constants"
    )

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation in (int, float):
            raise ValueError("Give a number")
        return value


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turns nested dicts into one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value})
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Turns a dict with dotted keys into nested dicts."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *tables, leaf = key.split(".")
        table = nested
        for name in tables:
            if not isinstance(table.get(name), dict):
                table[name] = {}
            table = table[name]
        table[leaf] = value
    return nested


def keys_of(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """Yields every dotted key that a model accepts."""
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from keys_of(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name


def _names_at(annotation: Any, path: Sequence[int | str]) -> Iterator[str]:
    """Yields the keys that the nested table at `path` accepts."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = {field.alias or name: field.annotation for name, field in annotation.model_fields.items()}
        if path and path[0] == annotation.__name__:  # pydantic puts the name of a union's member into the path
            path = path[1:]
        yield from _names_at(fields.get(str(path[0])), path[1:]) if path else fields
    for argument in get_args(annotation):
        yield from _names_at(argument, path[1:] if get_origin(annotation) in (dict, list, tuple) else path)


def validated(model: type[AnyModel], values: Mapping[str, Any], where: str, prefix: str = "") -> AnyModel:
    """Returns the values as an instance of `model`, or raises a UserError for the first invalid value.

    `where` names the source of the values in the message, and `prefix` is put before the key.
    """
    try:
        return model.model_validate(values, extra="forbid")
    except ValidationError as invalid:
        error = invalid.errors()[0]
    key = prefix + ".".join(str(part) for part in error["loc"])
    if error["type"] == "extra_forbidden":
        hint = suggestion(str(error["loc"][-1]), set(_names_at(model, error["loc"][:-1])))
        raise UserError(f"{where}: there is no setting '{key}'. {hint}")
    if error["type"] == "missing":
        raise UserError(f"{where}: '{key}' needs a value.")
    reason = error["msg"].removeprefix("Value error, ")
    reason += "" if reason.endswith((".", "?")) else "."
    raise UserError(f"{where}: {key} cannot be {error['input']!r}. {reason}" if error["loc"] else f"{where}: {reason}")
