"""GPU machines, as torch and nvidia-smi would describe them."""

import json
import os
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch.nn import functional as F

from czsl_bench.cli.main import cli
from czsl_bench.doctor import tiny_seed
from czsl_bench.errors import UserError
from czsl_bench.launch import gpus
from czsl_bench.launch.process import prepared_process
from czsl_bench.launch.resources import Node, ResourceOptions, base_request, gpu_share
from czsl_bench.runtime.rank import TrialResources
from czsl_bench.sweeps.banking import fill_banks
from czsl_bench.training.repeatability import repeat_attention
from support import PLUGIN, TOY, invoke, plan, records, sets, train, write

TOO_OLD = "CUDA initialization: The NVIDIA driver on your system is too old (found version 12040). (Triggered at x)"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def describe(driver="580.65", mode="Default", cuda="13.0", works=True, capability=(8, 9), warning=TOO_OLD):
        def is_available():
            if not works and cuda:
                warnings.warn(warning, stacklevel=1)
            return works

        if driver:
            write(tmp_path / "bin/nvidia-smi", f"#!/bin/sh\necho 'GPU-ab, {driver}, {mode}'\n").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path / "bin"))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
        gpu = SimpleNamespace(name="L4", total_memory=24 * 10**9, uuid="ab", major=capability[0], minor=capability[1])
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: os.environ["CUDA_VISIBLE_DEVICES"] and is_available())
        monkeypatch.setattr(torch.cuda, "device_count", lambda: int(bool(cuda and os.environ["CUDA_VISIBLE_DEVICES"])))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "sm_90a", "compute_120"])
        forget()

    def forget():
        gpus.survey.cache_clear()
        gpus.usable.cache_clear()

    yield describe
    forget()


@pytest.mark.parametrize(
    ("described", "fault", "fix"),
    [
        ({"driver": "550.54", "works": False}, "550.54, is too old for torch's CUDA 13.0", "built for CUDA 12.x"),
        ({"driver": None, "works": False}, "driver is too old", "built for CUDA 12.x"),
        ({"driver": "470.1", "works": False}, "too old", "Update the driver"),
        ({"cuda": None, "works": False}, "has no CUDA", "built for CUDA 13.x"),
        ({"works": False, "warning": "Error 802: system not yet initialized"}, "Error 802", "nvidia-smi"),
        ({"capability": (7, 0)}, "no kernels for the L4 (sm_70)", "Install one that has"),
        ({"capability": (10, 0)}, "no kernels", "Install one that has"),
    ],
)
def test_a_gpu_that_torch_cannot_use_has_a_cause_and_a_fix(machine, described, fault, fix):
    machine(**described)
    assert fault in gpus.survey().fault and fix in gpus.survey().fix
    assert Node.local().gpus == 0


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (9, 0), (12, 1), (13, 0)])
def test_a_gpu_that_torch_has_kernels_for_is_used(machine, capability):
    machine(capability=capability)
    assert (Node.local().gpus, Node.local().gpu_memory) == (1, 24e9)


def test_with_an_old_driver_the_cpu_trains_and_says_why(machine, toy):
    machine(driver="550.54", works=False)
    arguments = ["--method", "compcos", "--dataset", toy, *sets(TOY)]
    planned = invoke("run", "--dry-run", *arguments)
    assert "and 0 GPUs" in planned.stdout and "CUDA 12.x" in " ".join(planned.stderr.split())
    invoke("train", *arguments)
    assert records()["compcos", 0]["hardware"]["device"] == "cpu"


def test_an_exclusive_gpu_is_not_shared(machine):
    def share():
        return gpu_share(ResourceOptions(), [Node(16, 0, 1e11).with_gpus(gpus.usable())], 10**8, False, 5)

    machine()
    assert share() < 1
    machine(mode="Exclusive_Process")
    assert share() == 1
    with pytest.raises(UserError, match="cannot be shared"):
        base_request(ResourceOptions(gpus_per_trial=0.5), [Node.local()])


@pytest.mark.parametrize("line", [["train", "--cpu"], ["run", "--dry-run", "--gpus-per-trial", 0], ["check"]])
def test_work_on_the_cpu_sees_no_gpu(toy, line, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    look = f"open({str(tmp_path / 'seen')!r}, 'a').write(repr(os.environ['CUDA_VISIBLE_DEVICES']))"
    forward = "    def forward(self, batch):\n"
    write("methods/looks.py", f"import os\n{look}\n" + PLUGIN.replace(forward, f"{forward}        {look}\n"))
    invoke(*line, *(["looks"] if line == ["check"] else ["--method", "looks", "--dataset", toy, *sets(TOY)]))
    assert set(Path("seen").read_text()) == {"'"}
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0"


def test_a_child_builds_the_same_bank(toy):
    banks, shown = [], []
    for apart in (False, True):
        planned = plan("compcos", toy, {"paths.cache": f"cache-{apart}"})
        experiment = planned.experiments[0].experiment
        fill_banks(planned.workspace, [experiment], lambda *progress: shown.append(progress), in_child=apart)
        banks.append(experiment.banks["train"].open("pooled").take(np.arange(90)))
    np.testing.assert_array_equal(*banks)
    assert shown.count(("toy train", 90, 90)) == 2


def test_attention_alone_runs_backward_in_the_strict_mode():
    strict, x = {}, torch.randn(1, 2, 5, 8, requires_grad=True)

    def note(name):
        return lambda *_: strict.update({name: not torch.is_deterministic_algorithms_warn_only_enabled()})

    with prepared_process(TrialResources()):
        before = x * 2
        attended = F.scaled_dot_product_attention(before, before, before)
        loss = attended.square().sum()
        assert not repeat_attention(before.sum()) and repeat_attention(loss)
        for name, tensor in {"before": before, "attention": attended, "after": loss}.items():
            tensor.grad_fn.register_prehook(note(name))
        loss.backward()
    assert strict == {"before": False, "attention": True, "after": False}


def test_an_operation_that_cannot_repeat_is_named_in_the_record(toy):
    forward = "    def forward(self, batch):\n"
    step = "        torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))\n"
    write("methods/puts.py", PLUGIN.replace(forward, forward + step))
    ((_, record),) = train("puts", toy)
    assert record["notes"] == ["torch has no deterministic kernel for put_, so this seed may not repeat exactly."]


def test_doctor_gives_each_finding_its_fix(machine):
    machine(driver="550.54", works=False)
    write("data/glove/glove.6B.300d.txt", "")
    write("bench.toml", "train.lr = 1e30")  # which the tiny seed must not take
    result = CliRunner().invoke(cli, ["doctor", "--json"], catch_exceptions=False)
    found = {finding["subject"]: finding for finding in json.loads(result.stdout)}
    assert result.exit_code == 1 and [subject for subject in found if found[subject]["fault"]] == ["GPUs"]
    assert "CUDA 12.x" in found["GPUs"]["cure"] and "550.54" in found["torch"]["found"]
    assert found["dataset cgqa"]["cure"] == "czsl-bench data fetch cgqa" and not found["vectors glove"]["cure"]
    assert found["a seed on CPU"]["found"].startswith("trained")
    assert not Path("runs").exists()


@pytest.mark.parametrize(("losses", "fault"), [((2.001, 1.0), False), ((2.0, 1.01), True)])
def test_doctor_faults_a_gpu_whose_losses_are_not_the_cpus(losses, fault):
    assert tiny_seed._compared("", tiny_seed._Outcome(losses), tiny_seed._Outcome((2.0, 1.0))).fault == fault
