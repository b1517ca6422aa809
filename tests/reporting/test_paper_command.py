"""`czsl-bench paper`: the example from its training to its PDF, and the rest on made-up records."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from czsl_bench.config.cards import MethodCard
from czsl_bench.errors import UserError
from czsl_bench.records.experiment_names import SuiteRun, move_names
from czsl_bench.reporting.installed_cards import Cards
from czsl_bench.reporting.paper.bibliography import bibliography, citation_key
from czsl_bench.sweeps.suite_file import Suite, as_key, cells_of
from made_up_runs import on, put, put_scored
from support import BUILT_IN, ROOT, TOY, invoke, needs_programs, without_ray, write

needs_latex = needs_programs("pdflatex", "bibtex", "pdftotext")
ODD = r"../50% #1_{x}\y&$"
SUITE = f"""
methods = ["compcos", "mine"]
datasets = ["one", "two"]
seeds = 2
[variants]
full = {{only = "mine"}}
'{ODD}' = {{only = "mine", train.lr = 0.5}}
swept = {{only = "mine", grid.train.lr = [0.1, 0.2, 0.3]}}
"""


def ran(text, skip=lambda method, variant, dataset, seed: False, changes=None):
    """Stores made-up records and names, as if `run --suite` had finished. Val prefers the rate 0.2, and test 0.3."""
    suite, runs = Suite.read(write("suite.toml", text)), []
    for number, dataset in enumerate(suite.file.datasets):
        for method in suite.file.methods:
            for variant in suite.variants_of(method):
                own = suite.variants[variant] if variant else None
                for cell in cells_of(own.grid if own else {}):
                    rate = {**(own.settings.values if own else {}), **cell.values}.get("train.lr", 0.01)
                    facts = (
                        on(dataset) | {"settings/train/lr": rate, "variant": variant} | (changes or {}).get(method, {})
                    )
                    skills = {"skill": 1 + 3 * rate + number / 2 + len(method) / 20, "val_skill": 1 + 2 * (rate == 0.2)}
                    for seed in range(suite.file.seeds):
                        if not skip(method, variant, dataset, seed):
                            identity = put_scored(method, seed, changes=facts, **skills).identity()
                    place = {"suite": "suite", "method": method, "variant": variant, "dataset": dataset}
                    place |= {"cell": as_key(cell.values), "settings": suite.settings_digest(variant, method, dataset)}
                    runs.append(SuiteRun(**place, rescored=False, id=identity, dataset_as_given=dataset, seeds=0))
    move_names(Path("runs"), [], runs)


def paper(more="", *options):
    write("suite.toml", SUITE + more)
    return invoke("paper", "suite.toml", "--output", "out", *options)


def outputs(folder="out"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def pdflatex(name="main"):
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", name]
    return subprocess.run(command, capture_output=True, text=True, errors="replace")


def typeset(body):
    """The PDF's text, or the error."""
    preamble = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\input{out/numbers}"
    write("main.tex", f"{preamble}\n\\begin{{document}}\n{body}\n\\end{{document}}")
    if (done := pdflatex()).returncode:
        return done.stdout.replace("\n", "")
    assert "Overfull" not in done.stdout
    return subprocess.run(["pdftotext", "-layout", "main.pdf", "-"], capture_output=True, text=True).stdout


@needs_latex
def test_the_example_compiles_in_a_used_folder(toy, monkeypatch):
    """But on the toy dataset, with two short seeds in this process."""
    without_ray(monkeypatch)
    monkeypatch.setattr("czsl_bench.sweeps.planned.PlannedExperiment.take_probe", lambda *_: None)
    for name in ("methods/gated.py", "paper.toml", "main.tex"):
        text = (ROOT / "examples/paper" / name).read_text().replace('["shapes"]', f"['{toy}']").replace("shapes", "toy")
        write(
            name, text.replace("seeds = 3", "seeds = 2").replace("epochs = 20", "epochs = 2").replace("0.25, 0.5, ", "")
        )
    write("bench.toml", "".join(f"{key} = {json.dumps(value)}\n" for key, value in TOY.items()))
    source, other = Path("methods/gated.py").read_text(), ("run", "--method", "gated", "--dataset", toy, "--seeds", 1)
    write("methods/gated.py", source.replace("2 * torch", "3 * torch"))
    invoke(*other)
    write("methods/gated.py", source)
    invoke("run", "--suite", "paper.toml")
    invoke("paper", "paper.toml", "--output", "results")
    first = outputs("results")

    invoke(*other, "--grid", "method.width=8,16")
    put("gated", 0, changes={"error": "It broke."})
    assert not invoke("paper", "paper.toml", "--output", "results").stderr
    assert outputs("results") == first and len(first) == 11
    assert "Difference" in invoke("compare", "gated", "compcos").stdout
    invoke("inspect", "gated,no-gate,compcos", "--show", "predictions", "--output", "answers.svg")
    assert all(text in Path("answers.svg").read_text() for text in ("CompCos", "gated (no-gate)", "*</text>"))

    pdflatex()
    assert "Warning" not in subprocess.run(["bibtex", "main"], capture_output=True, text=True, check=True).stdout
    pdflatex()
    done = pdflatex()
    assert done.returncode == 0 and not re.search("Overfull|undefined", done.stdout), done.stdout
    text = subprocess.run(["pdftotext", "main.pdf", "-"], capture_output=True, text=True).stdout
    for said in ("Gated (ours)", "Open World Compositional", "with 2 seeds", "from the weights of Gated (ours)"):
        assert said in " ".join(text.split())
    assert "\N{GREEK SMALL LETTER ALPHA}" in text and not re.search(r"\?\?|[0-9a-f]{12}", text)
    images = subprocess.run(["pdfimages", "-list", "results/answers.pdf"], capture_output=True, text=True).stdout
    assert len(re.findall(r"image +40 +36", images)) == 6  # as the files have them, and not as the model sees them


@needs_latex
def test_every_macro_equals_its_cell_and_odd_names_stay_text():
    ran(SUITE)
    write("theirs.csv", "method,dataset,auc,source\nA&B,one,12.3,Paper 1\nC,two,45.6,Paper 2\n")
    options = "columns = ['hm', 'auc@3', 'auc', 'params']\nwidth = 'page'\naverage = true\n"
    options += "quote = 'theirs.csv'\nquote_heading = 'Quoted'"
    paper(f"[tables.all]\nrows = ['compcos', 'full', '{ODD}', 'swept']\n{options}\n[plots.rate]\nx = 'lr'")
    table = Path("out/all.tex").read_text()
    lines = [line for line in table.splitlines() if " & " in line][2:]
    rows = ["compcos", "full", "../50- -1_-x--y&$", *(f"swept (train.lr={rate})" for rate in (0.2, 0.1, 0.3))]
    metrics = ("hm", "auc@3", "auc")
    columns = [(dataset, column) for dataset in ("one", "two") for column in (*metrics, "params")]
    columns += [("all/mean", column) for column in metrics]
    macros, cells = [r"\result{a&b (quoted)}{one}{auc}"], ["12.3"]
    for row, line in zip(rows, lines, strict=False):
        for (dataset, column), cell in zip(columns, line.split(" & ")[1:], strict=True):
            numbers = re.findall(r"\d+\.\dM?", cell)
            macros += [rf"\{macro}{{{row}}}{{{dataset}}}{{{column}}}" for macro in ("result", "resultstd")][
                : len(numbers)
            ]
            cells += numbers
    aucs = {row: float(re.search(r"[\d.]+", line.split(" & ")[3])[0]) for row, line in zip(rows, lines, strict=False)}
    aucs["swept"] = aucs["mine@val"] = aucs["swept (train.lr=0.2)"]
    for row, auc in aucs.items():
        for one, other, difference in ((row, "full", auc - aucs["full"]), ("full", row, aucs["full"] - auc)):
            macros.append(rf"\resultdiff{{{one}}}{{{other}}}{{one}}{{auc}}")
            cells.append(f"{difference:.1f}".replace("-", "\N{MINUS SIGN}"))
    text = typeset(
        "\n\n".join(f"V{at}:{macro}:" for at, macro in enumerate(macros)) + r"\input{out/all}\input{out/rate}"
    )
    found = dict(re.findall(r"V(\d+):(\S+):", text))
    assert [found.get(str(at)) for at in range(len(cells))] == cells and len(cells) > 130, text
    assert "50% #1" in text and table.count(r"\czslblock{{Quoted}}") == 1 and "(b) Quoted from Paper 2" in table
    assert r"\textbf" not in lines[-3].split(" & ")[3]  # val did not choose the rate that is best on test
    for macro, named in (
        (r"\result{ful}{one}{auc}", "no row `ful'"),
        (r"\resultdiff{full}{compcos}{won}{auc}", "no dataset `won'"),
        (r"\resultstd{full}{one}{aux}", "of `aux'"),
    ):
        assert named in typeset(macro)


def test_notes_can_move_or_go_but_marks_stay():
    ran(SUITE, changes={"compcos": {"marks/heldout_names": True}})
    table = (
        "[tables.{0}]\nrows = ['compcos', 'swept@val']\nnotes = '{0}'\nnames.compcos = '$C_1$'\ncite.compcos = 'k'\n"
    )
    paper("".join(map(table.format, ("below", "caption", "none"))))
    below, caption, none = (Path(f"out/{name}.tex").read_text() for name in ("below", "caption", "none"))
    assert below.index("Bold marks") > below.index(r"\bottomrule") and caption.index("Bold marks") < caption.index(
        r"\label"
    )
    assert "Bold marks" not in none and "held-out pairs" in none and "first on val among 5" in none
    assert r"{$C_1$}{~\cite{k}}\textsuperscript{\dag{}}" in none and r"\underline" in none


def test_missing_seeds_are_named_and_other_seeds_are_left_out():
    ran(SUITE, skip=lambda *seed: seed == ("mine", "full", "two", 1))
    table = "[tables.t]\nrows = ['compcos', 'full']\nnotes = 'none'\n"
    assert "mine (full) on two has missing seeds: 1." in paper(table).stderr
    before = outputs()
    assert b"did not finish seed 1" in before["t.tex"]
    put_scored("compcos", 2, 0.1, on("one") | {"settings/train/lr": 0.01})
    paper(table)
    assert outputs() == before
    with pytest.raises(UserError, match=r"row 'compcos' has not run with its present settings"):
        paper(table + "[settings]\nmethods.compcos.train.lr = 0.7\n")


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("[tables.t]\nrows = 'ful'", r"\[tables.t\]: There is no row 'ful'. Did you mean 'full'"),
        ("[tables.t]\ncaptoin = 'x'", "tables.t.captoin.*Did you mean 'caption'"),
        ("[tables.t]\ncolumns = 'aux'", "no column 'aux'"),
        ("[tables.t]\ndatasets = 'tow'", "no dataset 'tow'"),
        ("[tables.t]\nnames.compkos = 'x'", "'compkos'.*Did you mean 'compcos'"),
        ("[tables.t]\ncite.compkos = true", "'compkos'.*Did you mean 'compcos'"),
        ("[tables.t]\ncite.mine = true", "mine has no card with a citation"),
        ('[tables.t]\ncaption = "\\textbf{x}"', "single quotes"),
        ("[tables.'../t']", "only letters"),
        ("[tables.Numbers]", "already called"),
        ("[plots.p]", "Give either `show` or `x`"),
        ("[plots.p]\nx = 'lr'\nnames.lr = '$\\mymacro$'", "cannot draw.*mymacro"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(section, message):
    ran(SUITE.replace("seeds = 2", "seeds = 1"))
    with pytest.raises(UserError, match=message):
        paper(section)
    assert not Path("out").exists()


def test_a_methods_row_never_repeats_its_variant_in_place_of_its_defaults():
    suite = 'methods = ["mine"]\ndatasets = ["one"]\nseeds = 1\nvariants.fast.train.lr = 0.5\n'
    table = "tables.t.rows = ['mine', 'fast']\n"
    ran(suite + table)
    with pytest.raises(UserError, match="The row 'mine' would repeat 'fast'"):
        invoke("paper", "suite.toml", "--output", "out")
    ran(suite + table + "variants.full.only = 'mine'\n")
    invoke("paper", "suite.toml", "--output", "out")
    first, second = re.findall(r"^\S*mine.*? & (.*)$", Path("out/t.tex").read_text(), re.MULTILINE)[:2]
    assert first != second
    assert "closed world, with the backbone " in Path("out/setup.tex").read_text()


def test_a_file_that_the_user_wrote_or_edited_is_kept():
    ran(SUITE)
    paper("[tables.t]\n[tables.old]")
    for path in (Path("out/t.tex"), Path("out/methods.bib")):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))  # as git may do, which is no edit
        assert "does not make old.tex" in paper("[tables.t]").stderr
        write(path, path.read_text() + "% mine\n")
        before = outputs()
        with pytest.raises(UserError, match="nothing was written"):
            paper("[tables.t]\ncaption = 'New'")
        assert outputs() == before
        paper("[tables.t]", "--force")


def test_tables_and_plots_need_no_torch_dataset_or_model():
    ran(SUITE)
    write("suite.toml", SUITE + "[tables.t]\n[plots.p]\nx = 'lr'\nrows = 'swept'\n[plots.q]\nshow = 'learning'")
    shutil.move("runs", "copied")
    code = "import sys; sys.modules['torch'] = None; from czsl_bench.cli.main import main; main()"
    subprocess.run(
        [sys.executable, "-c", code, "paper", "suite.toml", "--output=out", "--set=paths.runs=copied"], check=True
    )
    assert {"t.tex", "p.pdf", "q.pdf"} < outputs().keys()


def test_both_worlds_a_breakdown_and_a_heat_map(toy, monkeypatch):
    without_ray(monkeypatch)
    monkeypatch.setattr("czsl_bench.sweeps.planned.PlannedExperiment.take_probe", lambda *_: None)
    settings = "".join(f"{key} = {json.dumps(value)}\n" for key, value in TOY.items())
    write(
        "suite.toml",
        f"""methods = "compcos"\ndatasets = '{toy}'\nseeds = 1\nrescore = true
        grid = {{method.hidden = [4, 8], train.lr = [0.01, 0.02]}}
        names = {{compcos = '$C$', hidden = '$d$'}}
        tables.worlds = {{rows = "compcos@val"}}
        tables.words = {{rows = "compcos@val", by = "attr", where = "world=closed"}}
        plots.map = {{x = "lr", y = "hidden", where = "world=open", width = "page"}}
        [settings]\npaths.runs = "elsewhere"\n{settings}""",
    )
    invoke("run", "--suite", "suite.toml")
    assert not invoke("paper", "suite.toml", "--output", "out").stderr
    found = json.loads(invoke("table", "--format", "json", "--set", "paths.runs=elsewhere").stdout)
    numbers = Path("out/numbers.tex").read_text()
    for world, dataset in (("closed", "toy"), ("closed", "toy/closed"), ("open", "toy/open")):
        best = next(row for row in found if row["world"] == world)
        assert f"{{compcos}}{{{dataset}}}{{auc}}{{{best['test_auc@1']:.1f}}}" in numbers
    red = re.search(r"^red & \d+ & ([\d.]+)", Path("out/words.tex").read_text(), re.MULTILINE)[1]
    assert f"{{compcos@val}}{{words}}{{red}}{{{red}}}" in numbers
    assert Path("out/worlds.tex").read_text().count("\n{$C$}") == 2
    invoke("run", "--suite", "suite.toml", "--set", "train.workers=0")
    assert "with --set train.workers=0" in invoke("paper", "suite.toml", "--output", "out").stderr


def test_a_dataset_with_only_failed_seeds_adds_no_columns():
    put("a", 0, changes=on("one"))
    put("a", 0, changes=on("two") | {"error": "It broke."})
    text = invoke("table", "--layout", "paper", "--format", "markdown").stdout
    assert "one AUC" in text and "two AUC" not in text and "failed on seed 0" in text


def test_each_card_gives_a_whole_reference():
    cards = [Cards().method_card(name) for name in BUILT_IN]
    entries = bibliography(cards)
    assert "@misc" not in entries and entries.count("@") == len({card.citation for card in cards})
    assert re.search(r"saini2022disentangling,\n  author = \{.*Saini and .*Pham and .*Shrivastava\}", entries)
    own = MethodCard(bibtex="@article{me2027, title={Mine}}")
    assert citation_key(own) == "me2027" and own.bibtex in bibliography([own])
    assert r"note = {50\% \& a b}" in bibliography([MethodCard(citation="50% & a {b")])
