"""The example methods in examples/methods, and the example transform."""

from example_files import EXAMPLES, add_example
from support import check_faults, train


def test_the_additive_example_uses_its_card(toy):
    add_example("additive")
    assert check_faults("additive") == {}
    ((_, record),) = train("additive", toy)
    assert record["settings"]["method"]["scale"] == 10


def test_the_adversarial_example_trains_both_sides_and_logs(toy):
    add_example("adversarial")
    assert check_faults("adversarial") == {}
    first, *_, last = train("adversarial", toy, {"train.epochs": 8, "train.lr": 0.01})[0][1]["val_curve"]
    assert list(last["losses"]) == ["critic", "attr", "obj", "confusion"]
    assert last["losses"]["attr"] < first["losses"]["attr"] and 0 <= last["logged"]["critic_accuracy"] <= 1


def test_the_text_example_learns(toy, clip):
    add_example("described")
    first, *_, last = train("described", toy, clip | {"train.epochs": 4})[0][1]["val_curve"]
    assert last["losses"]["ce"] < first["losses"]["ce"]


def test_the_subclass_example_trains_from_its_parents_preset(toy):
    add_example("tighter")
    ((_, record),) = train("tighter", toy)
    assert record["settings"]["method"]["hidden"] == 256 and record["val_curve"][0]["losses"].keys() == {"ce", "words"}


def test_the_balanced_example_is_marked_for_its_sampling(toy):
    add_example("balanced")
    ((_, record),) = train("balanced", toy)
    assert record["marks"]["weighted"]


def test_the_example_transform_is_part_of_the_protocol(toy):
    settings = {"protocol.augment": str(EXAMPLES / "colour_jitter.py"), "protocol.image_size": 224, "protocol.views": 1}
    ((_, record),) = train("compcos", toy, settings)
    assert record["content"]["augment"] and record["metrics"]["test"]["auc@1"] >= 0
