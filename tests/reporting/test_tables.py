import csv
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt

import czsl_bench
from czsl_bench.errors import UserError
from made_up_runs import FINE_TUNED, NASTY, markdown, on, put, put_scored, rows
from support import ROOT, invoke, write


def test_every_metric_in_every_format_against_pandas():
    records = [put(method, seed, level) for method, level in (("aa", 30), ("bbb", 60)) for seed in range(4)]
    frame = pd.DataFrame(
        {"method": r["method"], **{f"{p}_{k}": v for p in r["metrics"] for k, v in r["metrics"][p].items()}}
        for r in records
    )
    means, stds = frame.groupby("method").mean(), frame.groupby("method").std(ddof=1)
    from_csv = pd.read_csv(io.StringIO(invoke("table", "--format", "csv").stdout))
    for table in (pd.DataFrame(rows()), from_csv):
        assert table["method"].tolist() == ["bbb", "aa"] and table["n"].tolist() == [4, 4]
        np.testing.assert_allclose(table[means.columns], means[::-1])
        np.testing.assert_allclose(table[means.columns + "_std"], stds[::-1])
    shown = [f"{p}_auc@{k}" for p in ("val", "test") for k in (1, 3, 5)] + [
        f"test_{n}@1" for n in ("hm", "seen", "unseen", "attr", "obj")
    ]
    for kind in ("terminal", "markdown", "latex"):
        text = invoke("table", "--format", kind).stdout
        columns = ["val_auc@1", "test_auc@1", "test_auc@3", "test_auc@5", "test_hm@1"] if kind == "terminal" else shown
        for method in ("aa", "bbb"):
            lines = " ".join(line for line in text.splitlines() if re.match(rf"\|? ?{method} ", line))
            assert re.findall(r"\d+\.\d", lines) == [
                f"{t.loc[method, name]:.1f}" for name in columns for t in (means, stds)
            ]
            assert bool(re.search(r"\*|textbf", lines)) == (method == "bbb")


def test_only_experiments_of_one_protocol_are_ranked_together():
    (
        put("a", 0),
        put("a", 1, changes={"settings/train/checkpoint_every": 9}),
        put("a", 0, changes={"settings/train/lr": 0.5}),
    )
    put("a", 0, changes={"settings/protocol/views": 0}), put("a", 0, changes={"content/split": "other"})
    put("a", 0, changes={"content/words": "other"}), put("a", 0, changes={"processes": 2})
    assert sorted(row["n"] for row in rows()) == [1, 1, 1, 1, 1, 2] and len({row["ranking"] for row in rows()}) == 4
    assert [row["test_auc@1_std"] is None for row in rows()] == [row["n"] == 1 for row in rows()]
    text = invoke("table", "--format", "markdown").stdout
    assert all(said in text for said in ("| train.lr |", "| 0.5 |", "| processes |", "views=0", "split: toy version 2"))


def test_marks_and_chosen_columns():
    put("a", 0, changes={"seeds": 4, "marks/heldout_names": True, "marks/tuned": {"trials": 8, "epochs": 5}})
    put("a", 2, changes={"error": "boom"}), put("a", 0, changes={"error": "an earlier try"})
    assert [(row["n"], row["failed"], row["missing"]) for row in rows()] == [(1, [2], [1, 3])]
    text = invoke("table", "--format", "markdown", "--columns", "HM,val_auc_exact@3").stdout
    assert "| Method | n | Test HM | Val Exact AUC@3 |" in text and "| a †‡!? | 1 |" in text and "8 trials" in text
    with pytest.raises(UserError, match="Did you mean 'unseen'"):
        invoke("table", "--columns", "unsen")


def test_published_results_are_never_ranked():
    put("oadis", 0, 3, {"dataset": "vaw-czsl", "k": 3}), put("tmn", 0, 2, {"dataset": "vaw-czsl", "k": 3})
    text = invoke("table", "--format", "markdown", "--published").stdout
    (line,) = [line for line in text.splitlines() if line.startswith("| oadis \\[")]
    assert "| 3.6 | 6.1 | 15.2 |" in line and "**" not in line
    assert "Table 3" in text and "Test HM@3" in text and "not comparable" in text
    ours, published = rows("--published")[:2], rows("--published")[2:]
    assert [row["ranking"] for row in ours] == [1, 1] and len(published) >= 7
    assert all("ranking" not in row and row["published"] for row in published)


def test_published_results_are_compared_with_ours():
    paper = {"backbone": "torchvision:resnet18", "words": ["glove"], "views": "fresh", "image_size": 224}
    same = {**on("mit-states"), "published_split": True} | {f"settings/protocol/{k}": v for k, v in paper.items()}
    auc = np.mean([put("compcos", seed, 4, same)["metrics"]["test"]["auc@1"] for seed in range(2)])
    row = rows("--published")[0]
    assert row["test_auc@1_less_published"] == pytest.approx(auc - 4.8) and "test_auc@3_less_published" not in row
    # The figure is the OADis authors' rerun, so it is their protocol that counts, not that of CompCos' authors.
    assert row["published_differences"] == "" and "train.epochs" in row["changed_settings"]
    text = markdown("--published", "--columns", "auc")
    assert f"| compcos |  | {auc - 4.8:+.1f} |" in text and "Not all settings are their authors'" in text

    put("compcos", 0, 4, {**same, "settings/protocol/views": 16, "settings/protocol/world": "open"})
    assert "published runs: views 16 (published: fresh); world open (published: closed)." in markdown("--published")


def test_a_mark_that_any_seed_has_is_shown():
    budget = {"trials": 8, "epochs": 5, "origin": "protocol.world=open"}
    (
        put("a", 0),
        put("a", 1, changes={"marks/heldout_names": True, "marks/adapted": True}),
        put("a", 2, changes={"marks/tuned": budget}),
    )
    (row,) = rows()
    assert (row["heldout_names"], row["adapted"], row["tuned_origin"]) == (True, True, "protocol.world=open")
    text = markdown()
    assert "| a †◊‡ | 3 |" in text and "† applies only to seed 1 of a." in text and "◊ marks experiments" in text
    assert (
        "‡ a had a search on val of 8 trials of up to 5 epochs, in another protocol (protocol.world=open), for seed 2."
        in text
    )
    assert r"a\textsuperscript{\dag{}$\diamond$\ddag{}}" in invoke("table", "--format", "latex").stdout


def test_methods_variants_and_ids_choose_the_rows_and_their_order():
    put("a", 0, 10), put("b", 0, 20), put("c", 0, 30), put("c", 0, 40, {"settings/train/lr": 0.5, "variant": "fast"})
    put("a", 0, changes=on("other")), put("a", 0, changes=on("third"))
    identity = next(row["id"] for row in rows() if row["method"] == "b")
    chosen = rows("--dataset", "toy,other", "--method", f"A,fast,{identity[:6]}")
    assert [(row["dataset"], row["name"]) for row in chosen] == [
        ("toy", "a"),
        ("toy", "c (fast)"),
        ("toy", "b"),
        ("other", "a"),
    ]
    with pytest.raises(UserError, match="Did you mean 'fast'"):
        rows("--method", "fats")


def test_an_ablation_shows_the_settings_that_differ():
    put("a", 0, 50, {"settings/method/composer": "mlp"}), put("a", 0, 40, {"settings/method/composer": "a_b"})
    put("a", 0, 30, {"settings/method/composer": "mlp", "settings/train/lr": 0.5})
    lines = [line.split(" | ")[:4] for line in markdown().splitlines() if line.startswith("| ")]
    assert lines == [
        ["| Method", "n", "train.lr", "method.composer"],
        ["| a", "1", "0.003", "mlp"],
        ["| a", "1", "0.003", r"a\_b"],
        ["| a", "1", "0.5", "mlp"],
    ]
    assert czsl_bench.load_results("runs")["method.composer"].tolist() == ["mlp", "a_b", "mlp"]
    assert "| a (method.composer=mlp) | 1 | 0.5 | 30." in markdown("--columns", "train.lr,hm").replace("29.", "30.")
    assert "| n | train.epochs | Val AUC@1 |" in markdown("--columns", "train.epochs")
    with pytest.raises(UserError, match=r"Did you mean 'train\.lr'"):
        markdown("--columns", "lr")


def test_no_hash_is_shown_in_place_of_a_name():
    for digest, day in (("f" * 16, 1), ("a" * 16, 2)):
        put("mine", 0, 10 * day, {"built_in": False, "content/source": digest, "times/finished": f"2030-01-0{day}"})
        put("mine", 0, changes={**FINE_TUNED, "content/backbone": digest, "times/finished": f"2030-01-0{day}"})
    text = markdown()
    assert text.index("mine (revision 2)") < text.index("mine (revision 1)") and "tiny version 3" in text
    assert not re.search("[0-9a-f]{12}", text)


def test_costs_and_val_bias_metrics_with_dashes_for_old_records():
    new = [put_scored("new", seed) for seed in range(2)]
    put("old", 0, 5, {"times": {}, "hardware": {}}), put("mixed", 1, 5)
    put_scored("mixed", 0, 0.1, {"id_rule": {"omitted": ["train.checkpoint_every", "train.workers"]}})
    hm = np.mean([record.metrics.at_val_bias["hm_at_val_bias@1"] for record in new])
    frames = (
        pd.DataFrame(rows()),
        czsl_bench.load_results("runs"),
        pd.read_csv(io.StringIO(invoke("table", "--format", "csv").stdout)),
    )
    for frame in frames:
        found = frame.set_index("method")[["params", "time", "memory", "test_hm_at_val_bias@1"]]
        assert found.loc["new"].tolist() == pytest.approx([1_234_567, 130, 2e9, hm])
        assert found.loc["old"].isna().all() and found.loc["mixed"].isna().tolist() == [True, False, False, True]
    assert czsl_bench.load_results("runs", per_seed=True)["time"].tolist()[:2] == [100, 160]
    text = markdown("--columns", "hm_at_val_bias,params,time,memory", "--no-std")
    assert f"| new | 2 | {hm:.1f} | 1.2M | 2.2 min | 2.0 GB |" in text and "| old | 1 | - | - | - | - |" in text


def test_scores_that_are_too_close_are_marked(caplog):
    small, large = put_scored("small", 0, scale=1e-6), put_scored("large", 0)
    assert (small.metrics.test["hm@1"], large.details.margin_effect) == (0, 0)
    assert small.details.margin_effect >= large.metrics.test["hm_exact@1"] and "tied or very close" in caplog.text
    assert "| small ≈ |" in markdown() and "≈ small had tied or very close scores" in markdown()


def test_bad_records_are_named_and_copies_merge():
    put("a", 0), put("a", 0, folder="runs/other machine"), put("a", 1, folder="runs/other machine")
    put("a", 2, changes={"format": 99}), put("a", 3, changes={"metrics/test/auc@1": float("nan")}), put("a", 1, 50)
    write("runs/cut/result.json", '{"format": 1, "meth'), write("runs/list/result.json", "[]")
    result = invoke("table", "--format", "json")
    assert [row["seeds"] for row in json.loads(result.stdout)] == [[0, 1]]
    assert [result.stderr.count(said) for said in ("newer", "damaged", "repeats")] == [1, 3, 1]


@pytest.fixture
def nasty():
    for seed in range(2):
        put(NASTY, seed, 20, {"dataset": NASTY}), put("plain", seed, 70, {"dataset": NASTY})


def test_names_stay_text(nasty):
    terminal = invoke("table").stdout
    assert "\x1b" not in terminal and "[b]" in terminal and max(map(len, terminal.splitlines())) <= 80
    page = MarkdownIt().enable("table").render(invoke("table", "--format", "markdown").stdout)
    assert "<script" not in page and page.count("<td") == 2 * 13 and "<em>" not in page
    assert list(csv.DictReader(io.StringIO(invoke("table", "--format", "csv").stdout)))[1][
        "method"
    ] == "'" + NASTY.replace("\x1b", " ")


def test_table_imports_neither_torch_nor_ray():
    put("a", 0)
    line = [sys.executable, "-X", "importtime", "-m", "czsl_bench", "table", "--format", "html", "--published"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    assert not {"torch", "ray"} & {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize("name", [path.stem for path in (ROOT / "leaderboards").glob("*.md") if path.stem != "README"])
def test_the_leaderboards_follow_from_their_records(name):
    folder = ROOT / "leaderboards" / name
    table = invoke("table", "--format", "markdown", "--set", f"paths.runs={folder}")
    assert (table.stdout, table.stderr) == (folder.with_suffix(".md").read_text("utf-8"), "")
    assert {path.name for path in folder.rglob("*.*")} == {"result.json"}
    assert not any(re.search(r'"/|\.jpg', path.read_text()) for path in folder.rglob("result.json"))


def test_the_readme_table_comes_from_the_command_under_it(monkeypatch):
    monkeypatch.chdir(ROOT)
    readme = Path("README.md").read_text("utf-8")
    arguments = re.search(r"czsl-bench (table .*=leaderboards.*)", readme.replace("\\\n", ""))[1].split()
    shown = re.search(r"closed world.*?(?=```)", readme, re.DOTALL)[0].strip()
    assert shown.count("\n|") == 14 and shown in invoke(*arguments).stdout
