"""Writes methods.bib, with an entry for each paper that the cards of a suite's methods cite."""

import re
import unicodedata
from collections.abc import Iterable

from czsl_bench.config.cards import MethodCard
from czsl_bench.errors import printable
from czsl_bench.reporting.markup.latex import escaped

_NAME = r"[^,]+?"
# Such as "Saini, Pham and Shrivastava, Disentangling Visual Embeddings for Attributes and Objects, CVPR 2022".
_CITATION = re.compile(
    rf"(?P<authors>{_NAME} et al\.|(?:{_NAME}, )*?{_NAME} and {_NAME}|{_NAME}), "
    r"(?P<title>.+), (?P<venue>[^,]+?),? (?P<year>(?:19|20)\d\d)\.?"
)
_FIRST_WORDS_TO_SKIP = ("a", "an", "the", "on", "from")


def citation_key(card: MethodCard) -> str:
    """Returns the BibTeX key, or an empty string if the card cites nothing.

    A generated key joins the first author, the year and the title's first word.
    """
    if card.bibtex:
        return card.bibtex_key
    parts = _CITATION.fullmatch(card.citation)
    if not parts:
        return "".join(_words(card.citation)[:4])
    title = [word for word in _words(parts["title"]) if word not in _FIRST_WORDS_TO_SKIP]
    return "".join([*_words(parts["authors"])[:1], parts["year"], *title[:1]])


def bibliography(cards: Iterable[MethodCard]) -> str:
    """Returns the content of methods.bib. A paper with several methods gets only one entry."""
    entries = {citation_key(card): _entry(card) for card in cards if citation_key(card)}
    return "".join(f"\n{entry}\n" for _, entry in sorted(entries.items()))


def _words(text: str) -> list[str]:
    return re.findall("[a-z0-9]+", unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode().lower())


def _entry(card: MethodCard) -> str:
    if card.bibtex:
        return card.bibtex.strip()
    kind = "misc"
    fields = {"key": citation_key(card), "note": _field(card.citation)}
    if parts := _CITATION.fullmatch(card.citation):
        authors = card.authors or re.split(", | and ", parts["authors"].replace(" et al.", ", others"))
        kind, place = ("article", "journal") if "arXiv" in parts["venue"] else ("inproceedings", "booktitle")
        fields = {
            "author": " and ".join(map(_field, authors)),
            "title": f"{{{_field(parts['title'])}}}",  # the inner braces keep its capitals
            place: _field(parts["venue"]),
            "year": parts["year"],
        }
    lines = "".join(f"  {name} = {{{value}}},\n" for name, value in fields.items())
    return f"@{kind}{{{citation_key(card)},\n{lines}}}"


def _field(text: str) -> str:
    """Escapes a field's text. Braces are removed, because BibTeX counts even escaped braces."""
    return escaped(re.sub("[{}]", "", printable(text)))
