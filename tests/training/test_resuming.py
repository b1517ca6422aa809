"""A resumed seed equals an unbroken one, whatever state its method keeps."""

import json
from pathlib import Path

import pytest

from czsl_bench.experiments.job import Job
from czsl_bench.launch.jobs import run_seed
from czsl_bench.model import checkpoints
from czsl_bench.runtime.rank import Rank, TrialResources
from czsl_bench.sweeps.banking import fill_banks
from czsl_bench.training.trainer import Callback, Trainer
from support import BUILT_IN, PLUGIN, banked, needs_linux, plan, train, write

EPOCHS = {"train.epochs": 3}
HEAD = """import collections, itertools, random, numpy
STEPS, SEEN = 0, []

class Meter:
    def __init__(self):
        self.total = 0.0
"""
# Each case has what __init__ adds, what each step does, and the weight that this gives the loss.
SAVED = {
    "tensor": (
        "self.s = task.seen_counts * 0.0",
        "self.s.index_add_(0, batch.pair, scores[:, 0].detach())",
        "self.s[0]",
    ),
    "number": ("self.s = 0", "self.s += 1", "self.s"),
    "buffer": ("self.register_buffer('s', torch.zeros(()), persistent=False)", "self.s.data += 1", "self.s"),
    "late attribute": ("pass", "self.s = getattr(self, 's', ()) + (numpy.float32(1),)", "sum(self.s)"),
    "queue": ("self.s = collections.deque(maxlen=5)", "self.s.append(scores.detach().mean())", "sum(self.s)"),
    "counts": ("self.s = collections.defaultdict(int)", "self.s[int(batch.pair[0]) % 2] += 1", "self.s[0]"),
    "shared array": ("self.s = self.t = numpy.zeros(2)", "self.s += 1", "self.t[0]"),
    "helper": ("self.s = Meter()", "self.s.total += 1", "self.s.total"),
    "generators": (
        "self.s = torch.Generator(); self.t = numpy.random.default_rng(0); self.u = random.Random(0)",
        "pass",
        "torch.rand((), generator=self.s) + self.t.random() + self.u.random()",
    ),
    "module": (
        "global STEPS; STEPS = 0; SEEN.clear()",
        "global STEPS; STEPS += 1; SEEN.append(1)",
        "STEPS + len(SEEN)",
    ),
    "class": ("Sum.steps = 0", "Sum.steps += 1", "Sum.steps"),
    "frozen": ("self.s = 0", "self.s += 1; self.s == 2 and self.objs.requires_grad_(False)", "1"),
}
UNSAVEABLE = {
    "generator function": ("self.s = (step for step in itertools.count())", "pass", "next(self.s)"),
    "late helper": ("pass", "self.s = getattr(self, 's', Meter()); self.s.total += 1", "self.s.total"),
}


def stateful(built, stepped, weight):
    source = PLUGIN.replace("        self.image = ", f"        {built}\n        self.image = ")
    source = source.replace(
        '        return {"ce": ', f'        {stepped}\n        return {{"ce": (2 + ({weight}) % 1.7) * '
    )
    write("methods/mine.py", HEAD + source)


class SaveFirstEpoch(Callback):
    def __init__(self, path):
        self.path = path

    def on_epoch_end(self, trainer):
        if len(trainer.history.epochs) == 1:
            trainer.save(self.path)
            trainer.total_epochs = 1


def first_epoch(experiment, folder, resources):
    with Trainer(experiment, 0, Rank(resources)) as trainer:
        trainer.fit([SaveFirstEpoch(folder.checkpoint)] if trainer.rank.index == 0 else [])


def unbroken_and_resumed(toy):
    ((_, unbroken),) = train("mine", toy, EPOCHS | {"paths.runs": "unbroken"})
    experiment, folder = banked("mine", toy, EPOCHS)
    first_epoch(experiment, folder, TrialResources())
    assert run_seed(Job(experiment, 0, folder), TrialResources()).get("error") is None
    return unbroken, json.loads(folder.result.read_text())


@pytest.mark.parametrize("case", SAVED)
def test_state_outside_the_state_dict_is_saved(toy, case):
    stateful(*SAVED[case])
    unbroken, resumed = unbroken_and_resumed(toy)
    assert resumed["resumed"] == [1] and not resumed["notes"]
    assert (resumed["val_curve"], resumed["weights"]) == (unbroken["val_curve"], unbroken["weights"])


@pytest.mark.parametrize("case", UNSAVEABLE)
def test_a_seed_with_state_that_cannot_be_saved_starts_again_and_says_why(toy, case):
    stateful(*UNSAVEABLE[case])
    unbroken, resumed = unbroken_and_resumed(toy)
    assert resumed["resumed"] == [] and "a checkpoint cannot hold self.s" in resumed["notes"][0]
    assert resumed["val_curve"] == unbroken["val_curve"]


@needs_linux
def test_a_seed_whose_ranks_have_different_state_starts_again(toy):
    stateful(*SAVED["tensor"])
    method = write("methods/mine.py", Path("methods/mine.py").read_text() + STOPS_ONCE)
    ((_, failure),) = train(method.stem, toy, EPOCHS | {"train.checkpoint_every": 1}, processes=2)
    assert "stopped" in failure["error"]
    write("go on", "")
    ((_, record),) = train(method.stem, toy, EPOCHS, processes=2)
    assert record["resumed"] == [] and "each rank had its own value of self.s" in record["notes"][0]


STOPS_ONCE = """
    def start_epoch(self, epoch):
        if epoch == 1 and not __import__("os").path.exists("go on"):
            raise RuntimeError("stopped")
"""


def test_every_built_in_method_can_resume(toy, clip):
    whole = plan(",".join(sorted(set(BUILT_IN) - {"zero-shot"})), toy, clip | {"train.batch_size": 64})
    fill_banks(whole.workspace, [item.experiment for item in whole.experiments], lambda *_: None)
    for item in whole.experiments:
        first_epoch(item.experiment, item.folders[0], TrialResources())
        assert checkpoints.load_notes(item.folders[0].checkpoint)["unsaveable"] == [], item.entry.name


@pytest.mark.parametrize("with_tower", [False, True])
@pytest.mark.parametrize(
    ("built", "stepped", "added", "named"),
    [
        ("self.s = torch.zeros(16)", "self.s += 30 * torch.arange(16.0).sin()", "self.s", "such as s"),
        ("pass", "self.s = self.attrs.detach()[0]", "self.s", "cannot score"),
        ("self.register_buffer('s', torch.zeros(0))", "self.s = torch.zeros(len(self.s) + 1)", "0", "do not fit"),
    ],
)
def test_a_model_that_cannot_be_rebuilt_fails_at_its_first_evaluation(toy, built, stepped, added, named, with_tower):
    source = PLUGIN.replace("        self.image = ", f"        {built}\n        self.image = ")
    source = source.replace("        scores = ", f"        {stepped}\n        scores = ")
    source = source.replace("self.image(x)", f"self.image(x) + {added}")
    if with_tower:
        source = source.replace("self.image(x)", "self.image(self.image_tower(x)['pooled'])")
        source = "from czsl_bench.api import Needs\n" + source + "\n    needs = Needs(image_tower=True)\n"
    write("methods/mine.py", source + STOPS_ONCE)
    ((_, failure),) = train("mine", toy, EPOCHS)
    assert named in failure["error"] and "register_buffer" in failure["error"]
