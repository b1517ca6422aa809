"""How tables and `remove` show experiments that derive from others, and seeds that may not be averaged."""

import json

import pytest

from czsl_bench.errors import UserError
from czsl_bench.records.formats import Inherited, Marks
from czsl_bench.reporting.marks import MARKS
from made_up_runs import markdown, put, put_scored, rows
from support import invoke

NOW = {"format": 4, "marks/reads_from_backbone": ["pooled"]}


def parent_and_child(seeds, child_weights, protocol=None):
    for seed in range(seeds):
        put("first", seed, changes=NOW | {"weights": f"now-{seed}"})
    parent = {"id": rows()[0]["id"], "method": "first", "protocol": protocol or {}}
    child = NOW | {"parent": parent, "settings/train/init_from": parent["id"]}
    return [put("second", seed, 50, child | {"parent_weights": weights}) for seed, weights in enumerate(child_weights)]


def test_a_seed_of_a_replaced_parent_is_not_averaged_with_current_ones():
    stale, *current = parent_and_child(3, ["before", "now-1", "now-2"])
    found = {row["name"]: (row["seeds"], row["outdated"], row["val_rank"]) for row in rows("--method", "second")}
    assert found == {"second (current)": ([1, 2], False, 1), "second (outdated)": ([0], True, 2)}
    assert rows("--method", "second")[1]["test_auc@1"] == stale["metrics"]["test"]["auc@1"]
    states = [seed["state"] for seed in json.loads(invoke("status", "--json").stdout) if seed["method"] == "second"]
    assert states == ["outdated", *["done"] * len(current)]
    with pytest.raises(UserError, match="Seed 0 comes from weights that its parent no longer has"):
        invoke("pack", "second", "--output", "second.zip")


def test_the_child_of_a_richer_parent_is_ranked_apart():
    parent_and_child(1, ["now-0"], {"views": 16, "image_size": 224})
    assert len({row["ranking"] for row in rows()}) == 2
    for layout in ("ranking", "paper"):
        text = markdown("--layout", layout)
        assert r"second used weights that were trained with image\_size=224, views=16." in text and "**" not in text


def test_remove_names_the_experiments_that_derive_from_it():
    parent_and_child(1, ["now-0"])
    child = rows("--method", "second")[0]["id"]
    put("third", 0, changes=NOW | {"parent": {"id": child, "method": "second"}, "settings/train/init_from": child})
    put("unrelated", 0)
    said = invoke("remove", "first", "--yes").stderr
    assert f"{child}  second on toy" in said and "third on toy" in said and "unrelated" not in said


def test_unseen_pairs_in_training_images_are_counted_in_a_note():
    put("a", 0, changes=NOW | {"marks/unseen_in_training": 0})
    assert "unseen pair" not in markdown()
    put("b", 0, changes=NOW | {"marks/unseen_in_training": 4})
    assert "b trained on 4 images in which an unseen pair also shows." in markdown()


def test_seeds_stay_apart_only_if_they_read_other_content_under_one_name():
    for seed, reads in enumerate([{"a.txt": "1"}, {"b.txt": "2"}, {}]):
        put("mine", seed, changes={"reads": reads, "times/finished": "2030"})
    assert [row["seeds"] for row in rows()] == [[0, 1, 2]]
    put("mine", 3, changes={"reads": {"a.txt": "9", "b.txt": "2"}, "times/finished": "2031"})
    found = {row["name"]: row["seeds"] for row in rows()}
    assert found == {"mine (read a.txt version 1)": [0, 1, 2], "mine (read a.txt version 2)": [3]}


def test_an_old_and_a_new_record_of_one_backbone_are_ranked_together():
    put("old", 0), put("new", 0, changes=NOW | {"content/backbone_config": "c" * 16})
    assert [row["ranking"] for row in rows()] == [1, 1]


def test_every_inherited_mark_is_declared_and_says_so():
    fields = Marks.model_fields.items()
    inherited = {name for name, field in fields if any(isinstance(each, Inherited) for each in field.metadata)}
    assert {mark.field or mark.key for mark in MARKS.values() if mark.inherited} == inherited


def test_adaptation_is_listed_as_a_difference_and_costs_say_that_they_omit_it():
    put_scored("plain", 0), put_scored("adapting", 0, changes={"marks/test_time": True})
    text = invoke("compare", "adapting", "plain").stdout
    assert "The protocols differ (test_time)" in text and "adapting adapted to the val and test images." in text
    assert "Test-time adaptation is not counted in FLOPs and Latency." in markdown("--columns", "flops,latency")
