"""Collects settings from defaults, cards, files and the command line, and decides which value is used."""

import logging
import re
import tomllib
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from czsl_bench.config.cards import DatasetCard, MethodCard, Preset
from czsl_bench.config.settings import Paths, Protocol, Range, Settings, Space, Train
from czsl_bench.config.validation import flatten, keys_of, nest, validated
from czsl_bench.config.values import plain_values, without_infinities
from czsl_bench.errors import Unsupported, UserError, closest, suggestion
from czsl_bench.files import read_toml

FALLBACK_PRESET = "mit-states"
_PER_METHOD = ["preset", "authors_protocol", *keys_of(Train, "train.")]
_EVERYWHERE = [*_PER_METHOD, *keys_of(Protocol, "protocol."), *keys_of(Paths, "paths.")]
_ALSO_CALLED = {  # the names that other training libraries use for our settings
    "clip_norm": "clip clip_grad clip_grad_norm grad_clip grad_norm gradient_clip gradient_clip_val max_grad_norm",
    "epochs": "max_epochs n_epochs num_epochs num_train_epochs",
    "lr": "learning_rate",
    "micro_batch": "accumulate accumulate_grad_batches grad_accum gradient_accumulation_steps",
    "schedule": "lr_schedule lr_scheduler scheduler",
    "warmup_epochs": "warmup",
    "weight_decay": "wd",
}
_OPEN_TABLES = ("method.", "space.")  # the valid keys under these prefixes depend on the method
_SCOPED = re.compile(
    r"methods\.(?P<method>[^.]+)\.(?:datasets\.(?P<dataset>.+?)\.(?=train\.|method\.|space\.|preset$|authors_protocol$))?(?P<key>.+)"
)
log = logging.getLogger(__name__)


def _in_lower_case(key: str) -> str:
    """Lower-cases a dotted key, except for the names of methods, datasets and a method's own settings."""
    parts: list[str] = []
    for part in key.split("."):
        is_name = "method" in parts or parts[-1:] in (["methods"], ["datasets"])
        parts.append(part.strip() if is_name else part.strip().lower())
    return ".".join(parts)


def _hint(key: str, known: Collection[str], scope: str) -> str:
    """Returns a suggestion for an unknown key. It names only existing keys, for the same method and dataset."""
    table, _, name = key.lower().replace("-", "_").rpartition(".")
    by_name = {other.rpartition(".")[2]: other for other in known}
    name = next((ours for ours, theirs in _ALSO_CALLED.items() if name in theirs.split() and ours in by_name), name)
    head = table.partition(".")[0]
    tables = {other.partition(".")[0] for other in known if "." in other}
    meant = closest(head, [*tables, "method", "space"]) or ""
    if meant in ("method", "space"):
        return "A method's settings are method.NAME, or methods.METHOD.method.NAME for one; ranges are under space."
    in_table = [own for own, other in by_name.items() if other.startswith(meant)]
    if match := name if name in by_name else closest(name, in_table):
        return f"Did you mean '{scope}{by_name[match]}'?"
    return f"Choose from: {', '.join(sorted(by_name[own] for own in in_table))}."


@dataclass
class Source:
    """One source of settings, such as bench.toml or --set, with its values by dotted keys."""

    name: str
    values: Mapping[str, Any]

    def __post_init__(self) -> None:
        self.values = {_in_lower_case(key): value for key, value in self.values.items()}
        for key in self.values:
            scoped = _SCOPED.fullmatch(key)
            own, known = (scoped["key"], _PER_METHOD) if scoped else (key, _EVERYWHERE)
            if own not in known and not own.startswith(_OPEN_TABLES):
                hint = _hint(own, known, key.removesuffix(own))
                if scoped and own in _EVERYWHERE:
                    hint = f"All methods share {own}: set it without the prefix."
                raise UserError(f"{self.name}: there is no setting '{key}'. {hint}")

    def scopes(self) -> list[re.Match[str]]:
        """Returns the parsed keys that apply to only one method, which start with `methods.NAME.`."""
        return [scoped for key in self.values if (scoped := _SCOPED.fullmatch(key))]

    def outside(self, starts: Sequence[str]) -> list[str]:
        """Returns the keys that have none of these prefixes. A leading `methods.NAME.` scope is ignored."""
        found = []
        for key in self.values:
            scoped = _SCOPED.fullmatch(key)
            unscoped_key = scoped["key"] if scoped else key
            if not unscoped_key.startswith(tuple(starts)):
                found.append(key)
        return found

    def for_run(self, method: str, dataset: str) -> dict[str, Any]:
        """Returns the values that apply to one method on one dataset. A more specific key overrides a general one."""
        values = {key: value for key, value in self.values.items() if not key.startswith(("methods.", "paths."))}
        for scope in (None, dataset):
            for scoped in self.scopes():
                if (scoped["method"], scoped["dataset"]) == (method, scope):
                    values[scoped["key"]] = self.values[scoped.string]
        return values


def _as_toml(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text  # a string whose quotes the shell has removed


def parse_alternatives(assignment: str, option: str) -> tuple[str, list[Any]]:
    """Parses KEY=A,B,C into the key and its values. If a value has commas, all must be TOML, as in [10,20],[30]."""
    key, _, text = (part.strip() for part in assignment.partition("="))
    values = _as_toml(f"[{text}]")
    if not isinstance(values, list):
        values = [_as_toml(part.strip()) for part in text.split(",") if part.strip()]
    if not (key and values):
        raise UserError(f"{option} takes KEY=VALUE, with commas between several values, not '{assignment}'.")
    return key, values


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parses the KEY=VALUE arguments of --set into values by dotted keys."""
    values: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not text:
            raise UserError(f"--set takes KEY=VALUE, such as train.epochs=10, not '{assignment}'.")
        values |= flatten({key: _as_toml(text)})
    return values


@dataclass(frozen=True)
class UserSettings:
    """The user's sources of settings. A later source overrides an earlier one, and the last is the command line."""

    sources: tuple[Source, ...]

    @classmethod
    def load(cls, overrides: Mapping[str, Any] | None = None) -> "UserSettings":
        """Reads bench.toml in the working folder, if it exists, and adds the command line's overrides."""
        file = Path("bench.toml")
        from_file = Source(str(file), flatten(read_toml(file)) if file.exists() else {})
        return cls((from_file, Source("--set", flatten(overrides or {}))))

    def including(self, source: Source) -> "UserSettings":
        """Returns a copy with one more source, which overrides all others except the command line."""
        return UserSettings((*self.sources[:-1], source, self.sources[-1]))

    @property
    def paths(self) -> Paths:
        values = {
            key: value for source in self.sources for key, value in source.values.items() if key.startswith("paths.")
        }
        return validated(Paths, nest(values).get("paths", {}), "Settings", "paths.")

    def check_scopes(self, kind: str, running: Collection[str], listed: Collection[str]) -> None:
        """Reports unknown method or dataset names under `methods.`, whose settings would otherwise be ignored silently.

        `kind` is "method" or "dataset". A likely misspelling raises a UserError, and any other name gives a warning.
        """
        known = {*running, *listed}
        for source in self.sources:
            for name in sorted({scoped[kind] for scoped in source.scopes() if scoped[kind]} - known):
                message = f"{source.name} has settings for the {kind} '{name}', which is not known here."
                # A file can also have settings for methods and datasets that other commands load by path.
                if source is self.sources[-1] or closest(name, listed):
                    raise UserError(f"{message} {suggestion(name, known)}")
                log.warning(message)

    def user_values(self, method: str, dataset: str) -> dict[str, Any]:
        """Returns all values that the user has set for one method on one dataset, by dotted keys."""
        return {key: value for source in self.sources for key, value in source.for_run(method, dataset).items()}

    def for_all_datasets(self, method: str) -> set[str]:
        """Returns the `train.NAME` and `method.NAME` keys that the user has set without naming a dataset."""
        keys = (key.split(".")[:2] for key in self.user_values(method, ""))
        return {".".join(parts) for parts in keys if parts[0] in ("train", "method")}

    def resolve(
        self,
        method: str,
        card: MethodCard,
        config_class: type[BaseModel],
        dataset: str,
        dataset_card: DatasetCard,
        other_datasets: Collection[str] = (),
    ) -> Settings:
        """Returns the settings of one method on one dataset, from the cards, the preset and the user's sources.

        The user's `preset` may name any of `other_datasets`, even one for which this method has no preset.
        """
        user = {key: value for key, value in self.user_values(method, dataset).items() if not key.startswith("space.")}
        preset_name = _preset_name(
            user.pop("preset", dataset_card.split_of or None),
            dataset,
            card,
            [*other_datasets, *filter(None, [dataset_card.split_of])],
        )
        preset = card.presets.get(preset_name or "", Preset())
        as_authors = user.pop("authors_protocol", False)
        if not isinstance(as_authors, bool):
            raise UserError(f"Settings: authors_protocol cannot be {as_authors!r}. Give true or false.")
        if as_authors and dataset not in card.authors_protocol:
            raise Unsupported(method, f"has no authors' protocol for {dataset} in its card.")
        protocol, own = card.published_run(dataset) if as_authors else ({}, Preset())
        values = {
            **flatten(dataset_card.protocol | protocol, "protocol."),
            **flatten({"train": preset.train | own.train, "method": preset.method | own.method}),
            **user,
        }
        finetune = {"finetune": values.get("protocol.finetune", False), "views": "fresh"}
        if validated(Protocol, finetune, "Settings", "protocol.").finetune and "protocol.views" not in user:
            values["protocol.views"] = 0 if as_authors and values.get("protocol.views") == 0 else "fresh"
        return checked_settings({**values, "preset": preset_name}, method, config_class)

    def space(self, method: str, card: MethodCard, dataset: str) -> dict[str, Range]:
        """Returns the user's search space if there is one, and otherwise the one in the method's card."""
        for source in reversed(self.sources):
            values = {key: value for key, value in source.for_run(method, dataset).items() if key.startswith("space.")}
            if values:
                return validated(Space, nest(values)["space"], source.name, "space.").ranges()
        return card.space.ranges()


def checked_settings(values: Mapping[str, Any], method: str, config_class: type[BaseModel]) -> Settings:
    """Validates values with dotted keys, and returns them as Settings with the method's defaults filled in."""
    nested = nest(values)
    for name in nested.get("method", {}).keys() & Train.model_fields.keys() - config_class.model_fields.keys():
        if all(setting.alias != name for setting in config_class.model_fields.values()):
            raise UserError(f"Settings of {method}: there is no setting 'method.{name}'. Did you mean 'train.{name}'?")
    config = validated(config_class, nested.get("method", {}), f"Settings of {method}", "method.")
    return validated(Settings, {**nested, "method": plain_values(config)}, "Settings")


def preset_settings(preset: Preset, config_class: type[BaseModel] | None) -> dict[str, Any]:
    """Returns the `train` and `method` settings, by dotted keys, that a preset gives if the user sets nothing."""
    train = Train().model_dump(mode="json") | preset.train
    method = preset.method
    with suppress(UserError):  # validation fails if a setting has no default
        method = plain_values(validated(config_class, method, "")) if config_class else method
    tables = {"train": train, "method": without_infinities(method)}
    return {f"{table}.{name}": value for table, values in tables.items() for name, value in values.items()}


def _preset_name(asked: object, dataset: str, card: MethodCard, other_datasets: Collection[str]) -> str | None:
    known = {*card.presets, *other_datasets, dataset}
    if asked is not None and str(asked) not in known:
        raise UserError(f"There is no preset '{asked}'. {suggestion(str(asked), known)}")
    return next((name for name in (str(asked or dataset), FALLBACK_PRESET) if name in card.presets), None)
