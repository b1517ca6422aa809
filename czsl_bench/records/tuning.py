"""The settings that a search chose, kept where a later `run` finds them."""

import glob
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import tomli_w
from pydantic import Field

from czsl_bench.config.settings import Settings
from czsl_bench.config.validation import Strict, flatten, validated
from czsl_bench.files import Lock, digest, read_toml, write_atomically
from czsl_bench.records.formats import Budget, Run
from czsl_bench.records.layout import file_name


class Trial(Strict):
    settings: dict[str, Any]  # those that were drawn, nested as in bench.toml
    val_auc: float | None = None  # its best, up to `epoch`
    epoch: int | None = None  # where it ended or was stopped
    folder: str | None = None  # of its log and its trackers' files, under METHOD-ID.search
    error: str | None = None


def _conditions(run: Run) -> dict[str, Any]:
    """As TOML can hold them."""
    return {key: value for key, value in run.conditions().items() if key != "imported" and value is not None}


class Tuning(Strict):
    format: Literal[1, 2] = 2
    split: str
    val_auc: float
    budget: Budget
    chosen: dict[str, Any]  # nested, as in bench.toml
    # Format 1 has none of these.
    conditions: dict[str, Any] = Field(default_factory=dict)  # as Run.conditions: the backbone and words by content
    names: dict[str, Any] = Field(default_factory=dict)  # of those two
    trials: list[Trial] = Field(default_factory=list)  # in the order in which they ended

    @classmethod
    def of(cls, run: Run, budget: Budget, trials: Sequence[Trial]) -> "Tuning | None":
        """None if every trial failed."""
        scored = [(trial.val_auc, trial.settings) for trial in trials if trial.val_auc is not None]
        if not scored:
            return None
        val_auc, chosen = max(scored, key=lambda trial: trial[0])
        return cls(
            split=run.content.split,
            val_auc=val_auc,
            budget=budget,
            chosen=chosen,
            conditions=_conditions(run),
            names={"backbone": run.settings.protocol.backbone, "words": run.settings.protocol.words},
            trials=list(trials),
        )

    @property
    def values(self) -> dict[str, Any]:
        return flatten(self.chosen)

    def chose(self, settings: Settings) -> bool:
        """Whether these settings hold all that was chosen, by whatever route."""
        resolved = flatten(settings.model_dump(mode="json"))
        return all(resolved.get(key) == value for key, value in self.values.items())

    def differences(self, run: Run) -> list[str]:
        """What the search had in place of this run's split and protocol."""
        found = [] if self.split == run.content.split else [f"another split ({self.split[:8]})"]
        if not self.conditions:
            return [*found, "a protocol that was not recorded"]
        theirs = _conditions(run)
        same_name = self.names.get("backbone") == run.settings.protocol.backbone
        if same_name and self.conditions.get("backbone") == run.content.backbone:
            theirs["backbone"] = run.content.backbone  # an earlier release had a digest of the weights alone
        for key in dict.fromkeys([*self.conditions, *theirs]):
            if key != "split" and self.conditions.get(key) != theirs.get(key):
                value = self.names.get(key, self.conditions.get(key, "default"))
                if key in self.names and value == getattr(run.settings.protocol, key):
                    found += ["other weights in the backbone"] if key == "backbone" else ["other word vectors"]
                else:
                    shown = value if isinstance(value, str) else json.dumps(value)
                    found.append(f"{'' if key == 'k' else 'protocol.'}{key}={shown}")
        return found

    def budget_for(self, run: Run) -> Budget:
        return self.budget.model_copy(update={"origin": ", ".join(self.differences(run)) or None})

    @staticmethod
    def nearest_first(tunings: Iterable["Tuning"], run: Run) -> list["Tuning"]:
        return sorted(tunings, key=lambda tuning: (tuning.split != run.content.split, len(tuning.differences(run))))

    @classmethod
    def _files(cls, runs: Path, method: str, dataset: str) -> dict[Path, "Tuning"]:
        folder, name = runs / file_name(dataset), glob.escape(file_name(method))
        paths = [*folder.glob(f"{name}.tuned.toml"), *sorted(folder.glob(f"{name}@*.tuned.toml"))]
        return {path: validated(cls, read_toml(path), str(path)) for path in paths}

    @classmethod
    def stored(cls, runs: Path, method: str, dataset: str) -> list["Tuning"]:
        """On any split and protocol."""
        return list(cls._files(runs, method, dataset).values())

    def save(self, runs: Path, run: Run) -> Path:
        """It replaces only a search of the same split and protocol."""
        folder, name = runs / file_name(run.dataset), file_name(run.method)
        folder.mkdir(parents=True, exist_ok=True)
        with Lock(folder / ".tuned.lock", f"saving tuned settings in {folder}"):
            stored = self._files(runs, run.method, run.dataset)
            fresh = folder / (f"{name}@{digest(self.conditions)[:8]}.tuned.toml" if stored else f"{name}.tuned.toml")
            path = next((path for path, other in stored.items() if other.conditions == self.conditions), fresh)
            write_atomically(path, tomli_w.dumps(self.model_dump(exclude_none=True)))
        return path
