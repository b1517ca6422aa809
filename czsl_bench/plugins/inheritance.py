"""A user's subclass starts from its parent's card, so that the two differ only in what the user wrote."""

import sys
from itertools import chain
from pathlib import Path

from pydantic import BaseModel

from czsl_bench.api import Method
from czsl_bench.config.cards import MethodCard, Preset
from czsl_bench.plugins import registry


def starting_card(entry: registry.Entry, method: type[Method]) -> MethodCard:
    """Returns a method's card merged with its parent's. The title, citation and published results are not inherited."""
    card = registry.method_card(entry)
    if entry.package == registry.BUILT_IN:
        return card
    for parent in method.__mro__[1:]:
        if issubclass(parent, Method) and (found := _entry_of(parent)) and found != entry:
            return _merged(starting_card(found, parent), card, _altered(parent.Config, method.Config))
    return card


def _entry_of(method: type[Method]) -> registry.Entry | None:
    file = Path(getattr(sys.modules.get(method.__module__), "__file__", None) or "/").resolve()
    for entry in chain.from_iterable(registry.methods().values()):
        if entry.path and entry.target.partition(":")[2] in ("", method.__name__):
            home = entry.path.parent if entry.is_folder else entry.path
            if file.is_relative_to(home.resolve()):
                return entry
    return None


def _altered(parent: type[BaseModel], child: type[BaseModel]) -> set[str]:
    """Returns the parent's settings that the subclass lacks, or for which it has another default."""
    return {
        setting.alias or name
        for name, setting in parent.model_fields.items()
        if name not in child.model_fields or child.model_fields[name].default != setting.default
    }


def _merged(parent: MethodCard, card: MethodCard, altered: set[str]) -> MethodCard:
    presets = dict(card.presets)
    for name, inherited in parent.presets.items():
        own = card.presets.get(name, Preset())
        method = {key: value for key, value in inherited.method.items() if key not in altered}
        presets[name] = Preset(authors=own.authors, train=inherited.train | own.train, method=method | own.method)
    ranges = {key: value for key, value in parent.space.method.items() if key not in altered}
    return card.model_copy(
        update={
            "presets": presets,
            "authors_protocol": parent.authors_protocol | card.authors_protocol,
            "space": card.space if card.space.ranges() else parent.space.model_copy(update={"method": ranges}),
        }
    )
