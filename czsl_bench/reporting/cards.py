"""What the installed cards add to a table: titles, published results, and the protocols behind those."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

from pydantic import BaseModel

from czsl_bench.config.cards import DatasetCard, MethodCard, Preset
from czsl_bench.config.precedence import preset_settings
from czsl_bench.config.settings import OTHER_WORLD, VISION_LANGUAGE_VIEWS, Protocol
from czsl_bench.config.validation import validated
from czsl_bench.data.csv_files import tidy
from czsl_bench.errors import UserError
from czsl_bench.plugins import registry
from czsl_bench.records.conditions import as_typed
from czsl_bench.records.result_set import ResultSet
from czsl_bench.reporting.quotes import Quote, shipped

OTHER_SPLIT = "the split does not have the published counts, so the results are not comparable"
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

    def method_card(self, method: str) -> MethodCard:
        return self._methods.get(method, MethodCard())

    def dataset_title(self, dataset: str) -> str:
        title = self._datasets.get(dataset, DatasetCard()).title
        return title if 0 < len(title) <= _LONGEST_DATASET_TITLE else dataset

    def dataset_names(self) -> list[str]:
        return list(self._datasets)

    def is_on(self, quote: Quote, dataset: str) -> bool:
        return quote.dataset in (tidy(dataset), tidy(self.dataset_title(dataset)))

    @cached_property
    def _published(self) -> list[Quote]:
        """Those of the installed methods: from the shipped table for a built-in one, and else from its card."""
        built_in = {name for name, found in registry.methods().items() if found[-1].package == registry.BUILT_IN}
        quotes = [quote for quote in shipped() if quote.method in built_in]
        for name, card in self._methods.items():
            for dataset, entry in card.published.items():
                paper = _paper(entry.source)
                papers = [other for other in (name, *self._methods) if _paper(self._methods[other].citation) == paper]
                run_as = next((other for other in papers if dataset in self._methods[other].authors_protocol), "")
                protocol, world = (
                    re.sub(r",? ?(closed|open) world", "", entry.protocol),
                    "open" if "open world" in entry.protocol else "closed",
                )
                quotes.append(
                    Quote(name, self.title(name), tidy(dataset), world, entry.source, protocol, entry.figures, run_as)
                )
        return quotes

    def published(self, dataset: str, world: str) -> dict[str, Quote]:
        return {quote.method: quote for quote in self._published if quote.world == world and self.is_on(quote, dataset)}

    def behind(self, result: ResultSet, dataset: str) -> Quote | None:
        """The published results of an experiment's method: those of its world, or else of the other."""
        world = result.run.settings.protocol.world
        return (self.published(dataset, OTHER_WORLD[world]) | self.published(dataset, world)).get(result.run.method)

    def lead(self, result: ResultSet, dataset: str, key: str) -> float | None:
        """Our mean of a metric less the published one. None if either is unknown."""
        quote = self.behind(result, dataset)
        theirs = quote.figure(key, result.run.k) if quote else None
        if theirs is None or not (ours := result.metric(key)).values:
            return None
        return ours.mean - theirs

    def _protocol_of(self, quote: Quote, dataset: str) -> dict[str, Any] | None:
        """That of the authors who printed the results, who often reran the method in a protocol of their own."""
        if dataset not in (card := self._methods.get(quote.run_as, MethodCard())).authors_protocol:
            return None
        stated = card.published_run(dataset)[0] | {"world": quote.world}
        stated = {"views": "fresh"} | stated if stated.get("finetune") else stated
        if re.search("clip|siglip", stated.get("backbone", "")):
            stated = VISION_LANGUAGE_VIEWS | stated
        return validated(Protocol, stated, f"The card of {quote.run_as}").model_dump(mode="json")

    def departures(self, result: ResultSet, dataset: str) -> list[str]:
        """How an experiment's split and protocol differ from those behind its method's published results."""
        run, quote = result.run, self.behind(result, dataset)
        assert quote is not None
        found = [] if run.published_split else [OTHER_SPLIT]
        if run.marks.imported:
            return [*found, "the protocol of imported scores is unknown"]
        ours = Protocol().model_dump(mode="json") | run.settings.protocol.model_dump(mode="json")
        idle = {"augment"} if not ours["views"] else set()
        idle |= set() if run.marks.trained else {"augment", "views"}
        if (theirs := self._protocol_of(quote, dataset)) is None:
            found.append(f"the published protocol ({quote.protocol}) could not be checked")
        for key, value in (theirs or {}).items():
            if ours[key] != value and key not in idle:
                mine, published = (" + ".join(v) if key == "words" else as_typed(v) for v in (ours[key], value))
                found.append(f"{key} {mine} (published: {published})")
        trained_in = (
            self._methods[quote.run_as].authors_protocol[dataset].get("world", "closed") if theirs else quote.world
        )
        if ours["world"] == quote.world and run.marks.rescored != (trained_in != quote.world):
            found.append(f"its epoch was not chosen in the {trained_in} world")
        return found

    def still_differs(self, method: str) -> list[str]:
        return self._methods.get(method, MethodCard()).still_differs

    def changed_settings(self, result: ResultSet, dataset: str) -> list[str] | None:
        """The settings that are not the authors' for this dataset, defaults included. None if that is unknown."""
        if result.marks.imported:
            return None
        card, config = self._with_config(result.run.method)
        if not (preset := card.presets.get(dataset)) or not preset.authors:
            return None
        own = card.published_run(dataset)[1] if dataset in card.authors_protocol else Preset()
        authors = preset_settings(Preset(train=preset.train | own.train, method=preset.method | own.method), config)
        # One that was added later is outside the id at its default, and older records lack it.
        stated = {f"{table}.{name}" for table in ("train", "method") for name in getattr(own, table)}
        ours, idle = preset_settings(preset, config) | result.settings, _idle(result) - stated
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


def _idle(result: ResultSet) -> set[str]:
    """The settings whose value changes no result."""
    return {*result.run.id_rule.omitted, *result.run.id_rule.counted_as}
