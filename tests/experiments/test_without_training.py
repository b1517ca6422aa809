"""train.epochs = 0 scores a method as it is built, or as its parent leaves it."""

import json
from pathlib import Path

import pytest

from czsl_bench.errors import UserError
from support import PLUGIN, TOY, invoke, sets, without_ray, write

SHIFTED = PLUGIN.replace("return self.image(x)", "return self.image(x) + self.config.shift * (not self.training)")
SHIFTED += "\n    class Config(Method.Config):\n        shift: float = 0\n"


@pytest.fixture(autouse=True)
def method(monkeypatch):
    write("methods/mine.py", SHIFTED)
    without_ray(monkeypatch)


def run(toy, *arguments, **settings):
    invoke("run", "--method", "mine", "--dataset", toy, "--seeds", 2, *arguments, *sets(TOY | settings))
    return [json.loads(path.read_text()) for path in Path("runs").rglob("result.json")]


def test_a_grid_tries_a_test_time_setting_on_one_trained_model(toy):
    trained = {record["seed"]: record for record in run(toy)}
    records = run(toy, "--grid", "method.shift=0,5", **{"train.epochs": 0, "train.init_from": "mine"})
    scored = [record for record in records if record["parent"]]
    assert len(scored) == 4
    for record in scored:
        parent = trained[record["seed"]]
        assert record["weights"] == parent["weights"] and record["val_curve"] == [] and record["epoch"] is None
        assert (record["metrics"] == parent["metrics"]) == (record["settings"]["method"]["shift"] == 0)


def test_a_method_as_it_is_built_has_one_seed_and_needs_no_training_images(toy):
    (record,) = run(toy, **{"train.epochs": 0, "train.warmup_epochs": 1, "paths.cache": "banks"})
    assert not record["marks"]["trained"] and record["val_curve"] == []
    assert "toy train" not in invoke("cache", "--set", "paths.cache=banks").stdout
    assert json.loads(invoke("reproduce", "mine", "--json").stdout)["seeds"][0]["now"] == record["metrics"]
    with pytest.raises(UserError, match="use `run --grid`"):
        invoke("tune", "--method", "mine", "--dataset", toy, *sets(TOY | {"train.epochs": 0}))
