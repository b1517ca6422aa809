"""Tests of `table --layout paper`."""

import io
import re
import subprocess
import unicodedata

import numpy as np
import pandas as pd
import pytest
from scipy.stats import rankdata

from made_up_runs import FINE_TUNED, IMPORTED, NASTY, markdown, on, put, rows
from support import invoke, needs_programs, write

PAPER = ("--layout", "paper")
DATASETS = {"ut-zappos": 1, "mit-states": 1, "vaw-czsl": 3}
TITLES = {"tmn": "TMN", "labelembed-plus": "LabelEmbed+", "oadis": "OADis"}
ASKED = (*PAPER, "--dataset", ",".join(DATASETS), "--method", ",".join(TITLES))
needs_latex = needs_programs("pdflatex", "pdftotext")


@pytest.fixture
def figures():
    """[methods, the paper's 12 columns, seeds]. A method's settings differ between the datasets, as presets do."""
    found = []
    for method, levels in zip(TITLES, [(20, 50, 30), (30, 40, 10), (40, 60, 70)], strict=True):
        found.append([])
        for (dataset, k), level in zip(DATASETS.items(), levels, strict=True):
            own = [put(method, seed, level, {**on(dataset), "settings/train/lr": level}) for seed in range(3)]
            found[-1] += [
                [r["metrics"]["test"][f"{name}@{k}"] for r in own] for name in ("seen", "unseen", "hm", "auc")
            ]
    return np.array(found)


def compiled(packages="booktabs"):
    """The text of table.tex on a page as wide as CVPR's, and LaTeX's log."""
    page = r"\setlength{\textwidth}{6.875in}\setlength{\oddsidemargin}{-.2in}\setlength{\textheight}{9in}"
    head = rf"\documentclass[twocolumn]{{article}}\usepackage{{{packages}}}{page}"
    write("paper.tex", head + r"\begin{document}\input{table}\end{document}")
    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"], capture_output=True)
    log = done.stdout.decode(errors="replace")
    assert done.returncode == 0 and r"Overfull \hbox" not in log, log
    return subprocess.run(["pdftotext", "-layout", "paper.pdf", "-"], capture_output=True, text=True).stdout


@needs_latex
def test_three_datasets_fit_a_two_column_paper(figures):
    invoke("table", *ASKED, "--output", "table.tex")
    text = compiled()
    assert re.search(r"UT-Zappos +MIT-States +VAW-CZSL \(top 3\)", text) and "over 3 seeds" in text
    lines = re.findall(r"^ *(TMN|LabelEmbed\+|OADis) +(\d.*)", text, re.MULTILINE)
    assert [title for title, _ in lines] == list(TITLES.values())
    for (_, line), own in zip(lines, figures, strict=True):
        cells = [(f"{seeds.mean():.1f}", f"{seeds.std(ddof=1):.1f}") for seeds in own]
        assert re.findall(r"(\d+\.\d) ?± ?(\d+\.\d)", line) == cells


@needs_latex
@pytest.mark.parametrize(("options", "packages"), [((*PAPER, "--mean-rank"), "booktabs,graphicx"), ((), "booktabs")])
def test_every_mark_block_and_name_compiles(figures, options, packages):
    marks = {
        "seeds": 2,
        "marks/trained_elsewhere": True,
        "marks/heldout_names": True,
        "marks/adapted": True,
        "details/margin_effect": 9,
    }
    put("oadis", 0, changes={**on("mit-states"), **FINE_TUNED, **marks})
    put(NASTY, 0, changes={**on("mit-states"), **IMPORTED}), put("tmn", 0, changes=on(NASTY))
    columns = ("--columns", "auc,time,train.optimizer", "--highlight", "top2")
    invoke("table", *options, *columns, "--published", "--output", "table.tex")
    text = compiled(packages)
    assert all(said in text for said in ("Published, not ranked", "Our mean minus", "50% & #"))


def test_every_format_has_the_same_cells(figures):
    means = figures.mean(2)
    keys = [f"{dataset}/test_{name}@{k}" for dataset, k in DATASETS.items() for name in ("seen", "unseen", "hm", "auc")]
    for frame in (
        pd.DataFrame(rows(*ASKED)),
        pd.read_csv(io.StringIO(invoke("table", *ASKED, "--format", "csv").stdout)),
    ):
        assert frame["name"].tolist() == list(TITLES.values())
        np.testing.assert_allclose(frame[keys], means)
        np.testing.assert_allclose(frame[[f"{key}_std" for key in keys]], figures.std(2, ddof=1))
    for kind in ("terminal", "markdown"):
        text = invoke("table", *ASKED, "--format", kind, "--no-std").stdout
        for title, own in zip(TITLES.values(), means, strict=True):
            lines = " ".join(line for line in text.splitlines() if line.lstrip("| ").startswith(title))
            assert re.findall(r"\d+\.\d", lines) == [f"{mean:.1f}" for mean in own]
        assert "±" not in text


def test_best_second_and_mean_rank(figures):
    ranks = rankdata(-figures.mean(2).round(1), axis=0)
    text = markdown(*ASKED, "--highlight", "top2", "--mean-rank", "--no-std")
    for title, own in zip(TITLES.values(), ranks, strict=True):
        *cells, rank = next(line for line in text.splitlines() if title in line).strip("| ").split(" | ")[1:]
        assert [1 if "**" in cell else 2 if "<ins>" in cell else 3 for cell in cells] == own.tolist()
        assert rank == f"{own.mean():.2f}"
    assert "**" not in markdown(*ASKED, "--highlight", "none")
    put("newcomer", 0, 90, on("mit-states"))  # it lacks two datasets, so it has no rank and moves none
    found = {row["method"]: row["mean_rank"] for row in rows(*PAPER, "--mean-rank")}
    assert found == pytest.approx({**dict(zip(TITLES, ranks.mean(1), strict=True)), "newcomer": None})
    assert [row["mean_rank"] for row in rows("--dataset", "mit-states", "--mean-rank")] == [1, 2, 3, 4]


def test_other_protocols_join_as_labelled_blocks(figures):
    put("oadis", 0, 90, {**on("mit-states"), **FINE_TUNED}), put("theirs", 0, 95, {**on("vaw-czsl"), **IMPORTED})
    clip = {"settings/protocol/backbone": "hf:clip", "content/backbone": "clip"}
    put("oadis", 0, 80, {**on("mit-states"), **clip})
    blocks = pd.DataFrame(rows(*PAPER, "--published")).groupby("block", sort=False).size()
    assert list(blocks.items())[:4] == [
        ("Frozen backbone, tiny", 3),
        ("Frozen backbone, hf:clip", 1),
        ("Fine-tuned backbone", 1),
        ("Imported scores", 1),
    ]
    assert blocks.index[4:].tolist() == ["Published, not ranked", "Our mean minus the published result"]
    text = markdown(*PAPER, "--columns", "auc", "--no-std")
    assert f"| OADis | 3 | **{figures[2, 7].mean():.1f}** |" in text  # though three rows of other blocks are higher
    assert "first block in backbone." in text and "first block in views, fine-tuning." in text
    assert "training and model selection are unknown" in text


def test_a_protocol_that_differs_between_datasets_is_described():
    put("a", 0, changes=on("one")), put("a", 0, changes={**on("two"), "settings/protocol/views": 0})
    text = markdown(*PAPER)
    assert "2 views, words: w.txt on one; " in text and "no augmentation, words: w.txt on two" in text
    put("b", 0, changes=on("one")), put("a", 0, changes={**on("one"), "settings/protocol/views": 4})
    found = [(row["block"], row["name"], row["two/test_auc@1"] is not None) for row in rows(*PAPER, "--method", "a,b")]
    first, second = "Frozen backbone, 2 views / no augmentation", "Frozen backbone, 4 views"
    assert found == [(first, "a", True), (first, "b", False), (second, "a", False)]


def test_variants_line_up_across_datasets():
    for dataset, lr in (("one", 0.1), ("two", 0.2)):
        base = {**on(dataset), "settings/train/lr": lr}
        put("oadis", 0, 50, base), put("oadis", 0, 40, {**base, "settings/method/scale": 7, "variant": "sharp"})
    found = rows(*PAPER)
    assert [row["name"] for row in found] == ["OADis", "OADis (sharp)"] and found[1]["method.scale"] == 7
    assert all(row["one/test_auc@1"] and row["two/test_auc@1"] for row in found)
    assert rows(*PAPER, "--columns", "train.lr,auc")[0]["train.lr"] == "0.1 / 0.2"


@needs_latex
def test_letters_beyond_ascii_are_set_as_letters():
    put("Größe ø α Ω å", 0, changes={"epoch": 2})
    invoke("table", "--output", "table.tex")
    text = unicodedata.normalize("NFKC", compiled())
    assert "U+" not in text and all(letter in text for letter in "ßøαΩ↗")
