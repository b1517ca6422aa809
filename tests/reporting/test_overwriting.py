"""No output destroys a user's file."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from czsl_bench.cli.outputs import require_replaceable
from czsl_bench.errors import UserError
from czsl_bench.plotting import save_figure
from made_up_runs import on, put
from support import invoke, train, write


def refused(path, *command):
    before = Path(path).read_bytes()
    with pytest.raises(UserError, match="give --force"):
        invoke(*command, path)
    assert Path(path).read_bytes() == before


@pytest.mark.parametrize("layout", ["ranking", "paper"])
@pytest.mark.parametrize("suffix", ["txt", "md", "csv", "json", "tex"])
def test_a_table_replaces_an_earlier_table(layout, suffix):
    put("a", 0), put("a", 0, changes=on("other"))
    invoke("table", "--layout", layout, "--output", f"table.{suffix}")
    put("newcomer", 0)
    invoke("table", "--output", f"table.{suffix}")
    assert "newcomer" in Path(f"table.{suffix}").read_text()


def test_a_table_replaces_nothing_else():
    put("a", 0)
    for suffix in ("tex", "md", "html"):
        invoke("table", "--output", f"table.{suffix}")
    invoke("table", "--output", "table.html")
    files = [
        write("bench.toml", "train.lr = 0.1\n"),
        write("labels.csv", "image,attr,obj,set\na.png,red,cat,train\n"),
        write("quotes.csv", "dataset,method,auc\ntoy,theirs,12\n"),
        write("main.tex", f"\\begin{{document}}\n{Path('table.tex').read_text()}\\end{{document}}\n"),
        write("section.tex", Path("table.tex").read_text() + "As the table shows, we win.\n"),
        write("notes.md", Path("table.md").read_text() + "\nAs the table shows, we win.\n"),
        next(Path("runs").rglob("result.json")),
    ]
    for file in files:
        refused(file, "table", "--output")
    invoke("table", "--output", "main.tex", "--force")
    assert Path("main.tex").read_text() == Path("table.tex").read_text()


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_a_plot_replaces_only_our_pictures(suffix):
    put("a", 0)
    Figure((1, 1)).savefig(f"mine.{suffix}")
    refused(f"mine.{suffix}", "table", "--plot")
    save_figure(Figure((1, 1)), Path(f"ours.{suffix}"))
    require_replaceable(Path(f"ours.{suffix}"), "picture", force=False)


def test_export_inspect_and_pack_replace_only_their_own(toy):
    train("compcos", toy)
    for _ in range(2):
        invoke("export", "compcos", "--output", "ours.npz"), invoke("pack", "compcos", "--output", "ours.zip")
    np.savez("theirs.npz", **np.load("ours.npz"))
    for file in (write("methods/plain.py", "# my method\n"), "theirs.npz", "ours.zip"):
        refused(file, "export", "compcos", "--output")
    refused(shutil.copy("theirs.npz", "photos.zip"), "pack", "compcos", "--output")
    refused(shutil.copy(toy.parent / "images/red dog/0.png", "photo.png"), "inspect", "compcos", "--output")
