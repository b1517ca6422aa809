"""Converts the name of an attribute or object into words that a text model or a word-vector file knows."""

import re

_BETWEEN_WORDS = re.compile(r"_|(?<!\d)\.|\.(?!\d)")  # a dot between two digits is a decimal point


def as_words(name: str) -> str:
    """Returns a name as lower-case words that are separated by spaces.

    For example, `in_the_air` becomes "in the air", and `Boots.Knee.High` becomes "boots knee high". A name that
    consists only of separators is returned unchanged.
    """
    return " ".join(_BETWEEN_WORDS.sub(" ", name.lower()).split()) or name
