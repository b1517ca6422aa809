"""Wraps a paper's tables and plots in LaTeX floats."""

from collections.abc import Callable, Sequence

from czsl_bench.reporting.markup.latex import tabular
from czsl_bench.reporting.tables import Table
from czsl_bench.sweeps.suite_file import Exhibit

Writer = Callable[[str], str]  # converts text to LaTeX


def table_float(name: str, exhibit: Exhibit, table: Table, write: Writer) -> str:
    """Returns the float of a table, with its caption, label and notes."""
    kept = [note for note in table.notes if exhibit.notes != "none" or note not in table.explanations]
    notes = _notes(kept, write)
    body = "\n".join(tabular(table, write, block_label=r"\czslblock"))
    lines = [
        _caption(exhibit, write(f"{table.title}: {table.protocol}."), notes, f"tab:{name}"),
        r"\smallskip",
        rf"\small\setlength{{\tabcolsep}}{{{3 if exhibit.width == 'column' else 5}pt}}",
        rf"\def\czsltable{{{body}}}",
        r"% A block's label wraps at the width of the numbers. A table that is too wide is scaled to fit.",
        r"\def\czslblock#1{}\sbox0{\czsltable}\edef\czslwidth{\the\wd0}",
        r"\def\czslblock#1{\parbox[t]{\czslwidth}{\raggedright\strut\emph{#1}\strut}}",
        r"\ifdim\czslwidth>\linewidth\resizebox{\linewidth}{!}{\czsltable}\else\czsltable\fi",
        *_notes_below(exhibit, notes),
    ]
    return _float("table", exhibit, lines)


def figure_float(name: str, exhibit: Exhibit, subject: str, remarks: Sequence[str], write: Writer) -> str:
    """Returns the float that includes the plot NAME.pdf. `subject` is the default caption."""
    notes = _notes(remarks, write)
    lines = [
        r"% The picture is beside this file.",
        rf"\edef\czslpicture{{\ifx\CurrentFilePath\empty\else\CurrentFilePath/\fi {name}.pdf}}",
        r"\includegraphics[width=\linewidth,height=0.7\textheight,keepaspectratio]{\czslpicture}",
        *_notes_below(exhibit, notes),
        _caption(exhibit, write(subject), notes, f"fig:{name}"),
    ]
    return _float("figure", exhibit, lines)


def _float(kind: str, exhibit: Exhibit, lines: Sequence[str]) -> str:
    environment = kind if exhibit.width == "column" else f"{kind}*"
    return "\n".join([rf"\begin{{{environment}}}[tp]", r"\centering", *lines, rf"\end{{{environment}}}", ""])


def _notes(notes: Sequence[str], write: Writer) -> str:
    """Joins the notes, and keeps each sign on the same line as the word after it."""
    return " ".join(f"{write(note[0])}~{write(note[2:])}" if note[1:2] == " " else write(note) for note in notes)


def _caption(exhibit: Exhibit, default: str, notes: str, default_label: str) -> str:
    caption = exhibit.caption.strip() or default
    if exhibit.notes == "caption" and notes:
        caption += f"\n{notes}"
    return f"\\caption{{{caption}}}\n\\label{{{exhibit.label or default_label}}}"


def _notes_below(exhibit: Exhibit, notes: str) -> list[str]:
    if exhibit.notes == "caption" or not notes:
        return []
    return [r"\par\smallskip", rf"\parbox{{\linewidth}}{{\scriptsize\raggedright {notes}}}"]
