"""Writes tables as LaTeX floats that span a two-column page."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence

from czsl_bench.reporting.marks import MARKS
from czsl_bench.reporting.tables import Cell, Line, Table


def _greek(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    return name.title() if letter.isupper() else name


_LATEX = {
    **{letter: f"\\{letter}" for letter in "&%$#_{}"},
    # Without braces, LaTeX would read these as part of the \\ before them, or as ligatures.
    **{letter: f"{{{letter}}}" for letter in "[]*`"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    **{mark.sign: mark.latex for mark in MARKS.values() if mark.latex},
    "✓": r"$\surd$",
    "✗": r"$\times$",
    "×": r"$\times$",
    "–": "--",
    "—": "---",
    "‘": "{`}",
    "’": "{'}",
    "“": "{``}",
    "”": "{''}",
    **dict(
        zip("ßæÆœŒøØłŁı", map("\\{}{{}}".format, ["ss", "ae", "AE", "oe", "OE", "o", "O", "l", "L", "i"]), strict=True)
    ),
    # Greek letters that look like Latin ones have no command.
    **dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True)),
    **{letter: f"$\\{_greek(letter)}$" for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"},
    "ς": r"$\varsigma$",
    "µ": r"$\mu$",
}
_LATEX_ACCENTS = {
    "\u0300": "`",
    "\u0301": "'",
    "\u0302": "^",
    "\u0303": "~",
    "\u0304": "=",
    "\u0306": "u",
    "\u0307": ".",
    "\u0308": '"',
    "\u030a": "r",
    "\u030b": "H",
    "\u0323": "d",
    "\u030c": "v",
    "\u0327": "c",
}


def _letter(letter: str) -> str:
    if letter in _LATEX or letter.isascii():
        return _LATEX.get(letter, letter)
    base, *accents = list(unicodedata.normalize("NFD", letter))
    if base.isascii() and base.isalpha() and len(accents) == 1 and accents[0] in _LATEX_ACCENTS:
        return f"\\{_LATEX_ACCENTS[accents[0]]}{{{base}}}"
    return f"{{[U+{ord(letter):04X}]}}"  # pdfLaTeX stops at a letter that its fonts lack


def escaped(text: str) -> str:
    """Returns LaTeX that prints `text` literally."""
    return "".join(map(_letter, unicodedata.normalize("NFC", text)))


def cell_text(cell: Cell) -> str:
    """Returns a cell's value as LaTeX, without bold type or a standard deviation."""
    if cell.value is None:
        return "--" if cell.text else ""
    return f"${cell.text}$" if cell.text[:1] in ("+", "-") and isinstance(cell.value, float) else escaped(cell.text)


def _cell(cell: Cell) -> str:
    text = cell_text(cell)
    if cell.bold:
        text = rf"\textbf{{{text}}}"
    elif cell.underlined:
        text = rf"\underline{{{text}}}"
    return text if cell.std is None else rf"{text}{{\tiny$\pm${cell.std:.1f}}}"


def _row(line: Line, write: Callable[[str], str]) -> str:
    marks = escaped(line.marks)
    if marks:
        marks = f" {marks}" if line.marks.startswith("[") else rf"\textsuperscript{{{marks}}}"  # a source, or signs
    return " & ".join([write(line.name) + marks, *map(_cell, line.cells)]) + r" \\"


def tabular(table: Table, write: Callable[[str], str] = escaped, block_label: str = r"\emph") -> Iterator[str]:
    """Yields the lines of a `tabular` environment.

    `write` converts names and headings to LaTeX, and `block_label` is the command that typesets a block's label.
    """
    yield rf"\begin{{tabular}}{{@{{}}l{''.join('l' if heading.is_text else 'c' for heading in table.headings)}@{{}}}}"
    yield r"\toprule"
    groups = table.groups()
    if any(group for group, _ in groups):
        spans = (rf"\multicolumn{{{len(members)}}}{{c}}{{{write(group)}}}" for group, members in groups)
        yield " & ".join(["", *spans]) + r" \\"
        yield " ".join(rf"\cmidrule(lr){{{own[0] + 2}-{own[-1] + 2}}}" for group, own in groups if group)
    yield " & ".join([table.corner, *("$n$" if h.name == "n" else write(h.name) for h in table.headings)]) + r" \\"
    for block in table.blocks:
        yield r"\midrule"
        if block.label:
            yield rf"\multicolumn{{{len(table.headings) + 1}}}{{@{{}}l}}{{{block_label}{{{write(block.label)}}}}} \\"
        yield from (_row(line, write) for line in block.lines)
    yield r"\bottomrule"
    yield r"\end{tabular}"


def latex(tables: Sequence[Table]) -> str:
    """Returns the tables as LaTeX floats, each with its caption and notes."""
    out = [r"% Needs \usepackage{booktabs}. A table that is too wide shrinks; with graphicx, just enough to fit."]
    for table in tables:
        notes = (escaped(note).replace(" ", "~", 1) for note in table.notes)  # a sign stays with its note
        crowded = table.columns_with_std()
        out += [
            r"\begin{table*}",
            r"\centering",
            rf"\caption{{{escaped(f'{table.title}: {table.protocol}.')}}}",
            r"\smallskip",
            r"\scriptsize\setlength{\tabcolsep}{2pt}" if crowded else r"\footnotesize\setlength{\tabcolsep}{4pt}",
            r"\def\figures{" + "\n".join(tabular(table)) + "}",
            r"\sbox0{\figures}\ifdim\wd0>\linewidth",
            r"  \ifdefined\resizebox\resizebox{\linewidth}{!}{\figures}\else\tiny\figures\fi",
            r"\else\figures\fi\par\smallskip",
            rf"\parbox{{\linewidth}}{{\scriptsize\raggedright {' '.join(notes)}}}",
            r"\end{table*}",
        ]
    return "\n".join(out) + "\n"
