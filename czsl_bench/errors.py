"""Errors that the user can fix, and helpers for the text of their messages."""

import difflib
import errno
import unicodedata
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in the input. The message gives the cause and the fix, so no traceback is shown."""


class Unsupported(UserError):
    """A method cannot run in this protocol. `--method all` skips it with a note."""

    def __init__(self, method: str, reason: str) -> None:
        super().__init__(f"The method {method} {reason}")
        self.reason = reason


def closest(word: str, known: Iterable[str]) -> str | None:
    """Returns the known name that is most similar to `word`, or None if no name is similar."""
    by_lower_case = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def suggestion(word: str, known: Iterable[str]) -> str:
    """Returns a sentence that suggests a correction for a misspelt word, or lists the known names."""
    names = sorted(known)
    if match := closest(word, names):
        return f"Did you mean '{match}'?"
    return f"Choose from: {list_names(names, 20)}." if names else "There are none to choose from."


def list_names(items: Iterable[object], limit: int = 8) -> str:
    """Lists the first `limit` items, and says how many more there are."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def printable(text: str) -> str:
    """Replaces control characters with spaces, so that a name cannot control a terminal or break a table."""
    return "".join(" " if unicodedata.category(letter) in ("Cc", "Cs", "Zl", "Zp") else letter for letter in text)


def pluralize(number: int, noun: str) -> str:
    """Returns a number with its noun, such as "1 seed" or "3 seeds"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_size(byte_count: float) -> str:
    """Formats a number of bytes in kB, MB or GB."""
    if byte_count >= 1e9:
        return f"{byte_count / 1e9:,.1f} GB"
    if byte_count >= 1e6:
        return f"{byte_count / 1e6:,.1f} MB"
    return f"{byte_count / 1e3:,.1f} kB"


def explain_os_error(error: OSError) -> str | None:
    """Returns the cause and the fix of a common file error, or None if the error may be a bug."""
    where = error.filename or "a file"
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"The disk is full, so {where} could not be written. "
            "Free some space (see `czsl-bench cache`) and run the command again."
        )
    if error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG):
        return f"Cannot use {where}: {error.strerror}. Choose another path, or correct this one."
    return None
