"""Generates a page for each built-in method and dataset from its card."""

import csv
import importlib
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from czsl_bench.api import Method
from czsl_bench.config.cards import DatasetCard, MethodCard, read_card
from czsl_bench.plugins import registry
from czsl_bench.plugins.plugin import Plugin
from manual import DOCS, ROOT
from manual.markup import first_paragraph, table, toml_value
from manual.settings import settings_table

_DATASET_CARDS = {path.stem: path for path in sorted((ROOT / "datasets" / "czsl_datasets").glob("*.toml"))}
_METHOD_MODULES = {name: module for module, name in sorted(registry.built_in_modules().items())}
_PUBLISHED_COLUMNS = {"Seen": "test_seen", "Unseen": "test_unseen", "HM": "test_hm", "AUC": "test_auc"}


def pages() -> dict[Path, str]:
    """Returns the path of each card's page, with the generator call that fills it."""
    methods = {DOCS / "reference" / "methods" / f"{name}.md": f"method {name}" for name in _METHOD_MODULES}
    datasets = {DOCS / "reference" / "datasets" / f"{name}.md": f"dataset {name}" for name in _DATASET_CARDS}
    return methods | datasets


def _method(name: str) -> tuple[type[Method], MethodCard]:
    (entry,) = [entry for entry in registry.methods()[name] if entry.package == registry.BUILT_IN]
    return Plugin.read(entry).load(), registry.method_card(entry)


def method_table(kind: str) -> str:
    """Returns a table of the methods that need a text encoder (kind `text`), or of the others (kind `vision`)."""
    rows = []
    for name in _METHOD_MODULES:
        method, card = _method(name)
        needs = method.needs_for(method.Config())
        if (needs.text or needs.text_tower) == (kind == "text"):
            idea = first_paragraph(method.__doc__ or "").split(": ", 1)[-1]  # without the name before the colon
            rows.append((f"[{card.title}]({name}.md)", f"`{name}`", _capitalised(idea)))
    return table(["Method", "Name", "Idea"], rows)


def method_page(name: str) -> str:
    """Returns the page of one method."""
    method, card = _method(name)
    module = importlib.import_module(_METHOD_MODULES[name])
    source = Path(inspect.getfile(module)).resolve().relative_to(ROOT)
    # The first paragraph of the module's docstring repeats the citation.
    _, _, description = (inspect.getdoc(module) or "").partition("\n\n")
    parts = [
        f"# {card.title}",
        card.citation and f"{card.citation}.",
        description,
        f"Run it with `--method {name}`. This is version {method.version} of the method. Its "
        f"[code](../../../{source.as_posix()}) and its [card](../../../{source.with_suffix('.toml').as_posix()}) "
        "are the sources of this page.",
        _section("Settings", method.Config.model_fields and settings_table("method", method.Config)),
        _section("Presets", _presets(card)),
        _section("The authors' protocol", _by_dataset(card.authors_protocol)),
        _section("Differences from the paper and its code", _bullets(card.departures)),
        _section("Differences that remain under the authors' protocol", _bullets(card.still_differs)),
        _section("Published results", _published(name)),
    ]
    return "\n\n".join(filter(None, parts))


def _section(heading: str, text: object) -> str:
    return f"## {heading}\n\n{text}" if text else ""


def _bullets(sentences: list[str]) -> str:
    return "\n".join(f"- {_capitalised(sentence).removesuffix('.')}." for sentence in sentences)


def _capitalised(text: str) -> str:
    return text[0].upper() + text[1:]


def _presets(card: MethodCard) -> str:
    return _by_dataset(
        {
            f"{dataset} ({'authors' if preset.authors else 'ours'})": {"train": preset.train, "method": preset.method}
            for dataset, preset in card.presets.items()
        }
    )


def _by_dataset(settings: Mapping[str, Mapping[str, Any]]) -> str:
    """Returns a table of settings with a column for each dataset. Keys outside `train` and `method` are protocol."""
    columns = {}
    for dataset, values in settings.items():
        own = {f"{group}.{key}": value for group in ("train", "method") for key, value in values.get(group, {}).items()}
        protocol = {f"protocol.{key}": value for key, value in values.items() if key not in ("train", "method")}
        columns[dataset] = protocol | own
    keys = dict.fromkeys(key for column in columns.values() for key in column)
    rows = [
        [f"`{key}`", *(toml_value(column[key]) if key in column else "" for column in columns.values())] for key in keys
    ]
    return table(["Setting", *columns], rows) if rows else ""


def _published(name: str) -> str:
    with (ROOT / "czsl_bench" / "reporting" / "published.csv").open(encoding="utf-8", newline="") as file:
        results = [result for result in csv.DictReader(file) if result["method"] == name]
    rows = []
    for result in results:
        k = read_card(DatasetCard, _DATASET_CARDS[result["dataset"]]).k
        metrics = [result[f"{key}@{k}"] for key in _PUBLISHED_COLUMNS.values()]
        rows.append([result["dataset"], result["world"], k, *metrics, result["protocol"], result["source"]])
    if not rows:
        return ""
    headings = ["Dataset", "World", "k", *_PUBLISHED_COLUMNS, "Protocol", "Source"]
    return (
        f"These test results are quoted from papers. They were not measured with czsl-bench.\n\n{table(headings, rows)}"
    )


def dataset_table() -> str:
    """Returns a table of the built-in datasets."""
    rows = []
    for name, path in _DATASET_CARDS.items():
        card = read_card(DatasetCard, path)
        counts = [f"{card.counts[key]:,}" if key in card.counts else "" for key in ("attrs", "objs", "train_pairs")]
        rows.append([f"[{card.title}]({name}.md)", f"`{name}`", *counts, card.k])
    return table(["Dataset", "Name", "Attributes", "Objects", "Training pairs", "k"], rows)


def dataset_page(name: str) -> str:
    """Returns the page of one dataset."""
    path = _DATASET_CARDS[name]
    card = read_card(DatasetCard, path)
    archives = [
        (
            f"`{archive.file}`",
            f"<{archive.url}>",
            "in a browser" if archive.by_hand else "by `data fetch`",
            "yes" if archive.checksum else "no",
        )
        for archive in card.archives.values()
    ]
    parts = [
        f"# {card.title}",
        card.citation and f"{card.citation}.",
        card.generator and "czsl-bench draws this dataset when it is first used, so it needs no download.",
        card.split_of and f"This is another split of the images of [{card.split_of}]({card.split_of}.md).",
        f"Use it with `--dataset {name}`. Checkpoints are chosen by the val AUC at k = {card.k}. The dataset's "
        f"[card](../../../{path.relative_to(ROOT).as_posix()}) is the source of this page.",
        _section("Default protocol", _by_dataset({"Value": card.protocol})),
        _section(
            "Published counts",
            card.counts
            and table(["Count", "Value"], [(f"`{key}`", f"{count:,}") for key, count in card.counts.items()]),
        ),
        _section("Downloads", archives and table(["File", "Address", "Downloaded", "Has a checksum"], archives)),
    ]
    return "\n\n".join(filter(None, parts))
