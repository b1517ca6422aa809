"""A figure is that of the saved model."""

import gc
import json
import weakref

import pytest
import torch

from czsl_bench.conformance import checks
from czsl_bench.errors import UserError
from czsl_bench.model import building as model_module
from czsl_bench.model import checkpoints
from support import PLUGIN, TOY, check_faults, invoke, plan, records, sets, table_rows, train, write
from tiny_models import tiny_clip

LEARNS = {"train.epochs": 6, "train.lr": 0.03}
INIT = "        self.image = nn.Linear(task.feature_dim, 16)\n"


def plugin(init="", methods="", imports=""):
    lines = "".join(f"        {line}\n" for line in init.splitlines())
    write("methods/mine.py", imports + PLUGIN.replace(INIT, INIT + lines) + methods)


def exported():
    invoke("export", "mine", "--output", "test.npz")
    return json.loads(invoke("evaluate", "test.npz", "--json").stdout)


def late_phase(sign_at_first):
    """The last epoch scores upside down, or else all but the last do."""
    return f"""
    def start_epoch(self, epoch):
        self.sign = {sign_at_first} if epoch < 5 else -{sign_at_first}

    def score(self, images, pairs):
        return self.sign * images @ pairs.T
"""


def test_a_number_of_a_later_epoch_does_not_reach_the_record(toy):
    plugin("self.sign = 1", late_phase(1))
    ((_, record),) = train("mine", toy, LEARNS)
    assert record["epoch"] < 6 and record["val_curve"][-1]["val_auc"] < 10 < record["metrics"]["val"]["auc@1"]
    assert record["metrics"]["val"]["auc@1"] == record["val_curve"][record["epoch"] - 1]["val_auc"]
    assert exported() == pytest.approx(record["metrics"]["test"])
    assert "changes, in a parameter or a buffer" in check_faults("mine")["a checkpoint restores the scores"]


@pytest.mark.parametrize("processes", [1, 2])
def test_a_chosen_model_that_was_not_saved_whole_fails_and_keeps_its_training(toy, processes):
    plugin("self.sign = -1", late_phase(-1))
    ((folder, failure),) = train("mine", toy, LEARNS, processes=processes)
    assert "is not saved, such as sign" in failure["error"] and not folder.result.exists()
    assert "method.attrs" in checkpoints.load_model(folder.model)[0]


REMEMBERS = """
    def score(self, images, pairs):
        self.memory += images.mean(0)
        return (images + self.memory) @ pairs.T
"""
SCORES = "\n    def score(self, images, pairs):\n        return {}\n"


@pytest.mark.parametrize(
    ("init", "methods", "cause"),
    [
        ("self.register_buffer('memory', torch.zeros(16))", REMEMBERS, "Scoring changed memory, .*adaptation"),
        ("self.memory = torch.zeros(16)", REMEMBERS, "Two calls give different scores"),
        ("", SCORES.format("(images @ pairs.T).log_softmax(1)"), "other pairs of its block"),
        ("", SCORES.format("(images @ pairs.T).softmax(1)"), "other pairs of its block"),
        ("", SCORES.format("(images - images.mean(0)) @ pairs.T"), "other images of its batch"),
        ("", SCORES.format("F.dropout(images, 0.5) @ pairs.T"), "Two calls give different scores"),
    ],
)
def test_a_broken_rule_fails_at_the_first_evaluation(toy, init, methods, cause):
    plugin(init, methods + "\n    def start_epoch(self, epoch):\n        assert epoch == 0\n")
    with pytest.raises(UserError, match=cause):
        invoke("train", "--method", "mine", "--dataset", toy, *sets(TOY | LEARNS))
    (folder,) = plan("mine", toy, LEARNS).experiments[0].folders
    weights = checkpoints.load_model(folder.model)[0]
    assert folder.state() == "failed" and not weights.get("method.memory", torch.zeros(1)).any()


def test_check_names_the_buffer_that_scoring_changes():
    plugin("self.register_buffer('memory', torch.zeros(16))", REMEMBERS)
    faults = check_faults("mine")
    assert "Scoring changed memory" in faults["scoring changes no state, and training no frozen weight"]
    assert not any("dropout" in fault for fault in faults.values())


def test_an_option_that_depends_on_its_block_fails(toy):
    option = "\n    def options(self):\n        return [1]\n\n    def apply_option(self, scores, pairs, option):\n"
    plugin("", SCORES.format("-images @ pairs.T") + option + "        return (-scores).log_softmax(1)\n")
    assert "other pairs of its block" in train("mine", toy, LEARNS | {"train.eval_every": 6})[0][1]["error"]


def test_caches_are_fine(toy):
    cached = """
    def start_scoring(self):
        self.table.copy_(self.attrs)
        self.calls += 1

    def score(self, images, pairs):
        self.last = images
        return images @ pairs.T
"""
    plugin("self.register_buffer('table', torch.zeros_like(self.attrs))\nself.calls = 0", cached)
    write("methods/plain.py", PLUGIN)
    (_, mine), (_, plain) = train("mine,plain", toy, LEARNS)
    assert mine["metrics"] == plain["metrics"]


TOWER = "from czsl_bench.api import Needs\nimport copy\n"
TEACHER = """
    needs = Needs(image_tower=True)

    def after_step(self):
        for teacher, student in zip(self.{teacher}.parameters(), self.student.parameters()):
            teacher.data.lerp_(student, 0.5)

    def embed_images(self, x):
        return self.image((self.student if self.training else self.{teacher})(x)["pooled"])
"""


def test_a_frozen_tower_that_moves_is_named_and_a_copy_is_saved(toy, monkeypatch):
    student = "self.student = copy.deepcopy(self.image_tower).requires_grad_()\n"
    plugin(student, TEACHER.format(teacher="image_tower"), TOWER)
    ((_, failure),) = train("mine", toy)
    assert "Training changed image_tower.backbone.network.form.0.weight" in failure["error"]
    write("bench.toml", 'protocol.backbone = "tiny"')
    monkeypatch.setattr(checks, "_LONG_RUN", 10)  # it would never overfit
    assert "which is frozen" in check_faults("mine")["scoring changes no state, and training no frozen weight"]
    plugin(student + "self.teacher = copy.deepcopy(self.image_tower)", TEACHER.format(teacher="teacher"), TOWER)
    ((_, record),) = train("mine", toy)
    assert exported() == pytest.approx(record["metrics"]["test"]) and record["marks"]["backbone_trained"] == 1


@pytest.mark.parametrize("method", ["troika", "csp"])
def test_a_seed_never_holds_two_copies_of_the_towers(toy, tmp_path, monkeypatch, method):
    (folder := tmp_path / "clip").mkdir()
    tiny_clip(folder).save_pretrained(folder)
    loaded, alive = [], []

    def watching(load):
        def watched(*arguments):
            alive.append(sum(tensor() is not None for tensor in loaded))
            sides = load(*arguments)
            towers = [getattr(side, "tower", side) for side in (sides if isinstance(sides, tuple) else [sides])]
            loaded.extend(weakref.ref(parameter) for tower in towers for parameter in tower.parameters())
            return sides

        return watched

    for name in ("load_both_sides", "load_text_encoder"):
        monkeypatch.setattr(model_module, name, watching(getattr(model_module, name)))
    settings = {"protocol.backbone": f"hf:{folder}", "train.epochs": 1, "train.gradient_checkpointing": True}
    gc.disable()
    try:
        invoke("train", "--method", method, "--dataset", toy, *sets(TOY | settings))
    finally:
        gc.enable()
    assert len(alive) >= 2 and not any(alive) and records()


OWN_RATE = """
    def own_optimizers(self, lr):
        self.own = torch.optim.SGD(self.parameters(), lr)
        return {"own": self.own}

    def own_step(self, batch, update):
        update(self(batch), "own")

    def start_epoch(self, epoch):
        self.own.param_groups[0]["lr"] = 0.003 * 0.5**epoch
"""


def test_a_rate_of_the_methods_own_holds_or_is_refused(toy):
    plugin("", OWN_RATE)
    assert "the schedule would overwrite it" in train("mine", toy)[0][1]["error"]
    before_each_update = OWN_RATE.partition("    def start_epoch")[0].replace(
        "        update(", '        self.own.param_groups[0]["lr"] = 0.0\n        update('
    )
    plugin("", before_each_update)
    ((folder, _),) = train("mine", toy)
    spec = plan("mine", toy).experiments[0].experiment.model_spec
    torch.testing.assert_close(checkpoints.load_model(folder.model)[0], spec.build(0, torch.device("cpu")).state_dict())


def test_a_released_record_of_another_model_than_the_chosen_one_is_not_done(toy):
    plugin()
    ((folder, record),) = train("mine", toy, LEARNS)
    write(folder.result, json.dumps(record | {"format": 2}))
    assert plan("mine", toy, LEARNS).experiments[0].pending() == []
    wrong = record["metrics"] | {"val": record["metrics"]["val"] | {"auc@1": 1.0}}
    write(folder.result, json.dumps(record | {"format": 2, "metrics": wrong}))
    assert plan("mine", toy, LEARNS).experiments[0].pending() == [0] and table_rows()[0]["outdated"]
    assert json.loads(invoke("status", "--json").stdout)[0]["state"] == "outdated"
    invoke("train", "--method", "mine", "--dataset", toy, *sets(TOY | LEARNS))
    assert records()["mine", 0]["metrics"] == record["metrics"] and folder.result.with_suffix(".outdated").exists()
