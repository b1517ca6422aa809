"""Tests of the `compare` command."""

import json

import pytest

from made_up_runs import FINE_TUNED, IMPORTED, on, put, put_scored
from support import PLUGIN, invoke, table_rows, train, write


def test_compare_gives_a_verdict(toy):
    write("methods/upside.py", PLUGIN.replace("entropy(scores", "entropy(-scores"))
    train("oadis,upside,compcos", toy, {"train.epochs": 12, "train.eval_every": 12}, seeds=3)
    (alone,) = json.loads(invoke("compare", "upside", "oadis", "--json").stdout)
    means = {row["method"]: row["test_auc@1"] for row in table_rows()}
    assert alone["difference"] == pytest.approx(means["upside"] - means["oadis"]) and alone["better"] == "oadis"
    among = {each["second"]: each for each in json.loads(invoke("compare", "upside", "all", "--json").stdout)}
    assert among["oadis"]["comparisons"] == 2 and among["oadis"]["low"] < alone["low"]


def compared(*arguments):
    result = invoke("compare", *arguments, "--json")
    return json.loads(result.stdout), result.stderr


def test_all_includes_imported_scores_and_names_what_it_leaves_out():
    put_scored("mine", 0), put_scored("rival", 0), put_scored("theirs", 0, changes=IMPORTED)
    put_scored("tuned-whole", 0, changes=FINE_TUNED), put("broken", 0, changes={"error": "boom"})
    found, said = compared("mine", "all")
    assert [(each["second"], each["comparisons"]) for each in found] == [("rival", 2), ("theirs", 2)]
    assert "tuned-whole" in said and "broken" in said and "theirs" not in said
    assert {each["second"] for each in compared("theirs", "all")[0]} == {"mine", "rival", "tuned-whole"}


def test_a_method_that_is_imported_on_one_dataset_is_compared_on_both():
    put_scored("mine", 0), put_scored("rival", 0)
    put_scored("mine", 0, changes=on("other")), put_scored("rival", 0, changes={**on("other"), **IMPORTED})
    assert {each["dataset"] for each in compared("mine", "rival")[0]} == {"toy", "other"}


def test_compare_estimates_the_seeds_needed():
    for seed in range(2):
        put_scored("a", seed, 1.5), put_scored("b", seed, 1.4)
    (large,), (small,) = (compared("a", "b", "--size", size, "--metric", "auc_exact@1")[0] for size in (20, 10))
    assert 2 <= large["seeds_needed"] < small["seeds_needed"] and small["smallest_size"] < 10
    text = invoke("compare", "a", "b", "--size", 10, "--metric", "auc_exact@1").stdout
    assert f"{small['seeds_needed']} seeds of each would settle a true difference of 10.00" in text

    put_scored("c", 0, 1.5, {"marks/trained": False}), put_scored("d", 0, 1.4, {"marks/trained": False})
    (fixed,), _ = compared("c", "d", "--size", 0.5, "--metric", "auc_exact@1")
    assert fixed["seeds_needed"] is None and "the test set is too small" in fixed["advice"]
    assert fixed["smallest_size"] == pytest.approx(2.8016 * fixed["image_error"], rel=1e-3)
