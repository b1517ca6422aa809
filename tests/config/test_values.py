"""Sets and infinities among a method's settings, and the hints for keys that do not exist."""

import json
import math
import re

import pytest
from pydantic import BaseModel

from czsl_bench.config.values import plain_values
from czsl_bench.errors import UserError
from support import PLUGIN, invoke, plan, train, write


def with_config(*fields):
    config = "".join(f"        {field}\n" for field in fields)
    write("methods/mine.py", PLUGIN.replace("(Method):\n", f"(Method):\n    class Config(Method.Config):\n{config}\n"))


def test_sets_are_sorted_at_any_depth_and_lists_are_not():
    class Config(BaseModel):
        names: frozenset[str] = frozenset("qwertyuiop")
        nested: dict[str, list[set[int]]] = {"a": [{16, 8, 1}, {0}]}
        pairs: set[tuple[int, int]] = {(2, 1), (1, 3)}
        order: list[int] = [2, 1]

    expected = {"names": list("eiopqrtuwy"), "nested": {"a": [[1, 8, 16], [0]]}, "pairs": [[1, 3], [2, 1]]}
    assert plain_values(Config()) == {**expected, "order": [2, 1]}


def test_a_set_gives_one_id_and_a_row_stored_in_another_order_keeps_its_own(toy):
    with_config("sizes: frozenset[int] = frozenset({0, 8, 16})", "order: list[int] = [1, 2]")
    assert plan("mine", toy).identities() == plan("mine", toy, {"method.sizes": [16, 8, 0]}).identities()
    ((folder, record),) = train("mine", toy)
    record["settings"]["method"]["sizes"], record["format"] = [16, 0, 8], 2
    stored = plan("mine", toy).experiments[0].experiment.run.model_validate(record).identity()
    write(folder.result, json.dumps(record)), (folder.path.parent / "plan.json").unlink(missing_ok=True)
    folder.path.parent.rename(folder.path.parent.with_name(f"mine-{stored}"))
    assert plan("mine", toy).identities() == {stored}
    for change in ({"method.order": [2, 1]}, {"method.sizes": [0, 8]}):
        assert plan("mine", toy, change).experiments[0].pending() == [0]


def test_an_infinite_default_trains_and_is_stored_as_valid_json(toy):
    with_config('clip: float = float("inf")', 'ends: tuple[float, float] | None = (-float("inf"), 1)')
    ((folder, record),) = train("mine", toy)
    assert record["settings"]["method"] == {"clip": "inf", "ends": ["-inf", 1]}
    assert "Infinity" not in folder.result.read_text()
    item = plan("mine", toy, {"method.clip": math.inf}).experiments[0]
    assert item.pending() == [] and item.experiment.model_spec.method_config.ends == (-math.inf, 1)
    assert plan("mine", toy, {"method.clip": 5}).experiments[0].pending() == [0]
    assert "red" in invoke("predict", "mine", toy.parent / "images/red dog/0.png", "--top", 16).stdout
    with pytest.raises(UserError, match="cannot be inf"):
        plan("compcos", toy, {"method.scale": math.inf})


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("train.grad_clip", "train.clip_norm"),
        ("max_grad_norm", "train.clip_norm"),
        ("train.learning-rate", "train.lr"),
        ("train.warmup", "train.warmup_epochs"),
        ("trian.lr", "train.lr"),
        ("train.views", "protocol.views"),
        ("method.lr", "train.lr"),
        ("methods.compcos.train.epoch", "methods.compcos.train.epochs"),
        ("train.label_smoothing", None),
        ("methods.scale", None),
    ],
)
def test_a_suggested_key_works(toy, key, meant):
    with pytest.raises(UserError, match="there is no setting") as refusal:
        plan("compcos", toy, {key: 1})
    assert re.findall("Did you mean '(.*)'", str(refusal.value)) == ([meant] if meant else [])
    assert not meant or plan("compcos", toy, {meant: 1}).experiments


def test_a_key_is_suggested_only_from_its_own_table(toy):
    write("methods/mine.py", PLUGIN), write("methods/mine.toml", "trains = true")
    with pytest.raises(UserError, match="no setting 'trains'") as refusal:
        plan("mine", toy)
    assert "'train'" not in str(refusal.value)  # which only a preset takes
    write("methods/mine.toml", "[presets.shapes]\ntrains = true")
    with pytest.raises(UserError, match="Did you mean 'train'"):
        plan("mine", toy)
