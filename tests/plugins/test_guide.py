"""The later examples of docs/add-a-method.md, as they stand on the page."""

import inspect
import re

from czsl_bench import api, layers
from support import ROOT, check_faults, train, write
from tiny_models import tiny_clip

PAGE = (ROOT / "docs" / "add-a-method.md").read_text()


def write_example(name):
    write(f"methods/{name}.py", re.search(rf"`methods/{name}.py`.*?```python\n(.*?)```", PAGE, re.DOTALL)[1])


def test_the_adversarial_example_trains_both_sides_and_logs(toy):
    write_example("adversarial")
    assert check_faults("adversarial") == {}
    first, *_, last = train("adversarial", toy, {"train.epochs": 8, "train.lr": 0.01})[0][1]["val_curve"]
    assert list(last["losses"]) == ["critic", "attr", "obj", "confusion"]
    assert last["losses"]["attr"] < first["losses"]["attr"] and 0 <= last["logged"]["critic_accuracy"] <= 1


def test_the_text_example_learns(toy, tmp_path):
    write_example("described")
    tiny_clip(tmp_path).save_pretrained(tmp_path)
    settings = {"protocol.backbone": f"hf:{tmp_path}", "train.epochs": 4}
    first, *_, last = train("described", toy, settings)[0][1]["val_curve"]
    assert last["losses"]["ce"] < first["losses"]["ce"]


def test_the_subclass_example_trains_from_its_parents_preset(toy):
    write(
        "methods/tighter.py",
        next(code for code in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if "Tighter" in code),
    )
    ((_, record),) = train("tighter", toy)
    assert record["settings"]["method"]["hidden"] == 256 and record["val_curve"][0]["losses"].keys() == {"ce", "words"}


def test_the_reference_has_every_field_hook_and_layer():
    reference = (ROOT / "docs" / "reference.md").read_text()
    names = [*api.Task.__annotations__, *api.Batch._fields, *api.Needs.__annotations__, *api.Sizes.__annotations__]
    names += [name for name in vars(api.Method) if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", reference) and name != "Config"] == []
    for name in layers.__all__:
        parameters = inspect.signature(getattr(layers, name)).parameters.values()
        signature = ", ".join(p.name if p.default is p.empty else f"{p.name}={p.default}" for p in parameters)
        assert f"`{name}({signature})`" in reference
