"""Matplotlib's settings and file output, shared by all plots."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from czsl_bench.errors import UserError
from czsl_bench.files import write_atomically

# The creator field distinguishes our pictures from the user's. The date is left out, so that the same picture always
# gives the same bytes.
_METADATA: dict[str, dict[str, str | None]] = {
    "png": {"Software": "czsl-bench"},
    "svg": {"Creator": "czsl-bench", "Date": None},
    "pdf": {"Creator": "czsl-bench", "CreationDate": None},
}


@contextmanager
def plain_text() -> Iterator[None]:
    """Sets the plot style. A $ in a name does not start a formula, and the same records give the same bytes."""
    style = {"text.parse_math": False, "svg.hashsalt": "czsl-bench", "svg.fonttype": "none", "font.size": 9}
    style["pdf.fonttype"] = 42  # publishers refuse the default, Type 3
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcParams.update({**style, "axes.spines.top": False, "axes.spines.right": False})  # type: ignore[dict-item]
        warnings.filterwarnings("ignore", "Glyph")
        yield


def figure_bytes(figure: Figure, kind: str, dpi: int = 150) -> bytes:
    """Returns a figure as the content of a file. `kind` is "png", "svg" or "pdf"."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=dpi, metadata=_METADATA[kind])
    return buffer.getvalue()


def save_figure(figure: Figure, path: Path) -> None:
    """Saves a figure in the format that the file's extension names."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"Cannot tell a picture's format from {path}. End its name with .png, .svg or .pdf.")
    write_atomically(path, figure_bytes(figure, path.suffix[1:].lower(), dpi=300))
