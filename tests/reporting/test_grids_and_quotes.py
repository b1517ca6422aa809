"""Grids, quoted rows, filters, averages and breakdowns."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from czsl_bench.config.precedence import parse_alternatives
from czsl_bench.data.labels_csv import read_labels
from czsl_bench.errors import UserError
from czsl_bench.reporting.breakdown import thirds
from czsl_bench.reporting.quotes import read_quotes
from czsl_bench.reporting.report import sensitivity
from made_up_runs import markdown, on, put, rows
from support import invoke, needs_programs, plan, train, write

NASTY = r"=cmd|<b>$x$ & 50% \input{a}_[1]"


def compiled(*files):
    inputs = "".join(rf"\input{{{file}}}" for file in files)
    write("paper.tex", rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{inputs}\end{{document}}")
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
    return subprocess.run(["pdftotext", "-layout", "paper.pdf", "-"], capture_output=True, text=True).stdout


def test_a_grid_has_a_row_for_each_combination(toy):
    def cells(**order):
        found = [item.experiment.settings for item in plan("compcos", toy, **order).experiments]
        return sorted((each.method["hidden"], each.train.lr) for each in found)

    suite = write("suite.toml", "[grid]\nmethod.hidden = [8, 4]\ntrain.lr = [0.1, 0.2]\n")
    assert cells(suite=suite) == [(4, 0.1), (4, 0.2), (8, 0.1), (8, 0.2)]
    assert (
        cells(suite=suite, grid={"Train.LR": [0.3]})
        == cells(suite=suite, settings={"train.lr": 0.3})
        == [(4, 0.3), (8, 0.3)]
    )
    refused = {"1,001 cells": {"method.hidden": list(range(1, 1002))}, "both --grid and --set": {"train.epochs": [1]}}
    for message, grid in {**refused, "must be a list": {"train.lr": 0.1}, "no setting": {"train.rl": [1]}}.items():
        with pytest.raises(UserError, match=message):
            cells(grid=grid)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("k=1, 2e-1,true", [1, 0.2, True]),
        ("k=sgd,adam,", ["sgd", "adam"]),
        ("k=[1,2],[]", [[1, 2], []]),
        ("k=0,fresh", [0, "fresh"]),
    ],
)
def test_the_values_of_a_grid(text, values):
    assert parse_alternatives(text, "--grid") == ("k", values)


def test_the_sensitivity_plot_shows_val_and_the_seeds_spread(monkeypatch):
    figures = {
        (rate, width): [
            put("mine", seed, level, {"settings/train/lr": rate, "settings/method/w": width}) for seed in range(3)
        ]
        for level, (rate, width) in enumerate([(0.1, 1), (0.001, 1), (0.1, 2), (0.001, 2)], 10)
    }
    drawn: list[Figure] = []
    monkeypatch.setattr(sensitivity, "save_figure", lambda figure, _: drawn.append(figure))
    for more in ([], ["--columns", "test_hm"], ["--y", "w"]):
        invoke("table", "--plot", "x.png", "--x", "lr", *more)
    val, test, both = (figure.axes[0] for figure in drawn)

    def values(part, key):
        return np.array([[[r["metrics"][part][key] for r in figures[x, w]] for x in (0.001, 0.1)] for w in (1, 2)])

    for axes, expected in ((val, values("val", "auc@1")), (test, values("test", "hm@1"))):
        curves = sorted(axes.containers, key=lambda curve: curve.get_label())
        np.testing.assert_allclose([curve[0].get_ydata().astype(float) for curve in curves], expected.mean(2))
        bars = [[np.ptp(bar[:, 1]) for bar in curve[2][0].get_segments()] for curve in curves]
        np.testing.assert_allclose(bars, 2 * expected.std(2, ddof=1))
    np.testing.assert_allclose(both.images[0].get_array(), values("val", "auc@1").mean(2))
    assert val.get_xscale() == "log" and "Val AUC@1" in val.get_ylabel()


def test_quoted_rows_are_listed_under_their_source_and_not_ranked():
    for method, level in (("mine", 5), ("other", 1)):
        put(method, 0, level + 3, on("mit-states"))
    plain, quoted = (
        markdown("--layout", "paper", "--mean-rank", *more) for more in ([], ["--quote", "Troika,cluspro"])
    )
    assert set(plain.splitlines()) < set(quoted.splitlines()) and "*Quoted from Qu et al. 2025" in quoted
    (troika,) = [line for line in quoted.splitlines() if line.startswith("| Troika")]
    assert "| 49.0 | 53.0 | 39.3 | 22.1 |" in troika and "7.2" not in troika
    put("troika", 0, 9, on("mit-states") | {"settings/protocol/world": "open"})
    (ours, theirs) = [row for row in rows("--published", "--where", "world=open") if row["method"] == "troika"]
    assert theirs["test_auc@1"] == 7.2 and ours["test_auc@1_less_published"] == pytest.approx(ours["test_auc@1"] - 7.2)
    with pytest.raises(UserError, match="Did you mean 'cluspro'"):
        markdown("--quote", "clustpro")


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeffMy table\r\n\r\nMETHOD;Dataset;World;AUC (%);HM;Val AUC@3;\r\n"
        "X;MIT-States;Closed world;22,1;39.3 %;-;\r\n;;;\r\n",
        'sep=,\n"method" ,dataset,test_auc,hm\n"X", mit-states ,"22,1",39.3,\n',
        "Best HM\tauc\tdataset\tmethod\n39.30\t22.1\tmit-states\tX\n",
    ],
)
def test_a_quoted_file_as_spreadsheets_save_it(saved):
    clean = read_quotes(write("a/q.csv", "method,dataset,auc,hm\nX,mit-states,22.1,39.3\n"))
    assert read_quotes(write("b/q.csv", saved)) == clean


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("method,dataset,source\nX,d,1", "no column of metrics"),
        ("method,dataset,hm,auc\nX,d,0.880,0.843", "line 2.*fractions"),
        ("method,dataset,auc,setting\nX,d,20,open world", "'setting' would not be used. Call it 'world'"),
        ("method,dataset,auc,title\nX,d,20,A paper", "'title' would not be used"),
        ("method,dataset,auc,Year\nX,d,20,2024", "'Year' would not be used"),
        ("method,dataset,auc,\nX,d,20,30", "'30' is in a column without a heading"),
        ("method,dataset,auc,source,Source\nX,d,20,A,B", "two 'source' columns"),
        ("method,dataset,hm,Best HM\nX,d,20,30", "two columns for one metric"),
        ("method,dataset,auc\nX,d,221", "line 2: '221' is not a percentage"),
        ("method,dataset,auc\nX,d,11\nx,D,12", "line 3.*other results"),
        ("method,dataset,auc,world\nX,d,1,both", "closed or open"),
        ("method,auc\nX,1", "no column 'dataset'"),
    ],
)
def test_a_bad_quoted_file_is_refused(text, cause):
    with pytest.raises(UserError, match=cause):
        read_quotes(write("q.csv", text))


def test_every_quoted_row_is_shown_or_named():
    put("a", 0, changes=on("shapes"))
    header = "method,dataset,auc,attr,world\n"
    write("q.csv", header + "Small,shapes,0.4%,,\nOther metric,shapes,,20,\nOpen,shapes,9,,open\nFar,cgqa,9,,\n")
    result = invoke("table", "--layout", "paper", "--format", "markdown", "--quote", "q.csv")
    assert "| Small | - | - | - | 0.4 |" in result.stdout and "| Other metric | - |" in result.stdout
    assert "Open on shapes in the open world, Far on cgqa in the closed world" in result.stderr
    write("q.csv", header + "Typo,shapes,84,,\nTypo,shape,4,,\n")
    with pytest.raises(UserError, match=r"line 3: there is no dataset 'shape'.*Did you mean 'shapes'"):
        markdown("--quote", "q.csv")


@needs_programs("pdflatex", "pdftotext")
def test_quoted_text_and_labels_stay_text():
    for flag in (True, False):
        put("mine", 0, changes=on("d") | {"settings/method/gate": flag})
    write("q.csv", f"method;dataset;auc;source\n{NASTY};d;10;{NASTY}\n")
    options = ["--layout", "paper", "--quote", "q.csv", "--label", f"gate={NASTY}"]
    text = markdown(*options)
    assert "| ✓ |" in text and "| ✗ |" in text and "<b>" not in text.replace(r"\<b\>", "")
    assert "<b>$x" not in invoke("table", *options, "--format", "html").stdout
    assert not re.search(r'(^|,)"?=cmd', invoke("table", *options, "--format", "csv").stdout, re.M)
    invoke("table", *options, "--output", "table.tex")
    assert compiled("table.tex").count("input{a}") == 3


def test_where_and_the_average_over_datasets():
    records = {
        (method, name): [
            put(method, seed, level + len(name), on(name))["metrics"]["test"]["auc@1"] for seed in range(3)
        ]
        for method, level in (("a", 20), ("b", 40))
        for name in ("one", "three")
    }
    put("c", 0, 90, on("one"))
    found = {row["method"]: row for row in rows("--average")}
    means = np.mean([records["a", "one"], records["a", "three"]], axis=0)
    assert [found["a"]["mean/test_auc@1"], found["a"]["mean/test_auc@1_std"]] == pytest.approx(
        [means.mean(), means.std(ddof=1)]
    )
    assert found["c"]["mean/test_auc@1"] is None
    assert {row["method"] for row in rows("--where", "method=a,c", "--where", "World=Closed")} == {"a", "c"}
    with pytest.raises(UserError, match="world is: closed"):
        rows("--where", "world=open")


def test_a_breakdowns_groups_add_up_to_the_total(toy):
    trained = [record for _, record in train("compcos", toy, seeds=2)]
    for by, groups in (("attr", 4), ("obj", 4), ("frequency", 2)):
        *parts, whole = rows("--by", by)
        accuracies, images = ([part[key] for part in parts] for key in ("compcos/accuracy@1", "images"))
        assert len(parts) == groups and np.average(accuracies, weights=images) == pytest.approx(
            whole["compcos/accuracy@1"]
        )
    test = np.load(next(Path("runs").rglob("test.npz")))["seen"]
    at_bias = [[r["metrics"]["at_val_bias"][f"{side}_at_val_bias@1"] for side in ("seen", "unseen")] for r in trained]
    assert whole["compcos/accuracy@1"] == pytest.approx(np.mean(at_bias @ np.array([test.mean(), 1 - test.mean()])))


@pytest.mark.parametrize(
    ("images", "expected"),
    [([9, 1, 5], [0, 2, 1]), ([4, 4, 4, 4], [1, 1, 1, 1]), ([9, 9, 9, 5, 2, 1], [0, 0, 0, 1, 2, 2])],
)
def test_equally_common_attributes_stay_together(images, expected):
    assert thirds(np.array(images)).tolist() == expected


def test_a_column_that_is_read_may_not_be_there_twice():
    header, row = "image,attr,obj,set,note,note", "a.png,red,cat,train,x,y"
    assert read_labels(write("labels.csv", f"{header}\n{row}\n")).attrs == ("red",)
    with pytest.raises(UserError, match="two 'also' columns"):
        read_labels(write("labels.csv", f"{header},also,Also\n{row},big,small\n"))


def test_a_comma_list_may_be_longer_than_a_file_name():
    names = [f"a-method-with-a-long-name-{number}" for number in range(12)]
    for name in names:
        put(name, 0)
    assert [row["method"] for row in rows("--method", ",".join(names))] == names
    for command in (["table", "--quote", "x" * 300], ["compare", names[0], "x" * 300]):
        with pytest.raises(UserError, match=r"No published results|no finished run"):
            invoke(*command)
