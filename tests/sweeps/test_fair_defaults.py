"""Settings that follow the parent, the dataset and the backbone."""

import math

import pytest

from czsl_bench.plugins import registry
from czsl_bench.plugins.inheritance import starting_card
from czsl_bench.plugins.plugin import Plugin
from czsl_bench.sweeps.plan import Plan
from czsl_bench.sweeps.suites import make_sweep_spec
from support import PLUGIN, TOY, plan, train, write

PROTOCOL = {key: value for key, value in TOY.items() if key.startswith("protocol.")}
SAME = "from czsl_methods.compcos import CompCos\n\n\nclass Same(CompCos):\n    pass\n"


def resolved(method, toy, settings=None):
    (planned,) = Plan(make_sweep_spec([method], [str(toy)], PROTOCOL | (settings or {}))).experiments
    return planned.experiment.settings


def card_of(name):
    (entry,) = registry.methods()[name]
    return starting_card(entry, Plugin.read(entry).load())


def test_an_unchanged_subclass_has_its_parents_figures(toy):
    write("methods/same.py", SAME)
    (_, same), (_, parent) = train("same,compcos", toy)
    assert (same["settings"], same["metrics"]) == (parent["settings"], parent["metrics"])
    assert resolved("same", toy) == resolved("compcos", toy)
    card, theirs = card_of("same"), card_of("compcos")
    assert (card.title, card.citation, card.published) == ("", "", {})
    assert (card.space, card.authors_protocol) == (theirs.space, theirs.authors_protocol)
    assert theirs.presets["cgqa"].authors and not any(preset.authors for preset in card.presets.values())


def test_what_a_subclass_says_outweighs_its_parents_card(toy):
    write("methods/same.py", SAME.replace("pass", "class Config(CompCos.Config):\n        scale: float = 7"))
    write("methods/same.toml", "[presets.mit-states]\ntrain.lr = 0.5")
    settings = resolved("same", toy)
    assert (settings.method["scale"], settings.train.lr, settings.train.epochs) == (7, 0.5, 1000)
    assert resolved("same", toy, {"preset": "ut-zappos"}).method["warmup_epochs"] == 100


def test_a_built_in_method_has_its_own_card_alone():
    for name, (entry,) in registry.methods().items():
        assert card_of(name) == registry.method_card(entry)


def test_a_borrowed_preset_is_stretched_with_its_milestones_and_val_checks(toy):
    write("methods/mine.py", PLUGIN)
    preset = "train = { epochs = 10, batch_size = 16, lr_milestones = [5, 8], eval_every = 2, warmup_epochs = 1 }"
    write("methods/mine.toml", f"[presets.mit-states]\n{preset}")
    stretched = resolved("mine", toy).train
    assert stretched.epochs == math.ceil(1000 / 3) == 334  # 45 images are 3 steps
    assert (stretched.lr_milestones, stretched.eval_every, stretched.warmup_epochs) == ((167, 267), 67, 33.4)
    assert resolved("mine", toy, {"train.eval_every": 1}).train == stretched.model_copy(update={"eval_every": 1})
    as_written = resolved("mine", toy, {"train.epochs": 10}).train
    assert (as_written.epochs, as_written.lr_milestones, as_written.eval_every) == (10, (5, 8), 2)
    write("methods/mine.toml", f"[presets.toy]\n{preset}")
    assert resolved("mine", toy).train == as_written


def test_no_built_in_method_trains_for_less_than_1000_steps_on_a_new_dataset(toy):
    experiments = [each.experiment for each in Plan(make_sweep_spec(["all"], [str(toy)], PROTOCOL)).experiments]
    steps = [each.settings.train.epochs * math.ceil(45 / each.settings.train.batch_size) for each in experiments]
    assert len(steps) > 10 and min(steps) >= 1000


def test_tmn_has_no_more_negatives_than_there_are_other_pairs(toy):
    assert resolved("tmn", toy).method["negatives"] == 11
    assert resolved("tmn", toy, {"method.negatives": 50}).method["negatives"] == 50
    assert resolved("tmn", toy, {"train.epochs": 6}).method["negatives"] == 600  # the preset as it was written


@pytest.mark.parametrize(
    ("settings", "mix_after"),
    [
        ({"train.epochs": 30}, 15),
        ({"train.epochs": 10}, 5),
        ({"train.epochs": 1}, 0),
        ({}, 500),
        ({"train.epochs": 10, "method.mix_after": 15}, 15),
        ({"train.epochs": 2, "preset": "shapes"}, 1),
    ],
)
def test_cots_late_phase_keeps_its_share_of_the_run(toy, settings, mix_after):
    assert resolved("cot", toy, settings).method["mix_after"] == mix_after


@pytest.mark.parametrize(("method", "settings"), [("canet", {}), ("visprod", {"method.head": "plain"})])
def test_hidden_layers_are_as_wide_as_the_feature(toy, method, settings):
    def experiment(**more):
        return plan(method, toy, {"preset": "mit-states", **settings, **more}).experiments[0].experiment

    assert experiment().settings.method["hidden"] == experiment().model_spec.vocabulary.feature_dim == 64
    as_released = experiment(**{"method.hidden": 512}).run
    assert as_released.identity() != experiment().run.identity()
    assert as_released.choices().get("method.hidden") == (512 if method == "canet" else None)  # so ResNet-18's ids stay
