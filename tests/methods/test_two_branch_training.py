"""Training of the methods with an attribute branch and an object branch: Visual Product, CANet, IVR, ADE and CoT."""

import functools
from collections import Counter

import torch
from torch import distributed, nn
from torch.utils._pytree import tree_map_only

from czsl_bench.api import Needs
from czsl_bench.config.precedence import UserSettings
from czsl_bench.launch.ranks import launch
from czsl_bench.layers import batch_mean
from czsl_bench.model import checkpoints
from czsl_bench.plugins import registry
from czsl_bench.runtime.rank import TrialResources
from czsl_bench.training.sampler import Sampler, batch_shards
from support import PLUGIN, plan, toy_tasks, train, write

METHODS = ["ade", "canet", "cot", "ivr", "visprod"]
LAST_EPOCH = 1000


def model_and_batch(name):
    task = toy_tasks(registry.methods()[name][0], UserSettings.load(), "shapes")[0]
    model = task.build()
    model.method.start_epoch(LAST_EPOCH)
    return model, task.batch(0, 7)


def test_the_methods_learn_shapes():
    few = {"protocol.views": 0, "protocol.image_size": 48, "train.epochs": 4, "train.eval_every": 4}
    few |= {"train.batch_size": 32, "methods.cot.method.mix_after": 3, "methods.ade.train.epochs": 2}
    aucs = {
        record["method"]: record["metrics"]["val"]["auc@1"] for _, record in train(",".join(METHODS), "shapes", few)
    }
    assert aucs.keys() == set(METHODS) and min(aucs.values()) > 20, aucs


def compare_ranks(path, resources):
    """Runs on each of two ranks, which get three and four of the seven samples."""
    rank = distributed.get_rank()
    places, weight, _ = batch_shards(7, 7, rank, 2)[0]
    for model, batch, expected in torch.load(path, weights_only=False):
        wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        (weight * sum(wrapped(tree_map_only(torch.Tensor, lambda rows: rows[places], batch)).values())).backward()
        gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
        torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=1e-4)

    values = torch.arange(7.0)[places].requires_grad_()
    mean = batch_mean(values, values > 3)  # the first rank has none of them
    mean.backward()
    assert mean == 5 and torch.allclose(values.grad, (values > 3) * 2 / 3)


def test_two_ranks_give_the_gradient_of_one(tmp_path):
    """In eval mode, which takes BatchNorm's batch statistics and dropout away."""
    cases = []
    for name in METHODS:
        model, batch = model_and_batch(name)
        if name == "ivr":
            batch = batch._replace(same_attr=batch.same_attr._replace(found=torch.arange(7) > 1))
        parameters = dict(model.eval().named_parameters())
        gradients = torch.autograd.grad(sum(model(batch).values()), parameters.values())
        cases.append((model, batch, dict(zip(parameters, gradients, strict=True))))
    torch.save(cases, tmp_path / "cases")
    assert launch(functools.partial(compare_ranks, tmp_path / "cases"), repr, TrialResources(2)) is None


def test_a_rare_partner_is_drawn_by_the_inverse_square_of_its_pairs_images():
    counts = {(0, 0): 400, (1, 0): 1, (2, 0): 2, (4, 0): 5, (1, 1): 3}
    pairs = torch.tensor([pair for pair, count in counts.items() for _ in range(count)])
    pairs = pairs[torch.randperm(len(pairs), generator=torch.Generator().manual_seed(0))]
    sampler, drawn = Sampler(pairs, 0, 0, Needs(rare_partner=True)), Counter()
    for epoch in range(50):
        main, partner = sampler.epoch(epoch).roles
        own, other = pairs[main.images], pairs[partner.images]
        assert torch.equal(partner.found, own[:, 1] == 0) and torch.equal(own[:, 1], other[:, 1])
        assert torch.equal(own[:, 0] != other[:, 0], partner.found)
        assert torch.equal(main.images == partner.images, ~partner.found)
        drawn.update(partner.images[own[:, 0] == 0].tolist())
    assert len(drawn) == 8
    for image, times in drawn.items():
        chance = counts[tuple(pairs[image].tolist())] ** -2 / (1 + 1 / 2 + 1 / 5)
        assert abs(times - 20_000 * chance) < 4 * (20_000 * chance) ** 0.5


def test_an_option_may_score_the_embeddings_anew(toy):
    turned = """
    def score(self, images, pairs):
        return -images @ pairs.T

    def options(self):
        return [-2, 1]

    def score_option(self, images, pairs, option):
        return option * images @ pairs.T
"""
    write("methods/upright.py", PLUGIN)
    write("methods/turned.py", PLUGIN + turned)
    once = {"train.epochs": 6, "train.eval_every": 6, "train.lr": 0.03}
    (_, upright), (_, turned) = train("upright,turned", toy, once)
    assert (turned["option"], turned["metrics"]) == (1, upright["metrics"])


def test_cot_stops_a_fine_tuned_backbone_in_its_late_phase(toy):
    def weights(epochs):
        settings = {"protocol.finetune": True, "protocol.views": 0, "method.mix_after": 1, "train.backbone_lr": 1e-3}
        ((folder, _),) = train("cot", toy, {**settings, "train.epochs": epochs, "train.eval_every": epochs})
        return checkpoints.load_model(folder.model)[0]

    early, late = weights(1), weights(2)
    start = plan("cot", toy, {"protocol.finetune": True, "protocol.views": 0}).experiments[0].experiment.model_spec
    first, head = "backbone.network.form.0.weight", "method.obj_expert.weight"
    assert not torch.equal(start.build(0, torch.device("cpu")).state_dict()[first], early[first])
    assert torch.equal(early[first], late[first]) and not torch.equal(early[head], late[head])


def test_the_methods_run_on_the_smallest_images_in_the_open_world(toy):
    settings = {"protocol.views": 0, "protocol.image_size": 8, "protocol.world": "open", "train.epochs": 1}
    assert {each.entry.name for each in plan("all", toy, settings).experiments} >= set(METHODS)
    results = train(",".join(METHODS), toy, {**settings, "methods.cot.method.mix_after": 0})
    assert [record.get("error") for _, record in results] == [None] * 5
