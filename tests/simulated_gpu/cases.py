"""What runs on the simulated GPU. tests/gpu/test_simulated.py starts it, with the device installed."""

import json

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from czsl_bench.errors import Unsupported
from czsl_bench.experiments.job import Job
from czsl_bench.features.backbones.base import Backbone
from czsl_bench.launch.jobs import run_seed
from czsl_bench.launch.process import prepared_process
from czsl_bench.runtime.rank import Rank, TrialResources
from czsl_bench.training.resuming import resume
from czsl_bench.training.trainer import Trainer
from simulated_gpu import device
from support import BUILT_IN, PLUGIN, TOY, Interrupt, banked, invoke, plan, records, sets, write

ON_GPU = TrialResources(gpus=1.0)


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    return {"paths.cache": str(tmp_path_factory.mktemp("cache")), "train.batch_size": 45, "train.eval_every": 9}


def outcome_of(experiment, folder):
    outcome = run_seed(Job(experiment, 0, folder), ON_GPU)
    return outcome.get("error") or json.loads(folder.result.read_text())


def test_doctor_compares_the_gpu_with_the_cpu():
    """It comes first, as it forks, which a process with a GPU cannot do after a backward pass."""
    found = {finding["subject"]: finding["found"] for finding in json.loads(invoke("doctor", "--json").stdout)}
    assert found["GPU 0"].startswith(f"{device.NAME}, 24") and "its losses match the CPU's" in found["a seed on GPU 0"]


@pytest.mark.parametrize(("precision", "world", "epochs"), [("fp16", "closed", 1), ("bf16", "open", 2)])
@pytest.mark.parametrize("method", BUILT_IN)
def test_a_method_finishes_a_seed(toy, method, precision, world, epochs, quick, request):
    settings = quick | {"train.precision": precision, "protocol.world": world, "train.epochs": epochs}
    try:
        experiment, folder = banked(method, toy, settings)
    except Unsupported:
        experiment, folder = banked(method, toy, settings | request.getfixturevalue("clip"))
    record = outcome_of(experiment, folder)
    assert isinstance(record, dict), record
    assert record["hardware"]["device"] == device.NAME and not record["notes"] and record["inference"]["flops"]


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ("self.attrs[0, :2] + torch.ones(2)", "cuda:0 and cpu"),
        ("F.binary_cross_entropy(self.attrs.sigmoid(), self.attrs.sigmoid())", "unsafe to autocast"),
    ],
)
def test_a_planted_fault_is_caught(toy, quick, step, error):
    forward = "    def forward(self, batch):\n"
    write("methods/planted.py", PLUGIN.replace(forward, f"{forward}        {step}\n"))
    assert error in outcome_of(*banked("planted", toy, quick | {"train.precision": "fp16"}))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_finetuning(toy, quick, precision):
    settings = {"protocol.views": "fresh", "protocol.finetune": True, "train.precision": precision}
    assert outcome_of(*banked("compcos", toy, quick | settings))["marks"]["backbone_trained"] == 1


@pytest.mark.parametrize(("method", "precision"), [("compcos", "fp16"), ("oadis", "bf16")])
def test_a_resumed_seed_gives_identical_results(toy, quick, method, precision):
    experiment, folder = banked(method, toy, quick | {"train.epochs": 3, "train.precision": precision})

    def fit(*callbacks, resuming=False):
        with prepared_process(ON_GPU), Trainer(experiment, 0, Rank(ON_GPU, precision)) as trainer:
            if resuming:
                resume(trainer, folder.checkpoint)
            trainer.fit(callbacks)
        return trainer.history.epochs

    assert len(fit(Interrupt(2, folder.checkpoint))) == 2
    assert fit(resuming=True) == fit()


def test_each_seed_starts_with_an_empty_cache_and_a_peak_of_its_own(toy, quick):
    job = banked("compcos", toy, quick)
    device.calls.clear()
    outcome_of(*job)
    assert device.calls == ["empty_cache", "reset_peak_memory_stats"]


@pytest.fixture
def backbone_passes(monkeypatch):
    """Each one's device, and whether convolutions could use TF32."""
    passes, call = [], Backbone.__call__

    def noted(backbone, pixels, *more):
        passes.append((pixels.device.type, torch.backends.cudnn.allow_tf32))
        return call(backbone, pixels, *more)

    monkeypatch.setattr(Backbone, "__call__", noted)
    return passes


def test_train_predict_and_rescore_use_the_gpu_without_tf32(toy, backbone_passes):
    invoke("train", "--method", "compcos", "--dataset", toy, *sets(TOY))
    assert records()["compcos", 0]["hardware"]["device"] == device.NAME
    assert {exact for kind, exact in backbone_passes if kind == "cuda"} == {False}
    assert records()["compcos", 0]["probe"] and plan("compcos", toy).experiments[0].pending() == []  # no false alarm
    backbone_passes.clear()
    found = json.loads(invoke("predict", "compcos", next(toy.parent.rglob("*.png")), "--json").stdout)
    assert found and [each for each in backbone_passes if each[0] == "cuda"] == [("cuda", False)]
    invoke("rescore", "compcos")
    assert {row["world"] for row in json.loads(invoke("table", "--format", "json").stdout)} == {"closed", "open"}


def test_train_on_the_cpu_leaves_the_gpu_alone_and_gives_its_results(toy, backbone_passes, monkeypatch):
    monkeypatch.setattr(F, "dropout", lambda x, *_, **__: x)  # each device has a kernel of its own
    losses = {}
    for where in (["--cpu"], []):
        folders = {"paths.runs": f"runs{len(where)}", "paths.cache": f"cache{len(where)}"}
        invoke("train", "--method", "compcos", "--dataset", toy, *where, *sets(TOY | folders))
        record = records(folders["paths.runs"])["compcos", 0]
        losses[record["hardware"]["device"]] = [sum(entry["losses"].values()) for entry in record["val_curve"]]
        assert ("cuda" in dict(backbone_passes)) == (not where)
    np.testing.assert_allclose(losses[device.NAME], losses["cpu"], 2e-3)
