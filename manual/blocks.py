"""Fills the generated blocks of the Markdown pages.

A block starts with `<!-- generated: KIND ARGUMENT -->` and ends with `<!-- end -->`. Its content is stored in the page,
so that the page can also be read without building the site.
"""

import re
from collections.abc import Callable
from pathlib import Path

from manual import DOCS, ROOT, cards, commands, settings, signatures
from manual.markup import code_block

_BLOCK = re.compile(r"(?P<start><!-- generated: (?P<call>.+?) -->\n).*?<!-- end -->", re.DOTALL)
GENERATORS: dict[str, Callable[..., str]] = {
    "file": lambda path: code_block(ROOT / path),
    "commands": commands.all_commands,
    "settings": settings.all_settings,
    "signatures": signatures.signature_table,
    "methods": cards.method_table,
    "method": cards.method_page,
    "datasets": cards.dataset_table,
    "dataset": cards.dataset_page,
}


def outdated_pages() -> dict[Path, str]:
    """Returns the new text of each page that is missing or differs from its sources."""
    stored = {page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *DOCS.rglob("*.md")]}
    empty = {page: f"<!-- generated: {call} -->\n<!-- end -->\n" for page, call in cards.pages().items()}
    current = {page: _BLOCK.sub(_filled, text) for page, text in (empty | stored).items()}
    return {page: text for page, text in current.items() if text != stored.get(page)}


def _filled(block: re.Match[str]) -> str:
    kind, *arguments = block["call"].split()
    return f"{block['start']}{GENERATORS[kind](*arguments).strip()}\n<!-- end -->"
