"""The author's own LaTeX: the only text of a paper's files that is not escaped."""

import re
from collections.abc import Mapping

from czsl_bench.errors import UserError
from czsl_bench.reporting.markup.latex import escaped

_FIRST_PLACEHOLDER = 0xF0000  # of a private-use plane of Unicode
_MATHS = re.compile(r"(?<!\\)(\$.+?(?<!\\)\$)")
_TYPE_STYLE = re.compile(r"\\(?:textbf|textit|textsc|texttt|textsf|textrm|emph|mbox)\{")


class AuthorText:
    """Each piece of the author's LaTeX passes through the layout of tables and plots as one placeholder character.

    So it can stand inside a note or a legend, and everything around it is still escaped.
    """

    def __init__(self) -> None:
        self._pieces: dict[str, str] = {}

    def placeholder(self, latex: str) -> str:
        for letter, piece in self._pieces.items():
            if piece == latex:
                return letter
        letter = chr(_FIRST_PLACEHOLDER + len(self._pieces))
        self._pieces[letter] = latex
        return letter

    def placeholders(self, names: Mapping[str, str]) -> dict[str, str]:
        return {key: self.placeholder(latex) for key, latex in names.items()}

    def _parts(self, text: str) -> list[str]:
        return re.split(f"([{''.join(self._pieces)}])", text) if self._pieces else [text]

    def as_latex(self, text: str) -> str:
        # The braces keep a name that starts with [ or * apart from the \\ before it.
        return "".join(
            f"{{{self._pieces[part]}}}" if part in self._pieces else escaped(part) for part in self._parts(text)
        )

    def as_mathtext(self, text: str) -> str:
        """For matplotlib, with `text.parse_math` on."""
        return "".join(
            _mathtext(self._pieces[part]) if part in self._pieces else part.replace("$", r"\$")
            for part in self._parts(text)
        )


def _mathtext(latex: str) -> str:
    """Matplotlib draws the maths between dollars. Around it, it knows no commands, so type styles are dropped."""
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
