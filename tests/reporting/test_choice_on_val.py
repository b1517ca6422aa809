"""Settings are chosen on val in every output, also where test would choose others."""

import json
import re
import zipfile
from pathlib import Path

import pytest

from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.reporting.installed_cards import Cards
from czsl_bench.reporting.leaderboard import Leaderboard
from czsl_bench.reporting.report import plots
from made_up_runs import markdown, put, put_scored, rows
from support import TOY, invoke, sets, train

# A method's skill on val and on test, at each learning rate. `lucky` wins only if test may choose its rate.
SKILLS = {
    "lucky": {0.1: (2.0, 1.0), 0.2: (1.0, 3.0), 0.3: (1.5, 0.5)},
    "solid": {0.1: (1.0, 1.2), 0.2: (2.5, 2.0)},
}
BY_VAL = [("solid", 0.2), ("solid", 0.1), ("lucky", 0.1), ("lucky", 0.3), ("lucky", 0.2)]


@pytest.fixture
def search():
    for method, rates in SKILLS.items():
        for rate, (val, test) in rates.items():
            for seed in range(2):
                put_scored(method, seed, test, {"settings/train/lr": rate}, val_skill=val)


def test_a_methods_experiments_are_grouped_and_sorted_by_val(search):
    for layout in ("ranking", "paper"):
        assert [(row["method"], row["train.lr"]) for row in rows("--layout", layout)] == BY_VAL
    assert [row["val_rank"] for row in rows()] == [1, 2, 1, 2, 3]
    assert [row["train.lr"] for row in rows("--method", "lucky,solid")] == [0.1, 0.3, 0.2, 0.2, 0.1]
    ids = [row["id"] for row in rows()][::-1]
    assert [row["id"] for row in rows("--method", ",".join(ids))] == ids
    assert "| train.lr | Val AUC@1 |" in markdown() and "| train.lr | toy Val AUC |" in markdown("--layout", "paper")


@pytest.mark.parametrize("highlight", ["ties", "top2"])
def test_only_the_best_experiment_on_val_can_be_bold_on_test(search, highlight):
    lines = markdown("--columns", "train.lr,auc", "--highlight", highlight).splitlines()
    assert [line.split(" | ")[::2][:2] for line in lines if "**" in line] == [["| solid", "0.2"]]


def test_the_report_judges_and_plots_by_val(search):
    page = invoke("table", "--format", "html").stdout
    verdict = re.search('class="verdict">(.*)</p>', page)[1]
    assert re.search(r"solid \(train.lr=0.2\) has the best test AUC@1.*for lucky \(train.lr=0.1\)", verdict)
    assert "among 2 experiments" in verdict and "among 3 experiments" in verdict and "Each seed on val" in page
    ((ranking, series),) = plots.series_of(Leaderboard.read(Path("runs")), Cards()).items()
    assert [(panel.title, len(panel.legend)) for panel in plots.learning(ranking, series)] == [
        ("solid", 2),
        ("lucky", 3),
    ]
    assert len({(each.method, each.colour) for each in series}) == len({each.colour for each in series}) == 2


@pytest.mark.parametrize("second", ["solid", "all"])
def test_compare_takes_the_best_on_val_and_counts_the_alternatives(search, second):
    found = json.loads(invoke("compare", "lucky", second, "--json").stdout)
    (each,) = [each for each in found if each["second"].startswith("solid")]
    assert (each["first"], each["better"]) == ("lucky (train.lr=0.1)", "solid (train.lr=0.2)")
    assert each["rows_of_method"] == [3, 2] and "first on val among 3 experiments" in each["verdict"]


def test_an_experiment_that_is_not_best_on_val_gets_a_remark(search):
    best_on_test = rows()[-1]["id"]
    assert "came in place 3 on val among 3 experiments" in invoke("compare", best_on_test, "solid").stdout


def test_a_pack_holds_the_best_on_val_and_counts_the_alternatives(toy):
    seeds = [seed for rate in (0.01, 0.02) for seed in train("compcos", toy, {"train.lr": rate})]
    for (folder, record), (val, test) in zip(seeds, [(1.0, 3.0), (2.0, 1.0)], strict=True):
        made_up = put_scored("other", 0, test, val_skill=val)
        (source,) = Path("runs").glob("*/other-*/seed-0")
        for split in ("val", "test"):
            SeedFolder(source).summary(split).replace(folder.summary(split))
        folder.result.write_text(json.dumps(record | {"metrics": made_up.metrics.model_dump()}))
    invoke("pack", "compcos", "--output", "mine.zip")
    assert "first on val among 2 experiments" in zipfile.ZipFile("mine.zip").read("README.txt").decode()
    elsewhere = ("mine.zip", "--set", "paths.runs=none", "--columns", "train.lr")
    assert [(row["train.lr"], row["rows_of_method"]) for row in rows(*elsewhere)] == [(0.02, 2)]
    assert "first on val among 2 experiments" in markdown(*elsewhere)


def test_train_prints_test_only_if_asked(toy):
    command = ("train", "--method", "compcos", "--dataset", toy, *sets(TOY))
    plain = invoke(*command)
    assert "val" in plain.stdout and not re.search(r"\btest (AUC|\d| )", plain.output)
    assert re.search(r"test +\d", invoke(*command, "--show-test").stdout) and rows()[0]["test_auc@1"] is not None


@pytest.mark.parametrize("filtered", [False, True])
def test_the_terminal_shows_one_table_of_80_columns(filtered):
    extra = {
        f"metrics/{x}/{name}_filtered@{k}": 50 for x in ("val", "test") for name in ("auc", "hm") for k in (1, 3, 5)
    }
    for seed in range(2):
        for number in range(3):
            changes = {"settings/train/lr": 0.1 * (number + 1), "settings/method/a_long_setting": number}
            put("a-method-with-a-long-name", seed, 30 + number, changes | extra | {"filtered": filtered})
    text = invoke("table").stdout
    assert max(map(len, text.splitlines())) <= 80 and len(re.findall("^─+$", text, re.MULTILINE)) == 1
    assert re.search(r"AUC@1 +AUC@1 +AUC@3 +AUC@5 +HM\n", text) and text.count("Filtered") == 5 * filtered


def test_a_note_tells_rows_apart_or_warns():
    put_scored("a", 0, changes={"settings/preset": "cgqa", "marks/reads_from_backbone": ["maps"]})
    assert "\n- " not in markdown()
    for number in range(30):
        put("many", 0, changes={"settings/train/lr": number + 1, "format": 3, "marks/reads_from_backbone": ["tokens"]})
    notes = [line for line in markdown().splitlines() if line.startswith("- ")]
    assert "- many read the last tokens." in notes and max(map(len, notes)) < 100
    assert all(". " not in note for note in notes)
