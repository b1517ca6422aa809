"""What can be done with a finished run."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from czsl_bench.errors import UserError
from czsl_bench.training.ranks import Allotment
from czsl_bench.training.seed import SeedJob, run_seed
from czsl_bench.training.suites import make_order
from support import PLUGIN, ROOT, invoke, plan, records, train, write


def table():
    return json.loads(invoke("table", "--format", "json").stdout)


@pytest.mark.parametrize(("method", "world"), [("oadis", "closed"), ("compcos", "open")])
def test_scores_go_out_and_come_back(toy, method, world):
    ((_, record),) = train(method, toy, {"protocol.world": world, "train.epochs": 4})
    for part in ("val", "test"):
        invoke("export", method, "--split", part, "--output", f"{part}.npz")
        assert json.loads(invoke("evaluate", f"{part}.npz", "--json").stdout) == record["metrics"][part]
    arrays = dict(np.load("test.npz"))
    np.savez("test.npz", **{**arrays, **{name: arrays[name][::-1] for name in ("scores", "labels", "images")}})
    arguments = ["import", "theirs", "--dataset", toy, "--val", "val.npz", "--test", "test.npz"]
    invoke(*arguments)
    ours, theirs = table()
    assert (theirs["imported"], theirs["world"], theirs["test_auc@1"]) == (True, world, ours["test_auc@1"])
    (compared,) = json.loads(invoke("compare", method, "theirs", "--json").stdout)
    assert (compared["difference"], compared["image_error"], compared["low"]) == (0, 0, None)
    with pytest.raises(UserError, match="already has a seed 0"):
        invoke(*arguments)
    np.savez("test.npz", **{**arrays, **{name: arrays[name][1:] for name in ("scores", "labels")}})
    with pytest.raises(UserError, match="Score exactly the test images"):
        invoke(*arguments, "--seed", 1)


def test_predict_gives_the_runs_own_scores(own_toy):
    train("compcos", own_toy, {"protocol.world": "open", "method.thresholds": 0})
    invoke("export", "compcos", "--output", "test.npz")
    file = np.load("test.npz")
    shutil.copy(own_toy.parent / file["images"][0], "new.png")
    shutil.rmtree(own_toy.parent)
    (found,) = json.loads(invoke("predict", "compcos", "new.png", "--bias", 0.1, "--json").stdout)
    scores = file["scores"][0] + 0.1 * ~file["seen"]
    best = np.argsort(-scores)[:3]
    assert [[pair["attr"], pair["obj"]] for pair in found["pairs"]] == file["pairs"][best].tolist()
    assert [pair["score"] for pair in found["pairs"]] == pytest.approx(scores[best], abs=2e-3)


def test_rescoring_equals_judging_the_same_weights_in_that_world(toy):
    settings = {"train.eval_every": 2}  # one checkpoint to choose from, and this method trains alike in both worlds
    ((_, opened),) = train("labelembed-plus", toy, {**settings, "protocol.world": "open", "paths.runs": "open"})
    train("labelembed-plus,graphemb", toy, settings)
    for method in ("labelembed-plus", "graphemb", "graphemb"):
        invoke("rescore", method)
    rescored = {row["method"]: row for row in table() if row["rescored"]}
    assert len(table()) == 4 and rescored["graphemb"]["heldout_names"]
    assert {key: rescored["labelembed-plus"][f"test_{key}"] for key in opened["metrics"]["test"]} == opened["metrics"][
        "test"
    ]


def test_the_option_is_chosen_on_val(toy):
    options = (
        "    def options(self):\n        return [-1.0, 1.0, 0.0]\n\n    def apply_option(self, scores, pairs, "
        "option):\n"
    )
    upside_down = "    def score(self, images, pairs):\n        return -images @ pairs.T\n"
    write("methods/flip.py", f"{PLUGIN}\n{upside_down}\n{options}        return scores * option\n")
    write("methods/plain.py", PLUGIN)
    (_, flip), (_, plain) = train("flip,plain", toy, {"train.epochs": 10, "train.eval_every": 10, "train.lr": 0.03})
    assert (flip["option"], flip["metrics"]) == (-1, plain["metrics"])


def test_a_changed_plugin_or_dataset_is_not_used(own_toy):
    write("methods/mine.py", PLUGIN)
    train("mine", own_toy)
    write("old/mine.py", PLUGIN), write("methods/mine.py", PLUGIN + "# edited")
    with pytest.raises(UserError, match="has changed"):
        invoke("rescore", "mine")
    write(own_toy, own_toy.read_text().rsplit("images", 1)[0])
    with pytest.raises(UserError, match="not the split"):
        invoke("rescore", "mine", "--method-file", "old/mine.py")


def test_compare_gives_a_verdict(toy):
    write("methods/upside.py", PLUGIN.replace("entropy(scores", "entropy(-scores"))
    train("oadis,upside,compcos", toy, {"train.epochs": 12, "train.eval_every": 12}, seeds=3)
    (alone,) = json.loads(invoke("compare", "upside", "oadis", "--json").stdout)
    means = {row["method"]: row["test_auc@1"] for row in table()}
    assert alone["difference"] == pytest.approx(means["upside"] - means["oadis"]) and alone["better"] == "oadis"
    among = {each["second"]: each for each in json.loads(invoke("compare", "upside", "all", "--json").stdout)}
    assert among["oadis"]["comparisons"] == 2 and among["oadis"]["low"] < alone["low"]


def test_inspect(toy):
    train("oadis,compcos", toy)
    invoke("inspect", "oadis", "--count", 2)
    assert Image.open("inspect.png").size == (10 * 225, 2 * 300)
    with pytest.raises(UserError, match="offers no pictures"):
        invoke("inspect", "compcos")


@pytest.mark.parametrize("suite", sorted((ROOT / "suites").glob("*.toml")), ids=lambda path: path.stem)
def test_suites_are_valid(toy, suite):
    order = make_order([], [], {}, suite=suite)
    methods = [method for method in order.methods if method not in ("zero-shot", "coop", "csp")]
    planned = plan(",".join(methods), toy, suite=suite)
    # The toy's own words outweigh a suite's, which makes the variants of that ablation one experiment.
    assert len(planned.items) == len(methods) * (1 if "words" in suite.stem else max(len(order.variants), 1))


def test_files_of_format_1_still_open(toy):
    """tests/released holds a finished seed and an interrupted one, as format 1 wrote them."""
    shutil.copytree(ROOT / "tests" / "released" / "format-1", ".", dirs_exist_ok=True)
    assert [row["n"] for row in table()] == [1]
    assert "red" in invoke("predict", "compcos", toy.parent / "images/red dog/0.png", "--top", 16).stdout
    planned = plan("compcos", toy, {"protocol.words": "words.txt"}, seeds=2)
    (item,) = planned.items
    assert item.pending() == [1]  # the identity of a run is part of the format
    planned.planner.fill_banks([item.experiment], lambda *_: None)
    item.folders[1].path.mkdir(parents=True)
    shutil.copy(Path("checkpoint.safetensors"), item.folders[1].checkpoint)
    run_seed(item.experiment, SeedJob(1, item.folders[1]), Allotment())
    assert records()["compcos", 1]["resumed"] == [1]
