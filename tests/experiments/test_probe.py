"""The probe stops an experiment whose behaviour has changed, and no other."""

import functools
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import support
from czsl_bench.errors import UserError
from czsl_bench.experiments.probe import compute_probe
from czsl_bench.launch.child_probe import probe_in_child
from czsl_bench.launch.jobs import run_seed
from czsl_bench.runtime.rank import TrialResources
from czsl_bench.sweeps import stale
from czsl_bench.sweeps.runner import announce
from czsl_bench.training.trainer import Trainer
from czsl_methods.compcos import CompCos
from support import BUILT_IN, PLUGIN, invoke, plan, table_rows, write

train = functools.partial(support.train, probed=True)
CHANGED = r"(?s)does not compute what it did when seed 0.*czsl-bench remove.*declare"


@pytest.fixture
def quick_confirmation(monkeypatch):
    """A second fork confirms a difference, as a new Python takes seconds to start."""
    monkeypatch.setattr(stale, "probe_in_new_python", probe_in_child)


def scaled_by(scale, head="import os, safetensors.torch"):
    return f"{head}\n" + PLUGIN.replace("return self.image(x)", f"return {scale} * self.image(x)")


BY_VARIABLE = scaled_by('float(os.environ.get("LOCAL_SCALE", 20))')


def test_a_changed_variable_stops_that_experiment_alone(toy, monkeypatch):
    write("methods/mine.py", BY_VARIABLE)
    train("mine", toy)
    assert plan("mine", toy, seeds=2).experiments[0].pending() == [1]
    monkeypatch.setenv("LOCAL_SCALE", "1")
    whole = plan("mine,tmn", toy)
    assert [item.entry.name for item in whole.experiments] == ["tmn"] and "scores, loss 'ce'" in whole.refused[0]
    for words in (["rescore"], ["predict", toy.parent / "images/red dog/0.png"]):
        with pytest.raises(UserError, match="does not compute what it did"):
            invoke(words[0], "mine", *words[1:])


def test_a_file_that_compiled_code_reads_stops_it(toy, quick_confirmation):
    write("methods/mine.py", scaled_by('safetensors.torch.load_file("x.safetensors")["x"]'))
    save_file({"x": torch.tensor(1.0)}, "x.safetensors")
    train("mine", toy)
    save_file({"x": torch.tensor(2.0)}, "x.safetensors")
    with pytest.raises(UserError, match=CHANGED):
        plan("mine", toy)
    os.remove("x.safetensors")
    with pytest.raises(UserError, match="and now it fails"):
        plan("mine", toy)


def test_a_file_in_the_users_cache_folder_stops_it(toy):
    file = write(Path(os.environ["XDG_CACHE_HOME"], ".cache", "scale.txt"), "1")
    write("methods/mine.py", scaled_by(f"float(open({str(file)!r}).read())"))
    train("mine", toy)
    write(file, "1.000001")  # too small a change for the probe
    with pytest.raises(UserError, match=r"scale\.txt, which has changed"):
        plan("mine", toy)


def test_a_seed_does_not_resume_with_another_behaviour(toy, monkeypatch, quick_confirmation):
    write("methods/mine.py", BY_VARIABLE)
    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(Trainer, "val_of_saved", lambda *_: signal_interrupt())
        train("mine", toy)
    assert plan("mine", toy).experiments[0].pending() == [0]
    monkeypatch.setenv("LOCAL_SCALE", "1")
    with pytest.raises(UserError, match=CHANGED):
        plan("mine", toy)


def signal_interrupt():
    raise KeyboardInterrupt


def test_seeds_of_two_commands_that_behaved_differently_are_not_averaged(toy, monkeypatch):
    write("methods/mine.py", BY_VARIABLE)
    train("mine", toy, {"paths.runs": "first"})
    monkeypatch.setenv("LOCAL_SCALE", "1")
    _, (folder, _) = train("mine", toy, seeds=2)
    shutil.rmtree(folder.path.with_name("seed-0")), shutil.copytree("first", "runs", dirs_exist_ok=True)
    assert sorted(row["seeds"] for row in table_rows()) == [[0], [1]]


def test_an_edit_of_a_built_in_method_stops_it_only_if_it_changes_the_behaviour(toy, monkeypatch, quick_confirmation):
    train("compcos", toy)
    forward = CompCos.forward
    monkeypatch.setattr(CompCos, "forward", lambda self, batch: dict(forward(self, batch)))
    assert plan("compcos", toy, seeds=2).experiments[0].pending() == [1]
    monkeypatch.setattr(CompCos, "forward", lambda self, batch: {k: -x for k, x in forward(self, batch).items()})
    with pytest.raises(UserError, match=CHANGED):
        plan("compcos", toy, seeds=2)


TRANSFORM = """from torchvision import transforms as T
transform = T.Compose([T.Resize((32, 32)), T.ColorJitter(hue=float(open("hue.txt").read()))])
"""


def test_a_file_that_a_transform_reads_gives_a_new_bank_and_stops_the_stored_seeds(toy):
    settings = {"protocol.augment": str(write("aug.py", TRANSFORM))}

    def losses(**paths):
        ((_, record),) = train("compcos", toy, settings | {f"paths.{name}": path for name, path in paths.items()})
        return record["val_curve"]

    write("hue.txt", "0")
    before = losses()
    write("hue.txt", "0.5")
    with pytest.raises(UserError, match="these have changed: training views"):
        plan("compcos", toy, settings)
    assert losses(runs="new") == losses(runs="honest", cache="empty") != before
    write("hue.txt", "0")
    assert losses(runs="again") == before


def with_other_weights(name):
    def change(folder):
        weights = load_file(folder / "model.safetensors")
        save_file(weights | {name: weights[name] + 1}, folder / "model.safetensors", {"format": "pt"})

    return change


def with_other_text(file, old, new):
    def change(folder):
        assert old in (folder / file).read_text()
        write(folder / file, (folder / file).read_text().replace(old, new))

    return change


def with_fewer_merges(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["merges"] = tokenizer["model"]["merges"][:-6]
    write(folder / "tokenizer.json", json.dumps(tokenizer))


@pytest.mark.parametrize(
    "change",
    [
        with_other_weights("text_projection.weight"),
        with_other_weights("logit_scale"),
        with_other_text("config.json", "quick_gelu", "relu"),
        with_other_text("config.json", '"num_attention_heads": 2', '"num_attention_heads": 4'),
        with_other_text("preprocessor_config.json", '"resample": 3', '"resample": 2'),
        with_fewer_merges,
    ],
)
def test_all_that_affects_a_backbone_makes_a_new_experiment_with_its_own_bank(toy, clip, change):
    def resolved():
        experiment = plan("zero-shot", toy, {"protocol.backbone": "hf:clip"}).experiments[0].experiment
        return experiment.run.identity(), experiment.banks["val"].folder

    shutil.copytree(clip["protocol.backbone"].removeprefix("hf:"), "clip")
    before = resolved()
    assert before[0] == plan("zero-shot", toy, clip).identities().pop()
    change(Path("clip"))
    assert all(new != old for new, old in zip(resolved(), before, strict=True))


def test_no_built_in_method_raises_a_false_alarm_on_other_threads_or_kernels(toy, clip):
    experiments = [item.experiment for item in plan(",".join(BUILT_IN), toy, clip).experiments]
    Path("experiments").write_bytes(pickle.dumps(experiments))
    elsewhere = (
        "import json, pickle, torch; from czsl_bench.experiments.probe import compute_probe; torch.set_num_threads(2); "
        "print(json.dumps([compute_probe(each).model_dump() for each in pickle.load(open('experiments', 'rb'))]))"
    )
    plain_kernels = os.environ | {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41"}
    printed = subprocess.run([sys.executable, "-c", elsewhere], env=plain_kernels, capture_output=True, check=True)
    for experiment, other in zip(experiments, json.loads(printed.stdout), strict=True):
        probe = compute_probe(experiment)
        assert "scores" in probe.numbers and not probe.differences(probe.model_validate(other)), experiment.title


TEMPORARY = """
def from_a_temporary_file():
    with tempfile.TemporaryDirectory() as folder:
        torch.save(torch.tensor(2.0), path := os.path.join(folder, "scale.pt"))
        return torch.load(path)
"""


@pytest.mark.parametrize(
    ("source", "processes"),
    [
        (scaled_by("from_a_temporary_file()", "import os, tempfile") + TEMPORARY, 1),
        (
            PLUGIN.replace("batch.pair)}", "batch.pair) * (1 + numpy.random.default_rng().random())}") + "import numpy",
            1,
        ),
        (PLUGIN, 2),
    ],
    ids=["temporary files", "draws without a seed", "two ranks"],
)
def test_no_false_alarm_after_an_edit_of_comments(toy, source, processes, quick_confirmation):
    write("methods/mine.py", source)
    ((_, record),) = train("mine", toy, processes=processes)
    assert record["probe"]["numbers"]["scores"] and record["reads"] == {}
    write("methods/mine.py", f"# a comment\n{source}")
    whole = plan("mine", toy, seeds=2, processes=processes)
    (item,) = whole.experiments
    assert item.pending() == [1]
    if processes == 1:
        announce(whole, item), run_seed(item.job(1), TrialResources())
        assert [row["n"] for row in table_rows()] == [2]


UNTOUCHED = """
import os, pathlib, pickle, sys, torch, transformers, safetensors.torch
from PIL import Image

def python():
    functions = os.path.exists, pathlib.Path.exists, os.environ.__class__.__getitem__, torch.save, safetensors.safe_open
    return functions, Image.MAX_IMAGE_PIXELS, dict(os.environ), transformers.logging.get_verbosity()

import torch._dynamo
before, hooks = python(), []
sys.addaudithook(lambda event, _: event == "sys.addaudithook" and hooks.append(event))
import czsl_bench
czsl_bench.load("mine").scores("val")
assert not hooks and pickle.dumps(os.path.exists)
assert python() == before, [pair for pair in zip(python(), before) if pair[0] != pair[1]]
"""


def test_loading_a_run_leaves_the_callers_python_as_it_was(toy, clip):
    write("methods/mine.py", PLUGIN)
    train("mine", toy, clip)
    done = subprocess.run([sys.executable, "-c", UNTOUCHED], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
