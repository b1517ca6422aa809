"""Tests of the marks that tables, JSON and `compare` give to experiments."""

import io
import json
import shutil

import pandas as pd
import pytest

from czsl_bench.errors import UserError
from czsl_bench.records.stored_metrics import PairAccuracy
from czsl_bench.reporting.report.confusion import worst_pairs
from made_up_runs import markdown, on, put, put_scored, rows, score_file
from support import PLUGIN, ROOT, invoke, toy_rows, train, write

PAPER = ("--layout", "paper")


def reading(needs, embed, init="pass"):
    head = PLUGIN.replace("import Method", "import Method, Needs").replace(
        "    def embed_images", f"        {init}\n\n    def embed_images"
    )
    return head.replace("self.image(x)", f"self.image({embed})") + f"\n    needs = Needs({needs})\n"


def test_what_an_experiment_read_and_trained_decides_its_ranking(toy):
    tower = "image_tower=True", 'self.image_tower(x)["pooled"]'
    write("methods/ownnet.py", reading('inputs=("pixels",)', 'x["pixels"].flatten(1)[:, :64] / 255'))
    write("methods/unfrozen.py", reading(*tower, "self.image_tower.requires_grad_()"))
    write("methods/partly.py", reading(*tower, "self.image_tower.network.colour.requires_grad_()"))
    settings = {"protocol.views": 0, "train.epochs": 1}
    train("compcos,oadis,cot,ownnet,unfrozen,partly", toy, settings)
    train("tmn", toy, settings | {"protocol.finetune": True})
    found = {row["method"]: row for row in rows()}
    assert {
        name: (row["ranking"], row["reads_from_backbone"], row["backbone_trained"]) for name, row in found.items()
    } == {
        "compcos": (1, ["pooled"], 0),
        "oadis": (1, ["maps"], 0),
        "partly": (1, ["pixels"], pytest.approx(48 / (400 + 6912 + 48))),
        "cot": (2, ["pooled", "stage1", "stage2", "stage3"], 0),
        "ownnet": (3, ["pixels"], 0),
        "unfrozen": (4, ["pixels"], 1),
        "tmn": (4, ["pooled"], 1),
    }
    text = markdown(*PAPER)
    for said in ("reading earlier stages*", "OADis read the last map", "⊕ ownnet read pixels", "trained 0.652% of"):
        assert said in text
    assert not any("**" in line for line in text.splitlines() if line.startswith(("| ownnet", "| CoT")))
    (each,) = json.loads(invoke("compare", "cot", "compcos", "--json").stdout)
    assert each["differences"]["reads_from_backbone"] == [found["cot"]["reads_from_backbone"], ["pooled"]]
    assert len(json.loads(invoke("compare", "cot", "all", "--json").stdout)) == 5


def test_old_records_get_the_marks_that_their_content_allows():
    found = {row["method"]: row for row in rows("--set", f"paths.runs={ROOT / 'tests' / 'released' / 'photos'}")}
    assert found["cot"]["ranking"] != found["compcos"]["ranking"] and "stage1" in found["cot"]["reads_from_backbone"]
    assert found["ade"]["still_improving"] and found["ade"]["borrowed_preset"] == "ut-zappos"
    put("mine", 0, changes={"built_in": False, "marks/adapted": True})
    (row,) = rows()
    assert [row[key] for key in ("reads_from_backbone", "backbone_trained", "shared_images")] == [None] * 3


@pytest.mark.parametrize("layout", ["ranking", "paper"])
@pytest.mark.parametrize("kind", ["terminal", "markdown", "latex", "html", "json", "csv"])
def test_every_layout_in_every_format_has_every_mark(layout, kind):
    marks = {"reads_from_backbone": ["maps"], "adapted": True, "backbone_trained": 0.25, "shared_images": 17}
    changes = {f"marks/{name}": value for name, value in marks.items()} | {"settings/preset": "cgqa"}
    put_scored("a", 0, changes=changes, peak=10), put_scored("b", 0)
    text = invoke("table", "--layout", layout, "--format", kind).stdout
    if kind in ("json", "csv"):
        table = (pd.read_json if kind == "json" else pd.read_csv)(io.StringIO(text)).set_index("method")
        keys = ["backbone_trained", "still_improving", "shared_images", "borrowed_preset"]
        assert table.loc["a", keys].tolist() == [0.25, True, 17, "cgqa"] and not table.loc["b", "still_improving"]
        assert table.loc["a", "reads_from_backbone"] == (["maps"] if kind == "json" else "maps")
    else:
        text = " ".join(text.replace("~", " ").replace("\\%", "%").split())
        for said in (
            "a read the last map",
            "trained 25%",
            "peaked on val",
            "17 val or test images",
            "a used a preset from another",
        ):
            assert said in text


@pytest.mark.parametrize(("epochs", "every"), [(1, 1), (4, 4)])
def test_an_experiment_with_one_val_check_is_still_improving(toy, epochs, every):
    train("compcos", toy, {"train.epochs": epochs, "train.eval_every": every})
    invoke("rescore", "compcos")
    assert [row["still_improving"] for row in rows()] == [True, True] and "| compcos ↗ |" in markdown()


def test_compare_says_what_differs():
    tuned = {"marks/tuned": {"trials": 20, "epochs": 5}, "settings/train/lr": 0.5, "settings/train/epochs": 10}
    for seed in range(3):
        put_scored("a", seed, 2, tuned), put_scored("b", seed, 0.5, peak=10)
    text = invoke("compare", "a", "b").stdout
    for said in ("train.lr: 0.5 against 0.003", "train.epochs: 10 against 2", "a had a search on val of 20 trials"):
        assert said in text
    (found,) = json.loads(invoke("compare", "a", "b", "--json").stdout)
    assert found["better"] == "a" and found["verdict"].endswith("↗, so more epochs may change this: b.")


def test_a_note_says_that_a_method_has_experiments_that_are_not_shown():
    for rate, level in ((0.1, 50), (0.2, 50), (0.3, 30)):
        put("a", 0, level, {"settings/train/lr": rate})
    assert [row["val_rank"] for row in rows()] == [1, 1, 3]
    assert "among 3 experiments" not in markdown()
    assert "a came first on val among 3 experiments" in markdown("--method", rows()[0]["id"])
    assert "a came in place 3 on val among 3 experiments" in markdown("--method", rows()[2]["id"])


def test_images_shared_with_train_are_counted(own_toy):
    copies = [(image, attr, obj) for image, attr, obj, part, a, o in toy_rows() if part == "test" and a != o]
    for image, *_ in copies:
        shutil.copy(own_toy.parent / image, own_toy.parent / f"{image}.png")
    write(own_toy, own_toy.read_text() + "".join(f"{image}.png,{attr},{obj},train\n" for image, attr, obj in copies))
    ((_, record),) = train("compcos", own_toy)
    assert record["marks"]["shared_images"] == rows()[0]["shared_images"] == len(copies) == 12
    assert "had 12 val or test images with the pixels of a training image" in markdown()


@pytest.mark.parametrize(
    ("change", "names"),
    [
        ({}, ["mine"]),
        ({"methods.mine.datasets.other.method.scale": 3}, ["mine"]),
        ({"method.scale": 2}, ["mine"]),  # which its preset has anyway
        ({"method.scale": 3}, ["mine", "mine (method.scale=3.0)"]),
        ("EDITED = 1", ["mine (revision 1)", "mine (revision 2)"]),
    ],
)
def test_a_line_of_the_paper_is_one_method_with_one_choice_of_settings(toy, own_toy, change, names):
    source = PLUGIN + "\n    class Config(Method.Config):\n        scale: float = 20\n"
    write("methods/mine.py", source)
    write("methods/mine.toml", "[presets.toy]\nmethod.scale = 1\n[presets.other]\nmethod.scale = 2")
    other = own_toy.parent.rename("other") / "labels.csv"
    write(other, other.read_text().rsplit("images", 1)[0])
    train("mine", toy, {"preset": "toy"})
    write("methods/mine.py", source + (change if isinstance(change, str) else ""))
    train("mine", other, {"preset": "other", **(change if isinstance(change, dict) else {})})
    assert sorted(row["name"] for row in rows(*PAPER)) == names


def test_published_names_every_setting_that_differs(toy):
    write("methods/pub.py", PLUGIN + "\n    class Config(Method.Config):\n        scale: float = 20\n")
    card = "[presets.toy]\nauthors = true\ntrain = { epochs = 2, batch_size = 16 }\n"
    write(
        "methods/pub.toml",
        card + '[published.toy]\nsource = "Example 2020"\nprotocol = "tiny"\nfigures."test_auc@1" = 15',
    )
    train("pub", toy, {"preset": "toy", "method.scale": 1, "train.schedule": "cosine", "train.workers": 2})
    assert rows("--published")[0]["changed_settings"] == ["train.schedule", "method.scale"]
    text = markdown("--published")
    assert "for pub: train.schedule, method.scale." in text and "are those of the published runs" not in text


@pytest.mark.parametrize(
    "command",
    [
        ["table", "--set", "protocol.world=open"],
        ["compare", "a", "b", "--set", "train.lr=1"],
        ["status", "--set", "methods.tmn.train.lr=1"],
        ["export", "a", "--output", "a.npz", "--set", "protocol.world=open"],
        ["remove", "a", "--yes", "--set", "protocol.world=open"],
        ["reproduce", "a", "--set", "preset=cgqa"],
        ["check", "tmn", "--set", "protocol.world=open"],
        ["run", "--method", "tmn", "--dataset", "shapes", "--set", "space.train.lr={log=[1,2]}"],
    ],
)
def test_a_setting_that_a_command_would_ignore_is_refused(command):
    put("a", 0, changes=on("toy"))
    with pytest.raises(UserError, match=f"`{command[0]}` would ignore --set"):
        invoke(*command)


def test_one_score_file_is_not_several_seeds(toy):
    train("compcos", toy, seeds=2)

    def imported(of_seed, as_seed):
        for part in ("val", "test"):
            invoke("export", "compcos", "--seed", of_seed, "--split", part, "--output", f"{part}.npz")
        invoke("import", "theirs", "--dataset", toy, "--val", "val.npz", "--test", "test.npz", "--seed", as_seed)

    imported(0, 0), imported(1, 1)
    with pytest.raises(UserError, match="has the scores of theirs's seed 0"):
        imported(0, 2)


def test_the_worst_pairs_are_those_with_the_most_errors_over_all_seeds():
    records = [put_scored("a", seed, 1.0, images=600) for seed in range(3)]
    errors = 0
    for record in records:
        file = score_file(2 * record.seed + 1, 1.0, images=600)
        wrong = (file.scores + record.details.bias * ~file.seen).argmax(1) != file.labels
        errors += pd.Series(wrong).groupby([" ".join(pair) for pair in file.pairs[file.labels]]).sum()
    found = worst_pairs([record.details.worst_pairs for record in records])
    assert [pair.errors for pair in found] == errors.nlargest(10).tolist()
    assert all(pair.exact and pair.errors == errors[pair.name] for pair in found)
    lone = [[PairAccuracy(attr=attr, obj="cat", seen=True, images=4, accuracy=50)] for attr in ("red", "blue")]
    assert [(pair.errors, pair.exact) for pair in worst_pairs(lone)] == [(2, False)] * 2
