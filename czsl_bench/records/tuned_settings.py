"""Stores the settings that a hyperparameter search chose, so that a later `run --tuned` finds them."""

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
    """One trial of a search."""

    settings: dict[str, Any]  # the settings that were drawn, nested as in bench.toml
    val_auc: float | None = None  # its best val AUC up to `epoch`
    epoch: int | None = None  # the epoch at which it ended or was stopped
    folder: str | None = None  # the folder of its log and its trackers' files, under METHOD-ID.search
    error: str | None = None


def _conditions(run: Run) -> dict[str, Any]:
    """Returns the run's conditions without the None values, which TOML cannot hold."""
    return {key: value for key, value in run.conditions().items() if key != "imported" and value is not None}


class Tuning(Strict):
    """The result of a search, as METHOD.tuned.toml stores it."""

    format: Literal[1, 2] = 2
    split: str
    val_auc: float
    budget: Budget
    chosen: dict[str, Any]  # nested, as in bench.toml
    # Format 1 has none of these.
    conditions: dict[str, Any] = Field(default_factory=dict)  # as Run.conditions, with digests of backbone and words
    names: dict[str, Any] = Field(default_factory=dict)  # the names of the backbone and the word vectors
    trials: list[Trial] = Field(default_factory=list)  # in the order in which they ended

    @classmethod
    def of(cls, run: Run, budget: Budget, trials: Sequence[Trial]) -> "Tuning | None":
        """Returns the result of a search with these trials, or None if every trial failed."""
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
        """The chosen settings, by their dotted keys."""
        return flatten(self.chosen)

    def chose(self, settings: Settings) -> bool:
        """Returns whether these settings have all the chosen values, however they got them."""
        resolved = flatten(settings.model_dump(mode="json"))
        return all(resolved.get(key) == value for key, value in self.values.items())

    def differences(self, run: Run) -> list[str]:
        """Describes how the split and the protocol of the search differ from those of this run."""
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
                    prefix = "" if key == "k" else "protocol."
                    found.append(f"{prefix}{key}={shown}")
        return found

    def budget_for(self, run: Run) -> Budget:
        """Returns the search's budget, with a note of how its split and protocol differ from this run's."""
        return self.budget.model_copy(update={"origin": ", ".join(self.differences(run)) or None})

    @staticmethod
    def nearest_first(tunings: Iterable["Tuning"], run: Run) -> list["Tuning"]:
        """Sorts the searches so that the one whose split and protocol are most like this run's comes first."""
        return sorted(tunings, key=lambda tuning: (tuning.split != run.content.split, len(tuning.differences(run))))

    @classmethod
    def _files(cls, runs: Path, method: str, dataset: str) -> dict[Path, "Tuning"]:
        folder = runs / file_name(dataset)
        name = glob.escape(file_name(method))
        paths = [*folder.glob(f"{name}.tuned.toml"), *sorted(folder.glob(f"{name}@*.tuned.toml"))]
        return {path: validated(cls, read_toml(path), str(path)) for path in paths}

    @classmethod
    def stored(cls, runs: Path, method: str, dataset: str) -> list["Tuning"]:
        """Returns the stored searches of this method and dataset, on any split and protocol."""
        return list(cls._files(runs, method, dataset).values())

    def save(self, runs: Path, run: Run) -> Path:
        """Writes the file and returns its path. It replaces only a search with the same split and protocol."""
        folder = runs / file_name(run.dataset)
        name = file_name(run.method)
        folder.mkdir(parents=True, exist_ok=True)
        with Lock(folder / ".tuned.lock", f"saving tuned settings in {folder}"):
            stored = self._files(runs, run.method, run.dataset)
            fresh = folder / (f"{name}@{digest(self.conditions)[:8]}.tuned.toml" if stored else f"{name}.tuned.toml")
            path = next((path for path, other in stored.items() if other.conditions == self.conditions), fresh)
            write_atomically(path, tomli_w.dumps(self.model_dump(exclude_none=True)))
        return path
