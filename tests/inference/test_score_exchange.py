"""`export` and `import`."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from czsl_bench.config.settings import Paths
from czsl_bench.errors import UserError
from czsl_bench.experiments.workspace import Workspace
from czsl_bench.inference.import_scores import imported_predictions
from support import invoke, records, table_rows, toy_rows, train


@pytest.mark.parametrize(("method", "world"), [("oadis", "closed"), ("compcos", "open")])
def test_exported_scores_can_be_imported(toy, method, world):
    ((_, record),) = train(method, toy, {"protocol.world": world, "train.epochs": 4})
    for part in ("val", "test"):
        invoke("export", method, "--split", part, "--output", f"{part}.npz")
        assert json.loads(invoke("evaluate", f"{part}.npz", "--json").stdout) == record["metrics"][part]
    arrays = dict(np.load("test.npz"))
    np.savez("test.npz", **{**arrays, **{name: arrays[name][::-1] for name in ("scores", "labels", "images")}})
    arguments = ["import", "theirs", "--dataset", toy, "--val", "val.npz", "--test", "test.npz"]
    invoke(*arguments)
    ours, theirs = table_rows()
    assert (theirs["imported"], theirs["world"], theirs["test_auc@1"]) == (True, world, ours["test_auc@1"])
    (compared,) = json.loads(invoke("compare", method, "theirs", "--json").stdout)
    assert (compared["difference"], compared["image_error"], compared["low"]) == (0, 0, None)
    with pytest.raises(UserError, match="already has a seed 0"):
        invoke(*arguments)
    np.savez("test.npz", **{**arrays, **{name: arrays[name][1:] for name in ("scores", "labels")}})
    with pytest.raises(UserError, match="Score exactly the test images"):
        invoke(*arguments, "--seed", 1)


def scores_of(part, candidates=None):
    """Made-up scores for the toy dataset, over all its pairs unless others are given."""
    rows = [row for row in toy_rows() if row[3] == part]
    every = sorted({(attr, obj) for _, attr, obj, *_ in toy_rows()})
    trained = {(attr, obj) for _, attr, obj, own, *_ in toy_rows() if own == "train"}
    pairs = candidates or every
    scores = np.random.default_rng(len(part)).normal(size=(len(rows), len(every) + 1))
    scores = scores[:, [every.index(pair) if pair in every else -1 for pair in pairs]]
    labels = [pairs.index((attr, obj)) for _, attr, obj, *_ in rows]
    scores[range(len(rows)), labels] += 1.5
    seen = [pair in trained for pair in pairs]
    arrays = {"scores": scores, "pairs": pairs, "seen": seen, "labels": labels, "images": [row[0] for row in rows]}
    return {name: np.array(array) for name, array in arrays.items()}


def needed(part):
    return sorted({(attr, obj) for _, attr, obj, own, *_ in toy_rows() if own in ("train", part)})


def imported(toy, name, val, test, *options):
    np.savez("val.npz", **val), np.savez("test.npz", **test)
    result = invoke("import", name, "--dataset", toy, "--val", "val.npz", "--test", "test.npz", *options)
    return records()[name, 0], result.stderr


def test_candidates_that_are_not_needed_are_ignored(toy):
    exact, _ = imported(toy, "exact", *(scores_of(part, needed(part)) for part in ("val", "test")))
    extra = [scores_of(part, [("pink", "cat"), *reversed(needed(part))]) for part in ("val", "test")]
    every = scores_of("val"), scores_of("test")
    for record, _ in (imported(toy, "extra", *extra), imported(toy, "every", *every, "--world", "closed")):
        assert all(record[key] == exact[key] for key in ("metrics", "details", "settings"))
    in_the_open, said = imported(toy, "open", *every)
    assert in_the_open["settings"]["protocol"]["world"] == "open" and "--world closed" in said
    assert in_the_open["metrics"]["test"]["unseen@1"] < exact["metrics"]["test"]["unseen@1"]
    with pytest.raises(UserError, match="has no scores for"):
        imported(toy, "lacking", *extra, "--world", "open")


@pytest.mark.parametrize(
    "spelt", [str, lambda name: name.removeprefix("images/"), lambda name: "C:\\data\\" + name.replace("/", "\\")]
)
def test_labels_must_agree_with_images(toy, spelt):
    val, test = scores_of("val"), scores_of("test")
    test["images"] = np.array([spelt(name) for name in test["images"]])
    assert imported(toy, "right", val, test)[0]["details"]["same_rows"]
    with pytest.raises(UserError, match="contradict the test split"):
        imported(toy, "wrong", val, {**test, "labels": test["labels"][::-1]})
    with pytest.raises(UserError, match="contradict the val split"):
        imported(toy, "wrong", {**val, "images": val["images"][::-1]}, test)
    with pytest.raises(UserError, match="one name for each label"):
        imported(toy, "wrong", val, {**test, "images": test["images"][1:]})


def test_a_record_has_the_predictions_for_its_misclassified_images(toy):
    val, test = scores_of("val"), scores_of("test")
    record, said = imported(toy, "theirs", val, {**test, "images": np.arange(len(test["labels"]))})
    details = record["details"]
    assert not details["same_rows"] and "names none of the dataset's files" in said
    true = test["pairs"][test["labels"]].tolist()
    taken = test["pairs"][(test["scores"] + details["bias"] * ~test["seen"]).argmax(1)].tolist()
    for side, name in enumerate(("attr_confusion", "obj_confusion")):
        stored = {(a, b): images for a, row in details[name].items() for b, images in row.items()}
        assert stored == Counter((a[side], b[side]) for a, b in zip(true, taken, strict=True))
    for pair in details["worst_pairs"]:
        wrong = Counter(tuple(b) for a, b in zip(true, taken, strict=True) if a == [pair["attr"], pair["obj"]] != b)
        assert [each["images"] for each in pair["taken_for"]] == sorted(wrong.values(), reverse=True)[:3]
        assert all(wrong[each["attr"], each["obj"]] == each["images"] for each in pair["taken_for"])
    assert details["worst_pairs"][0]["taken_for"]


def test_evaluate_leaves_out_the_pairs_of_other_splits_or_refuses_to_guess(toy):
    forked = sorted({*needed("test"), ("red", "cat")})  # with one of val's unseen pairs
    np.savez("exact.npz", **scores_of("test", needed("test"))), np.savez("forked.npz", **scores_of("test", forked))
    np.savez("val.npz", **scores_of("val", needed("val")))

    def evaluated(*arguments):
        return json.loads(invoke("evaluate", *arguments, "--json").stdout)

    truth = evaluated("exact.npz", "--val", "val.npz")
    assert evaluated("forked.npz", "--val", "val.npz", "--dataset", toy) == truth
    assert evaluated("val.npz", "--dataset", toy) == evaluated("val.npz")
    with pytest.raises(UserError, match=r"1 unseen candidate without an image.*--dataset.*--all-candidates"):
        evaluated("forked.npz")
    np.savez("every.npz", **scores_of("test"))  # the three splits of this dataset have every pair
    assert evaluated("every.npz", "--dataset", toy) == evaluated("exact.npz")
    assert evaluated("every.npz", "--dataset", toy, "--world", "open") == evaluated("every.npz", "--all-candidates")
    with pytest.raises(UserError, match="2 unseen candidates without an image"):
        evaluated("every.npz")
    np.savez("noted.npz", **scores_of("test", forked), world="closed")
    assert evaluated("forked.npz", "--all-candidates") == evaluated("noted.npz") != evaluated("exact.npz")


def test_imported_scores_are_broken_down_by_their_own_names_or_by_those_of_any_model(toy):
    imported(toy, "theirs", scores_of("val"), scores_of("test"))
    tables = [invoke("table", "--by", by).stdout for by in ("attr", "frequency")]
    assert "dark grey" in tables[0]
    next(Path("runs").rglob("split.json")).unlink()  # as in an import of 0.2.0
    with pytest.raises(UserError, match="Import them again"):
        invoke("table", "--by", "attr")
    train("compcos", toy)
    assert [invoke("table", "--by", by, "--method", "theirs").stdout for by in ("attr", "frequency")] == tables


def test_an_import_gives_the_best_pair_of_the_images_that_it_names(toy):
    val, test = scores_of("val"), scores_of("test")
    bias = imported(toy, "theirs", val, test)[0]["details"]["bias"]
    split, folder = Workspace(Paths()).dataset(str(toy))[1].split, next(Path("runs").rglob("seed-0"))
    best = test["pairs"][(test["scores"] + bias * ~test["seen"]).argmax(1)].tolist()
    found = {split.images[row]: list(pair) for row, pair in imported_predictions(folder, split).items()}
    assert found == dict(zip(test["images"], best, strict=True))
    invoke("inspect", "theirs", "--show", "predictions", "--data", toy, "--output", "theirs.png")
    assert Path("theirs.png").stat().st_size
    del test["images"]
    imported(toy, "nameless", val, test)
    with pytest.raises(UserError, match="without their images' names"):
        invoke("inspect", "nameless", "--show", "predictions", "--data", toy)


def test_tables_show_what_an_import_declares_and_never_average_two_descriptions(toy):
    files = scores_of("val"), scores_of("test")
    imported(toy, "theirs", *files, "--describe", "Backbone = ViT_L 50%", "--describe", "selection=val")
    assert "declared backbone=ViT_L 50%, selection=val (not checked)" in " ".join(invoke("table").stdout.split())
    assert r"ViT\_L 50\%" in invoke("table", "--format", "latex").stdout
    imported(toy, "theirs", *files, "--describe", "selection=test")
    assert {row["declared"] for row in table_rows()} == {"backbone=ViT_L 50%, selection=val", "selection=test"}
    for wrong in (["backbone"], ["=x"], ["a=1", "--describe", "A=2"]):
        with pytest.raises(UserError, match="--describe"):
            imported(toy, "other", *files, "--describe", *wrong)
