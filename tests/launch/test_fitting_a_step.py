"""The estimate against a real step, and what is done for a step that is too large."""

import re

import pytest
import torch

from czsl_bench.errors import UserError
from czsl_bench.launch import memory, tensor_tracker
from czsl_bench.launch.memory import Room, estimate_memory
from czsl_bench.launch.resources import Node, ResourceOptions
from czsl_bench.model.made_up import made_up_batch
from czsl_bench.sweeps.runner import requests_for
from support import PLUGIN, plan, write

# Each of the 16 images makes two tensors of 10 MB.
FORWARD = "    def forward(self, batch):\n"
STEP = "        kept = F.linear(self.attrs[0, :1].expand(len(batch.x), 2_500, 1), torch.ones(1000, 1)).exp()\n"


def large(toy, **settings):
    write("methods/large.py", PLUGIN.replace(FORWARD, FORWARD + STEP))
    return plan("large", toy, {f"train.{key}": value for key, value in settings.items()})


def test_the_estimate_follows_the_precision_and_the_micro_batch(toy):
    def estimate(**settings):
        return estimate_memory(large(toy, **settings).experiments[0].experiment.model_spec, 1, Room(1e12)).memory

    whole = estimate()
    assert whole == pytest.approx(1.2 * 2 * 16 * 10e6, rel=0.01)
    assert estimate(precision="bf16") == pytest.approx(whole / 2, rel=0.01)
    assert estimate(micro_batch=4) == pytest.approx(whole / 4, rel=0.01)


def test_a_refusal_names_the_micro_batch_that_fits(toy):
    small_gpu = [Node(2, 1, 1e10, 1.15e9)]
    with pytest.raises(UserError, match=r"needs about 384.0 MB of GPU memory.*can have 150.0 MB") as refusal:
        requests_for(large(toy), ResourceOptions(), small_gpu)
    named = int(re.search(r"train.micro_batch to (\d+)", str(refusal.value))[1])
    assert named == 4 and requests_for(large(toy, micro_batch=named), ResourceOptions(), small_gpu)


def test_skipping_the_arithmetic_leaves_the_peak_as_it_is(toy, clip, monkeypatch):
    spec = plan("troika", toy, clip).experiments[0].experiment.model_spec
    model, peaks = spec.build(0, torch.device("cpu")).train(), []

    def step():
        sum(model(made_up_batch(spec, 16)).values()).backward()

    step()
    for least in (10**12, 2000):
        monkeypatch.setattr(tensor_tracker, "_LARGE", least)
        peaks.append(tensor_tracker.TensorTracker(10**10).peak_of(step))
    assert peaks[1] == pytest.approx(peaks[0], rel=0.02)


def test_checkpointing_is_taken_before_a_refusal_and_keeps_the_experiment(toy, clip):
    planned = plan("troika", toy, clip).experiments[0]
    identity = planned.experiment.run.identity()
    planned.fit_into(Room(1e12))
    assert not planned.memory_estimate.savings
    planned.fit_into(Room(room := planned.memory_estimate.memory - 1))
    assert planned.memory_estimate.memory <= room and planned.job(0).savings["gradient_checkpointing"]
    saving = planned.experiment.with_memory_savings(planned.job(0).savings)
    assert saving.run.settings.train["gradient_checkpointing"] and saving.run.identity() == identity


@pytest.mark.parametrize(("method", "ways"), [("troika", 2), ("caila", 2), ("csp", 3), ("coop", 3)])
def test_the_savings_leave_the_gradient_as_it_is(toy, clip, method, ways, monkeypatch):
    monkeypatch.setattr(memory, "_SMALL_CHUNK", 8)
    spec, gradients = plan(method, toy, clip).experiments[0].experiment.model_spec, []
    for savings in memory._savings(spec):
        model = spec.with_memory_savings(savings).build(0, torch.device("cpu")).train()
        sum(model(made_up_batch(spec, 16)).values()).backward()
        gradients.append([parameter.grad for parameter in model.parameters() if parameter.requires_grad])
    assert len(gradients) == ways
    torch.testing.assert_close(gradients[1:], gradients[:1] * (ways - 1), rtol=1e-4, atol=1e-4)


def test_kept_activations_are_sized_by_the_gpu_and_not_by_the_host(toy, clip, monkeypatch):
    spec = plan("csp", toy, clip).experiments[0].experiment.model_spec

    def estimate(host, gpu):
        monkeypatch.setattr("czsl_bench.features.backbones.text_tower.usable_memory", lambda: host)
        return estimate_memory(spec, 1, Room(1e12, gpu)).memory

    assert estimate(10**3, 10**10) == estimate(10**12, 10**10) != estimate(10**12, 10**3)
