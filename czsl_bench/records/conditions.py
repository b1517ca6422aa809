"""Everything in which two experiments can differ, as values that can be compared and shown."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from czsl_bench.config.settings import Protocol, Train
from czsl_bench.config.values import renamed
from czsl_bench.records.formats import Run


@dataclass(unsafe_hash=True)
class Versioned:
    """Something that a setting only names, such as a file or a backbone. Two are equal if their digests are equal."""

    name: str = field(compare=False)
    digest: str
    # If one name has been used for different contents, the scan numbers them in the order of their first use.
    version: int = field(default=1, compare=False)
    versions: int = field(default=1, compare=False)

    def __str__(self) -> str:
        return self.name if self.versions == 1 else f"{self.name} version {self.version}"


def versioned_in(value: Any) -> Iterator[Versioned]:
    """Yields each Versioned in a value, including those in nested dicts and lists."""
    if isinstance(value, Versioned):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from versioned_in(item)


def as_typed(value: Any) -> str:
    """Returns a value as a user would type it after `--set KEY=`."""
    if isinstance(value, str | Versioned):
        return str(value)
    return json.dumps(value, ensure_ascii=False, default=str)


def differing(descriptions: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the keys on which the descriptions do not all agree."""
    keys = dict.fromkeys(key for description in descriptions for key in description)
    return [key for key in keys if any(other.get(key) != descriptions[0].get(key) for other in descriptions)]


@functools.cache
def _defaults() -> dict[str, dict[str, Any]]:
    """Returns the defaults. If an older record lacks a setting, it ran with what is now that setting's default."""
    return {"protocol": Protocol().model_dump(mode="json"), "train": Train().model_dump(mode="json"), "method": {}}


def settings_of(run: Run) -> dict[str, Any]:
    """Returns a run's settings by their dotted keys, with the defaults filled in.

    Imported scores have only a world and the facts that their author declared.
    """
    if run.marks.imported:
        declared = {f"declared.{name}": value for name, value in run.declared.items()}
        return {"protocol.world": run.settings.protocol.world, **declared}
    tables = {"protocol": dict(run.settings.protocol), "train": run.settings.train, "method": run.settings.method}
    settings = {"preset": run.settings.preset, "processes": run.processes}
    for table, values in tables.items():
        settings |= {f"{table}.{name}": value for name, value in (_defaults()[table] | values).items()}
    return settings


def conditions_of(run: Run, settings: Mapping[str, Any], hashed: Mapping[str, Any]) -> dict[str, Any]:
    """Merges the settings with the other `hashed` values, and puts a Versioned in place of each name or digest."""
    content = run.content
    protocol = run.settings.protocol
    conditions = {**hashed, **settings, "split": Versioned(run.dataset, content.split), "filtered": run.filtered}
    conditions.pop("preset", None)  # it only says where some values came from
    if run.marks.imported:
        return {key: value for key, value in conditions.items() if key in settings or "." not in key}
    conditions["protocol.backbone"] = Versioned(protocol.backbone, hashed["protocol.backbone"])
    conditions["protocol.words"] = Versioned(" + ".join(protocol.words), content.words)
    if content.augment:
        conditions["protocol.augment"] = Versioned(settings["protocol.augment"], content.augment)
    if not run.built_in:
        conditions["source"] = Versioned(run.method, content.source)
    if content.files:
        files: dict[str, Any] = {name: Versioned(name, digest) for name, digest in content.files.items()}
        conditions |= {f"method.{name}": value for name, value in renamed(run.settings.method, files).items()}
    return conditions


def describe(key: str, value: Any) -> str:
    """Describes one condition in a few words, for a label. The result is empty if there is nothing to say."""
    if key == "source":
        return f"revision {value.version}" if value else "built in"
    if value is None and (key in ("outdated", "probe", "parent") or key.startswith("read ")):
        return ""
    if key == "reads":
        return f"reading {value}"
    if key == "parent":
        return f"from weights trained with {value}"
    if key == "outdated":
        return "outdated" if value else "current"
    if key.startswith("read "):
        return f"read {value}"
    if key == "probe":
        return f"behaviour {value}"
    return f"{key}={'default' if value is None else as_typed(value)}"
