"""Handles the LaTeX that the author wrote, which is the only text in a paper's files that is not escaped."""

import re
from collections.abc import Mapping

from czsl_bench.errors import UserError
from czsl_bench.reporting.markup.latex import escaped

_FIRST_PLACEHOLDER = 0xF0000  # of a private-use plane of Unicode
_MATHS = re.compile(r"(?<!\\)(\$.+?(?<!\\)\$)")
_TYPE_STYLE = re.compile(r"\\(?:textbf|textit|textsc|texttt|textsf|textrm|emph|mbox)\{")


class AuthorText:
    """Replaces each piece of the author's LaTeX by one placeholder character while tables and plots are built.

    A piece can then appear inside a note or a legend, and the text around it is still escaped.
    """

    def __init__(self) -> None:
        self._pieces: dict[str, str] = {}

    def placeholder(self, latex: str) -> str:
        """Returns the character that represents this piece of LaTeX."""
        for letter, piece in self._pieces.items():
            if piece == latex:
                return letter
        letter = chr(_FIRST_PLACEHOLDER + len(self._pieces))
        self._pieces[letter] = latex
        return letter

    def placeholders(self, names: Mapping[str, str]) -> dict[str, str]:
        """Returns `names` with each value replaced by its placeholder."""
        return {key: self.placeholder(latex) for key, latex in names.items()}

    def _parts(self, text: str) -> list[str]:
        return re.split(f"([{''.join(self._pieces)}])", text) if self._pieces else [text]

    def as_latex(self, text: str) -> str:
        """Escapes `text` for LaTeX, and replaces the placeholders by the author's LaTeX."""
        # The braces keep a name that starts with [ or * apart from the \\ before it.
        return "".join(
            f"{{{self._pieces[part]}}}" if part in self._pieces else escaped(part) for part in self._parts(text)
        )

    def as_mathtext(self, text: str) -> str:
        """Converts `text` for matplotlib, which must draw it with `text.parse_math` on."""
        return "".join(
            _mathtext(self._pieces[part]) if part in self._pieces else part.replace("$", r"\$")
            for part in self._parts(text)
        )


def _mathtext(latex: str) -> str:
    """Converts LaTeX to mathtext.

    Matplotlib knows no commands outside dollar signs, so font styles are dropped there.
    """
    from matplotlib.mathtext import MathTextParser  # it is slow to import, and tables do not need it

    parts = _MATHS.split(latex)
    for place, part in enumerate(parts):
        if place % 2:
            try:
                MathTextParser("path").parse(part)
            except ValueError:
                raise _cannot_draw(part, latex) from None
            continue
        plain = re.sub(r"(?<!\\)[{}]", "", _TYPE_STYLE.sub("", part))
        plain = re.sub(r"\\[ ,]|~", " ", plain).replace("---", "—").replace("--", "–")
        if command := re.search(r"\\[A-Za-z]+|\\[^&%#_{}$]|(?<!\\)\$", plain):
            raise _cannot_draw(command[0], latex)
        parts[place] = re.sub(r"\\([&%#_{}])", r"\1", plain)
    return "".join(parts)


def _cannot_draw(part: str, latex: str) -> UserError:
    return UserError(
        f"A plot cannot draw {part} in the name '{latex}'. Give this plot its own `names`, with plain text and "
        "standard maths between dollars."
    )
