"""A second stage and a rescored seed depend on the weights of their parent."""

import json
from pathlib import Path

import pytest

from czsl_bench.errors import UserError
from czsl_bench.launch.search_trial import run_search_trial
from czsl_bench.runtime.rank import TrialResources
from czsl_bench.sweeps.banking import fill_banks
from support import PLUGIN, TOY, invoke, plan, sets, train, without_ray, write

FROM_FILE = PLUGIN.replace("(scores, batch", '(float(open("scale.txt").read()) * scores, batch')
SECOND = {"train.init_from": "first"}


@pytest.fixture(autouse=True)
def stages(monkeypatch):
    write("methods/first.py", PLUGIN), write("methods/second.py", PLUGIN)
    without_ray(monkeypatch)


def command(name, toy, *arguments, **settings):
    return invoke(name, "--dataset", toy, *arguments, *sets(TOY | settings))


def stored(runs="runs"):
    found = [json.loads(path.read_text()) for path in Path(runs).rglob("result.json")]
    return {(record["method"], record["marks"]["rescored"], record["seed"]): record for record in found}


def test_children_of_a_parent_that_was_trained_anew_are_computed_again(toy):
    write("methods/first.py", FROM_FILE), write("scale.txt", "1")
    train("first", toy), invoke("rescore", "first"), train("second", toy, SECOND)
    old = stored()
    write("scale.txt", "20")
    invoke("remove", old["second", False, 0]["parent"]["id"], "--yes"), train("first", toy, seeds=2)
    assert plan("second", toy, SECOND, seeds=2).experiments[0].pending() == [0, 1]
    invoke("rescore", "first"), command("run", toy, "--method", "second", "--seeds", 2, **SECOND)
    new, honest = stored(), {"paths.runs": "honest"}
    train("first", toy, honest), train("second", toy, SECOND | honest), invoke("rescore", "first", *sets(honest))
    for key, truth in stored("honest").items():
        assert (new[key]["weights"], new[key]["metrics"]) == (truth["weights"], truth["metrics"])
        assert new[key]["weights"] != old[key]["weights"]
    assert len(list(Path("runs").rglob("model.outdated"))) == 2


def test_a_child_stays_done_if_its_parent_is_trained_to_the_same_weights(toy):
    train("first", toy)
    ((_, child),) = train("second", toy, SECOND)
    invoke("remove", child["parent"]["id"], "--yes"), train("first", toy)
    assert plan("second", toy, SECOND).experiments[0].pending() == []


SUITE = """methods = ["second", "first"]
seeds = 1
[settings.methods]
first.train = { lr = 0.01 }
second.train = { init_from = "first" }
"""


def test_in_a_suite_a_name_means_the_suites_own_experiment_which_trains_first(toy):
    train("first", toy, {"train.epochs": 1, "paths.runs": "runs/trial"})
    suite = ["--suite", write("two.toml", SUITE)]
    with pytest.raises(UserError, match=r"starts from first .* has not finished seed 0"):
        command("train", toy, *suite, "--method", "second")
    command("run", toy, *suite, "--method", "second")
    found = stored("runs/toy")
    assert found["first", False, 0]["settings"]["train"]["lr"] == 0.01
    assert found["second", False, 0]["parent_weights"] == found["first", False, 0]["weights"]


def test_variants_can_be_stages_but_not_in_a_circle(toy):
    variants = '[variants]\nthird.train.init_from = "later"\nlater.train.init_from = "base"\nbase = {}\n'
    planned = plan("first", toy, suite=write("stages.toml", variants)).experiments
    assert [(item.experiment.run.variant, item.stage) for item in planned] == [("base", 0), ("later", 1), ("third", 2)]
    with pytest.raises(UserError, match="goes in a circle"):
        plan("first", toy, suite=write("stages.toml", variants.replace("base = {}", 'base.train.init_from = "third"')))


WEIGHING = "\n    def sample_weights(self, training, epoch):\n        return torch.ones(len(training.pair))\n"


def test_a_child_inherits_its_parents_marks_and_says_what_protocol_that_had(toy):
    write("methods/first.py", PLUGIN + WEIGHING)
    train("first", toy, {"protocol.image_size": 40})
    ((_, child),) = train("second", toy, SECOND | {"protocol.views": 0})
    assert child["marks"]["weighted"] and child["parent"]["protocol"] == {"image_size": 40, "views": 2}
    invoke("rescore", "second")
    rescored = stored()["second", True, 0]
    assert rescored["marks"]["weighted"] and rescored["parent"]["protocol"] == child["parent"]["protocol"]


def test_one_seed_needs_only_the_same_seed_of_its_parent(toy):
    command("train", toy, "--method", "first", "--seed", 3)
    command("train", toy, "--method", "second", "--seed", 3, **SECOND)
    assert stored()["second", False, 3]["parent_weights"] == stored()["first", False, 3]["weights"]
    assert json.loads(invoke("reproduce", "second", "--json").stdout)["seeds"][0]["seed"] == 3


def test_a_second_stage_without_its_parents_adapters_is_refused(toy, clip):
    train("tomcat", toy, clip | {"method.adapts": False, "train.epochs": 1})
    ((_, failure),) = train("csp", toy, clip | {"train.init_from": "tomcat"})
    assert "adapted the backbone, and this method has no place for method.adapters" in failure["error"]


def test_a_grid_of_thresholds_trains_once_and_is_rescored_for_each(toy):
    command("run", toy, "--method", "compcos", "--seeds", 1, "--grid", "method.thresholds=0,9,50", "--rescore")
    found = [json.loads(path.read_text()) for path in Path("runs").rglob("result.json")]
    rescored = [record for record in found if record["marks"]["rescored"]]
    assert len(found) == 4 and len({record["weights"] for record in found}) == 1
    assert sorted(record["settings"]["method"]["thresholds"] for record in rescored) == [0, 9, 50]


def test_models_with_other_open_world_settings_are_rescored_apart(toy):
    planned = plan("compcos", toy, {"protocol.world": "open"}, grid={"method.thresholds": [0, 9]}, rescore=True)
    assert len(planned.identities()) == 4


def test_a_search_resolves_each_trials_needs(toy):
    whole, reports = plan("linear-probe", toy), []
    (item,) = whole.experiments
    item.experiment = whole.with_values(item, {"method.attr_reads": ["stage1"]}).without_test()
    fill_banks(whole.workspace, [item.experiment], lambda *_: None)
    run_search_trial(item.job(0), TrialResources(), reports.append)
    assert [report["epoch"] for report in reports] == [
        1,
        2,
    ] and "stage1" in item.experiment.run.marks.reads_from_backbone
