"""The rows under a runs folder, finished or not, and what sets them apart."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from czsl_bench.errors import UserError
from czsl_bench.records.formats import FAILURE, RESULT, Run
from czsl_bench.records.io import read_run
from czsl_bench.records.layout import PLAN
from czsl_bench.records.scanning import folders_under

_SHOWN_DIGITS = 8


@dataclass
class RowFiles:
    run: Run
    files: dict[Path, Run] = field(default_factory=dict)  # its plans, records and failures, copies included

    @property
    def identity(self) -> str:
        return self.run.identity()

    @property
    def names(self) -> list[str]:
        return names_of(self.files.values())

    def seed_files(self, name: str) -> dict[int, Path]:
        """The first file of this name for each seed."""
        return {run.seed: path for path, run in reversed(self.files.items()) if path.name == name}


def rows_under(root: Path, problems: list[str]) -> list[RowFiles]:
    rows: dict[str, RowFiles] = {}
    for folder, files in folders_under(root.absolute()):
        if name := next((name for name in (RESULT, FAILURE, PLAN) if name in files), None):
            try:
                run = read_run(Run, folder / name)
            except UserError as error:
                problems.append(str(error))
                continue
            rows.setdefault(run.identity(), RowFiles(run)).files[folder / name] = run
    return list(rows.values())


def differences(runs: Iterable[Run]) -> dict[str, str]:
    """By id: what sets a row apart from the others of its method and dataset."""
    namesakes = defaultdict(list)
    for identity, run in {run.identity(): run for run in runs}.items():
        namesakes[run.dataset, run.method].append((identity, run, run.conditions() | run.choices()))
    found = {}
    for group in namesakes.values():
        keys = dict.fromkeys(key for *_, values in group for key in values)
        unlike = [key for key in keys if any(values.get(key) != group[0][2].get(key) for *_, values in group)]
        peers = [run for _, run, _ in group]
        unlike = [key for key in unlike if not _set_alike(key, peers)]
        for identity, run, values in group:
            found[identity] = ", ".join(_assignment(key, values.get(key, "default"), run, peers) for key in unlike)
    return found


def _set_alike(key: str, runs: list[Run]) -> bool:
    """A method's setting that all have alike can still be in only some ids, as it acts only in those rows."""
    table, _, name = key.partition(".")
    values = [run.settings.method.get(name) for run in runs]
    return table == "method" and not any(run.content.files for run in runs) and values.count(values[0]) == len(values)


def _assignment(key: str, value: Any, run: Run, peers: list[Run]) -> str:
    protocol = dict(run.settings.protocol)
    if key in ("backbone", "words") and any(getattr(peer.settings.protocol, key) != protocol[key] for peer in peers):
        value = protocol[key]
    elif key in ("backbone", "words", "split", "source") and value:
        value = value[:_SHOWN_DIGITS]
    shown = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"{'protocol.' if key in protocol else ''}{key}={shown}"


def names_of(runs: Iterable[Run]) -> list[str]:
    """What a user may call the row of these seeds, beside its id."""
    names = []
    for run in {run.variant: run for run in runs}.values():
        names += [run.method, f"{run.method}-{run.identity()}"]
        if run.variant:
            names += [run.variant, f"{run.method} ({run.variant})"]
    return names


def title(run: Run) -> str:
    return f"{run.method}{f' ({run.variant})' if run.variant else ''} on {run.dataset}"
