"""What the installed cards add to a table: titles, published figures, and the protocols behind those."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

from pydantic import BaseModel

from czsl_bench.config.cards import DatasetCard, MethodCard, Preset, Published
from czsl_bench.config.precedence import preset_settings
from czsl_bench.config.settings import VISION_LANGUAGE_VIEWS, Protocol
from czsl_bench.config.validation import validated
from czsl_bench.errors import UserError
from czsl_bench.plugins import registry
from czsl_bench.reporting.rows import Row, as_typed

OTHER_SPLIT = "the split does not have the published counts, so the figures are not comparable"
_LONGEST_DATASET_TITLE = 20  # a longer one is a description
Card = TypeVar("Card")


def _readable(catalogue: registry.Catalogue, kind: str, read: Callable[[registry.Entry], Card]) -> dict[str, Card]:
    cards = {}
    for name, entries in catalogue.items():
        try:
            cards[name] = read(registry.only(entries, kind))
        except UserError:
            continue  # a broken plugin must not hide the table
    return cards


def _paper(reference: str) -> tuple[str, ...]:
    """Its first author and its year."""
    found = re.match(r"(\w+).*?\b((?:19|20)\d\d)\b", reference)
    return found.groups() if found else (reference,)


class Cards:
    """Reads them when they are first needed."""

    def __init__(self) -> None:
        self._loaded: dict[str, tuple[MethodCard, type[BaseModel] | None]] = {}

    @cached_property
    def _methods(self) -> dict[str, MethodCard]:
        return _readable(registry.methods(), "method", registry.method_card)

    @cached_property
    def _datasets(self) -> dict[str, DatasetCard]:
        return _readable(registry.datasets(), "dataset", registry.dataset_card)

    @cached_property
    def _titles(self) -> dict[str, str]:
        uses = Counter(card.title for card in self._methods.values())  # a copied card may have kept its title
        return {name: card.title for name, card in self._methods.items() if card.title and uses[card.title] == 1}

    def title(self, method: str) -> str:
        return self._titles.get(method, method)

    def dataset_title(self, dataset: str) -> str:
        title = self._datasets.get(dataset, DatasetCard()).title
        return title if 0 < len(title) <= _LONGEST_DATASET_TITLE else dataset

    def published(self, dataset: str) -> dict[str, Published]:
        return {name: card.published[dataset] for name, card in self._methods.items() if dataset in card.published}

    def _protocol_behind(self, method: str, dataset: str) -> dict[str, Any] | None:
        """That of the authors who printed the figures, who often reran the method in a protocol of their own."""
        paper = _paper(self._methods[method].published[dataset].source)
        for name in (method, *self._methods):
            card = self._methods[name]
            if _paper(card.citation) == paper and dataset in card.authors_protocol:
                stated = card.published_run(dataset)[0]
                stated = {"views": "fresh"} | stated if stated.get("finetune") else stated
                if re.search("clip|siglip", stated.get("backbone", "")):
                    stated = VISION_LANGUAGE_VIEWS | stated
                return validated(Protocol, stated, f"The card of {name}").model_dump(mode="json")
        return None

    def departures(self, row: Row, dataset: str) -> list[str]:
        """How a row's split and protocol differ from those behind its method's published figures."""
        run, card = row.run, self._methods[row.run.method]
        found = [] if run.published_split else [OTHER_SPLIT]
        if run.marks.imported:
            return [*found, "the protocol of imported scores is unknown"]
        ours = Protocol().model_dump(mode="json") | run.settings.protocol.model_dump(mode="json")
        idle = {"augment"} if not ours["views"] else set()
        idle |= set() if run.marks.trained else {"augment", "views"}
        if (theirs := self._protocol_behind(run.method, dataset)) is None:
            found.append(f"the published protocol ({card.published[dataset].protocol}) could not be checked")
        for key, value in (theirs or {}).items():
            if ours[key] != value and key not in idle:
                mine, published = (" + ".join(v) if key == "words" else as_typed(v) for v in (ours[key], value))
                found.append(f"{key} {mine} (published: {published})")
        if run.marks.rescored:
            found.append("it was trained in the other world")
        return found

    def still_differs(self, method: str) -> list[str]:
        return self._methods[method].still_differs

    def changed_settings(self, row: Row, dataset: str) -> list[str] | None:
        """Those in which a row departs from its authors' for this dataset, defaults too. None if that is unknown."""
        if row.marks.imported:
            return None
        card, config = self._with_config(row.run.method)
        if not (preset := card.presets.get(dataset)) or not preset.authors:
            return None
        own = card.published_run(dataset)[1] if dataset in card.authors_protocol else Preset()
        authors = preset_settings(Preset(train=preset.train | own.train, method=preset.method | own.method), config)
        # One that was added later is outside the id at its default, and older rows lack it.
        stated = {f"{table}.{name}" for table in ("train", "method") for name in getattr(own, table)}
        ours, idle = preset_settings(preset, config) | row.settings, _idle(row) - stated
        return [key for key, value in authors.items() if ours.get(key) != value and key not in idle]

    def _with_config(self, method: str) -> tuple[MethodCard, type[BaseModel] | None]:
        """A method's defaults are in its code, so this imports it."""
        from czsl_bench.launch.isolation.imports import import_method
        from czsl_bench.plugins.inheritance import starting_card
        from czsl_bench.plugins.plugin import Plugin

        if method not in self._loaded:
            self._loaded[method] = self._methods[method], None
            with suppress(UserError):  # a broken plugin must not hide the table
                import_method(plugin := Plugin.read(entry := registry.only(registry.methods()[method], "method")))
                self._loaded[method] = starting_card(entry, plugin.load()), plugin.load().Config
        return self._loaded[method]


def _idle(row: Row) -> set[str]:
    """The settings whose value moves no figure."""
    return {*row.run.id_rule.omitted, *row.run.id_rule.counted_as}
