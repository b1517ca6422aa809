"""Looks up titles, published results and published protocols in the cards of the installed methods and datasets."""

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
from czsl_bench.reporting.quotes import Quote, built_in_quotes

OTHER_SPLIT = "the split does not have the published counts, so the results are not comparable"
_LONGEST_DATASET_TITLE = 20  # a longer title is a description, and does not fit a heading
Card = TypeVar("Card")


def _readable_cards(
    catalogue: registry.Catalogue, kind: str, read: Callable[[registry.Entry], Card]
) -> dict[str, Card]:
    cards = {}
    for name, entries in catalogue.items():
        try:
            cards[name] = read(registry.only(entries, kind))
        except UserError:
            continue  # a broken plugin must not hide the table
    return cards


def _paper(reference: str) -> tuple[str, ...]:
    """Returns the first author and the year of a reference, which identify the paper."""
    found = re.match(r"(\w+).*?\b((?:19|20)\d\d)\b", reference)
    return found.groups() if found else (reference,)


class Cards:
    """The cards of all installed methods and datasets. They are read when they are first needed."""

    def __init__(self) -> None:
        self._loaded: dict[str, tuple[MethodCard, type[BaseModel] | None]] = {}

    @cached_property
    def _methods(self) -> dict[str, MethodCard]:
        return _readable_cards(registry.methods(), "method", registry.method_card)

    @cached_property
    def _datasets(self) -> dict[str, DatasetCard]:
        return _readable_cards(registry.datasets(), "dataset", registry.dataset_card)

    @cached_property
    def _titles(self) -> dict[str, str]:
        uses = Counter(card.title for card in self._methods.values())  # a copied card may have kept its title
        return {name: card.title for name, card in self._methods.items() if card.title and uses[card.title] == 1}

    def title(self, method: str) -> str:
        """Returns the title on a method's card, or the method's name if the card has no unique title."""
        return self._titles.get(method, method)

    def method_card(self, method: str) -> MethodCard:
        return self._methods.get(method, MethodCard())

    def dataset_title(self, dataset: str) -> str:
        """Returns the title on a dataset's card, or the dataset's name if the card has no short title."""
        title = self._datasets.get(dataset, DatasetCard()).title
        return title if 0 < len(title) <= _LONGEST_DATASET_TITLE else dataset

    def dataset_names(self) -> list[str]:
        return list(self._datasets)

    def matches_dataset(self, quote: Quote, dataset: str) -> bool:
        """Returns whether a quoted result is for this dataset, by the dataset's name or title."""
        return quote.dataset in (tidy(dataset), tidy(self.dataset_title(dataset)))

    @cached_property
    def _published(self) -> list[Quote]:
        """The installed methods' published results. They come from published.csv, or from a plugin's own card."""
        built_in = {name for name, found in registry.methods().items() if found[-1].package == registry.BUILT_IN}
        quotes = [quote for quote in built_in_quotes() if quote.method in built_in]
        for name, card in self._methods.items():
            for dataset, entry in card.published.items():
                paper = _paper(entry.source)
                papers = [other for other in (name, *self._methods) if _paper(self._methods[other].citation) == paper]
                run_as = next((other for other in papers if dataset in self._methods[other].authors_protocol), "")
                protocol = re.sub(r",? ?(closed|open) world", "", entry.protocol)
                world = "open" if "open world" in entry.protocol else "closed"
                quotes.append(
                    Quote(name, self.title(name), tidy(dataset), world, entry.source, protocol, entry.figures, run_as)
                )
        return quotes

    def published(self, dataset: str, world: str) -> dict[str, Quote]:
        """Returns the published results for a dataset and a world, by method."""
        return {
            quote.method: quote
            for quote in self._published
            if quote.world == world and self.matches_dataset(quote, dataset)
        }

    def published_for(self, result: ResultSet, dataset: str) -> Quote | None:
        """Returns the published results of an experiment's method.

        Those of the experiment's own world are preferred.
        """
        world = result.run.settings.protocol.world
        return (self.published(dataset, OTHER_WORLD[world]) | self.published(dataset, world)).get(result.run.method)

    def difference_from_published(self, result: ResultSet, dataset: str, key: str) -> float | None:
        """Returns our mean of a metric minus the published value, or None if either is unknown."""
        quote = self.published_for(result, dataset)
        theirs = quote.metric(key, result.run.k) if quote else None
        if theirs is None or not (ours := result.metric(key)).values:
            return None
        return ours.mean - theirs

    def _protocol_of(self, quote: Quote, dataset: str) -> dict[str, Any] | None:
        """Returns the protocol of the paper that reported these results, or None if it is unknown.

        That paper often ran the method again in its own protocol.
        """
        if dataset not in (card := self._methods.get(quote.run_as, MethodCard())).authors_protocol:
            return None
        stated = card.published_run(dataset)[0] | {"world": quote.world}
        if stated.get("finetune"):
            stated = {"views": "fresh"} | stated
        if re.search("clip|siglip", stated.get("backbone", "")):
            stated = VISION_LANGUAGE_VIEWS | stated
        return validated(Protocol, stated, f"The card of {quote.run_as}").model_dump(mode="json")

    def protocol_differences(self, result: ResultSet, dataset: str) -> list[str]:
        """Lists how an experiment's split and protocol differ from those of its method's published results."""
        run = result.run
        quote = self.published_for(result, dataset)
        assert quote is not None
        found = [] if run.published_split else [OTHER_SPLIT]
        if run.marks.imported:
            return [*found, "the protocol of imported scores is unknown"]
        ours = Protocol().model_dump(mode="json") | run.settings.protocol.model_dump(mode="json")
        irrelevant = set() if ours["views"] else {"augment"}
        if not run.marks.trained:
            irrelevant |= {"augment", "views"}
        if (theirs := self._protocol_of(quote, dataset)) is None:
            found.append(f"the published protocol ({quote.protocol}) could not be checked")
        for key, value in (theirs or {}).items():
            if ours[key] != value and key not in irrelevant:
                mine, published = (" + ".join(v) if key == "words" else as_typed(v) for v in (ours[key], value))
                found.append(f"{key} {mine} (published: {published})")
        trained_in = (
            self._methods[quote.run_as].authors_protocol[dataset].get("world", "closed") if theirs else quote.world
        )
        if ours["world"] == quote.world and run.marks.rescored != (trained_in != quote.world):
            found.append(f"its epoch was not chosen in the {trained_in} world")
        return found

    def still_differs(self, method: str) -> list[str]:
        """Returns the known differences between this implementation and the authors' code."""
        return self._methods.get(method, MethodCard()).still_differs

    def changed_settings(self, result: ResultSet, dataset: str) -> list[str] | None:
        """Returns the settings, defaults included, that differ from the authors' for this dataset.

        Returns None if the authors' settings are unknown.
        """
        if result.marks.imported:
            return None
        card, config = self._with_config(result.run.method)
        if not (preset := card.presets.get(dataset)) or not preset.authors:
            return None
        own = card.published_run(dataset)[1] if dataset in card.authors_protocol else Preset()
        authors = preset_settings(Preset(train=preset.train | own.train, method=preset.method | own.method), config)
        # A setting that was added later is not part of the id at its default value, and older records lack it.
        stated = {f"{table}.{name}" for table in ("train", "method") for name in getattr(own, table)}
        ours = preset_settings(preset, config) | result.settings
        irrelevant = _irrelevant_settings(result) - stated
        return [key for key, value in authors.items() if ours.get(key) != value and key not in irrelevant]

    def _with_config(self, method: str) -> tuple[MethodCard, type[BaseModel] | None]:
        """Returns a method's card and its Config class.

        This imports the method, because its defaults are in its code.
        """
        from czsl_bench.launch.isolation.imports import import_method
        from czsl_bench.plugins.inheritance import starting_card
        from czsl_bench.plugins.plugin import Plugin

        if method not in self._loaded:
            self._loaded[method] = self._methods[method], None
            with suppress(UserError):  # a broken plugin must not hide the table
                entry = registry.only(registry.methods()[method], "method")
                plugin = Plugin.read(entry)
                import_method(plugin)
                self._loaded[method] = starting_card(entry, plugin.load()), plugin.load().Config
        return self._loaded[method]


def _irrelevant_settings(result: ResultSet) -> set[str]:
    """Returns the settings whose value does not affect the results."""
    return {*result.run.id_rule.omitted, *result.run.id_rule.counted_as}
