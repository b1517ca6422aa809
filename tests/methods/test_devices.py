"""What every registered method must do to keep a GPU busy, and to give the same figures on any number of threads."""

import pytest
import torch

from czsl_bench.config.precedence import UserSettings
from czsl_bench.conformance import toy_task
from czsl_bench.plugins import registry
from host_reads import host_reads
from support import BUILT_IN, toy_tasks

# Settings that take other paths through a step than those of the `shapes` preset.
VARIANTS = [
    ("oadis", {"method.composer": "object-conditioned", "method.hallucinated_weight": 0}),
    ("attrop", {"method.inverse_weight": 1}),
    ("symnet", {"method.attr_input": "words"}),
    ("compcos", {"method.thresholds": 0}),
    ("graphemb", {"method.image_embedder": "identity"}),
    ("ivr", {"method.normalize_along": "pairs"}),
    ("cot", {"method.mix_after": 0}),
    ("ade", {"method.transport_weight": 0}),  # its exact transport is solved on the host
]
CASES = [*((name, {}) for name in BUILT_IN if name != "ade"), *VARIANTS]
every_case = pytest.mark.parametrize(("name", "settings"), CASES, ids=[f"{n}{'-variant' * bool(s)}" for n, s in CASES])


def tasks_of(name, settings, preset="shapes"):
    return toy_tasks(registry.methods()[name][0], UserSettings.load(settings), preset)


@every_case
def test_no_step_or_block_waits_for_the_device(name, settings):
    for epoch, task in enumerate(tasks_of(name, settings)):  # the open world's steps change after the first epoch
        assert not (waits := host_reads(task, epoch)), "\n".join(map(str, waits))


@every_case
def test_a_step_is_one_graph(name, settings):
    """Variants in the closed world, the rest in the open one."""
    task = tasks_of(name, settings)[0 if settings else 1]
    model, batch = task.build(), task.batch(0)
    if not model.trains:
        pytest.skip("it has no step")
    torch.compiler.reset()
    model.train().method.start_epoch(1)
    losses = []
    for step in (torch.compile(model, fullgraph=True, backend="eager"), model):
        for module in model.modules():  # a CPU's shortcut may draw its dropout in another shape
            if isinstance(module, torch.nn.Dropout):
                module.p = 0
        torch.manual_seed(0)
        losses.append(step(batch))
        sum(losses[-1].values()).backward()
    torch.testing.assert_close(*losses, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", BUILT_IN)
def test_two_threads_give_the_losses_of_one_at_real_widths(name, monkeypatch):
    if tasks_of(name, {})[0].model_spec.needs.text:
        pytest.skip("its widths are those of a text tower")
    monkeypatch.setattr(toy_task, "WORD_WIDTH", 300)
    monkeypatch.setattr(toy_task, "FEATURE_DIM", 512)
    task = tasks_of(name, {"method.negatives": 16} if name == "tmn" else {}, "mit-states")[0]
    results = []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            model = task.build().train()
            for parameter in model.parameters():  # an identity needs no pivot
                parameter.data += 0.01 * torch.randn_like(parameter) * parameter.requires_grad
            model.method.start_epoch(1)
            losses = model(task.batch(0, 8))
            sum(losses.values()).backward()
            results.append((losses, torch.stack([p.grad.norm() for p in model.parameters() if p.grad is not None])))
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(results[1][0], results[0][0], rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(results[1][1], results[0][1], rtol=1e-2, atol=1e-4 * float(results[0][1].max()))
