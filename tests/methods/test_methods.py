"""Losses, gradients and scores against their literal forms, in float64."""

import copy
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import literal
from czsl_bench import layers
from czsl_bench.api import Batch, Needs, Partner, Task
from czsl_bench.layers.grouped import _tiled_product
from czsl_bench.plugins import registry
from czsl_bench.plugins.plugin import Plugin
from czsl_bench.training.sampler import Sampler
from support import BUILT_IN, check_faults

ALL = torch.cartesian_prod(torch.arange(4), torch.arange(5))
IS_SEEN = (ALL.sum(1) % 3 != 0) & ((ALL[:, 1] < 4) | (ALL[:, 0] == 0))  # the last object has one attribute
SEEN = ALL[IS_SEEN]
OADIS = {"channels": 12, "channel_dropout": 0, "word_dropout": 0, "difference_sharpness": 7, "obj_weight": 0.3}
CASES = [
    *(
        ("oadis", {**OADIS, "composer": kind})
        for kind in ("linear", "mlp", "object-conditioned", "object-conditioned-light")
    ),
    ("attrop", {"aux_weight": 2, "inverse_weight": 3, "commutativity_weight": 4}),
    ("labelembed-plus", {}),
    ("tmn", {"modules": 3, "module_width": 4, "negatives": 5}),
    *(
        ("symnet", {"attr_input": kind, "hidden": 9, "head_hidden": 8, "object_hidden": 5})
        for kind in ("words", "one-hot")
    ),
    ("compcos", {"dropout": 0, "hidden": 9}),
    *(("graphemb", {"dropout": 0, "hidden": 9, "image_embedder": kind}) for kind in ("identity", "linear")),
]


def build(name, config, world="closed"):
    torch.manual_seed(0)
    heldout = ALL[~IS_SEEN] if world == "open" else ALL[~IS_SEEN][1::2]
    words = torch.randn(9, 6, dtype=torch.float64)
    task = Task(
        tuple("abcd"), tuple("vwxyz"), words[:4], words[4:], SEEN, 1 + torch.arange(len(SEEN)), world, heldout, 7
    )
    kind = Plugin.read(registry.methods()[name][0]).load()
    method = kind(task, kind.Config(**config)).double()
    for parameter in method.parameters():  # away from zeros and identities, which hide mistakes
        parameter.data += 0.2 * torch.randn_like(parameter) * parameter.requires_grad
    return method


def batch_for(method, copies=4):
    rows = torch.arange(len(SEEN)).repeat(copies)
    epoch = Sampler(SEEN[rows], 0, 0, Needs(partners=True)).epoch(0)
    x = torch.randn(len(rows), 7, *((2, 3) if method.needs.maps else ()), dtype=torch.float64)
    main, *others = [(x[samples.images], *SEEN[rows[samples.images]].T) for samples in epoch.roles]
    partners = [Partner(*other, samples.found) for other, samples in zip(others, epoch.roles[1:], strict=True)]
    return Batch(*main, rows[epoch.roles[0].images], epoch.keys, *partners)


def assert_same_losses(method, fast, slow):
    assert fast.keys() == slow.keys()
    parameters = [parameter for parameter in method.parameters() if parameter.requires_grad]
    for name in fast:
        assert fast[name] > 0
        torch.testing.assert_close(fast[name], slow[name], rtol=1e-6, atol=1e-9, msg=name)
        ours, theirs = (
            torch.autograd.grad(loss[name], parameters, retain_graph=True, materialize_grads=True)
            for loss in (fast, slow)
        )
        torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("name", "config"), CASES)
def test_every_loss_and_its_gradient(name, config):
    method = build(name, config)
    batch = batch_for(method)
    assert_same_losses(method, method(batch), literal.LOSSES[name](method, batch))


def as_off_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    assert not layers.on_host(SEEN)


WITH_A_SHORTCUT = [case for case in CASES if case[0] in ("oadis", "attrop", "labelembed-plus", "tmn")]


@pytest.mark.parametrize("world", ["closed", "open"])
@pytest.mark.parametrize(("name", "config"), WITH_A_SHORTCUT)
def test_fixed_shapes_equal_the_shortcut_of_a_cpu(name, config, world, monkeypatch):
    method = build(name, config, world)
    batch = batch_for(method)
    if name == "tmn":  # so few that some pairs are not drawn
        batch = Batch(*(field[:2] for field in batch[:5]))
    assert name != "oadis" or not batch.same_obj.found.all()
    start = copy.deepcopy(method.state_dict())
    shortcut = method(batch)
    other = build(name, config, world)
    other.load_state_dict(start)
    as_off_the_cpu(monkeypatch)
    fixed = other(batch)
    torch.testing.assert_close(fixed, shortcut)
    torch.testing.assert_close(other.state_dict(), method.state_dict())  # BatchNorm's running statistics
    for loss in shortcut:
        ours, theirs = (
            torch.autograd.grad(losses[loss], list(one.parameters()), retain_graph=True, materialize_grads=True)
            for one, losses in ((other, fixed), (method, shortcut))
        )
        torch.testing.assert_close(ours, theirs)


@settings(max_examples=60)
@given(st.integers(1, 7).flatmap(lambda n: st.tuples(st.just(n), st.lists(st.integers(0, n - 1), min_size=1))))
def test_tiles_give_each_vector_its_own_matrix(case):
    torch.manual_seed(0)
    attr = torch.tensor(case[1])
    matrices, vectors = torch.randn(case[0], 3, 3), torch.randn(len(attr), 3)
    expected = torch.einsum("nij,nj->ni", matrices[attr], vectors)
    torch.testing.assert_close(_tiled_product(matrices, attr, vectors), expected)


@pytest.mark.parametrize(("name", "config"), CASES)
def test_scores(name, config):
    method = build(name, config, "open")
    x, pairs = batch_for(method).x[:3], torch.cat([SEEN, ALL[~IS_SEEN]])
    method(batch_for(method))  # moves BatchNorm's statistics
    method.eval()
    a, o = pairs.T

    def oadis():
        maps = method.encoder.norm(torch.einsum("bchw,ncij->bnhw", x, method.encoder.convolution.weight).flatten(2))
        return literal.cos(method.image_embedder(maps.relu().mean(2)), literal.oadis_composer(method, pairs))

    def symnet():
        plus, minus = (literal.symnet_moves(method, net, method.embedder(x)) for net in (method.add, method.remove))
        return (minus - plus).softmax(1)[:, a] * method.object_classifier(x).softmax(1)[:, o]

    def nearness(g):
        return -(method.image_embedder(x)[:, None] - g.relu()).norm(dim=2)

    expected = {
        "oadis": oadis,
        "symnet": symnet,
        "attrop": lambda: nearness(torch.einsum("pij,pj->pi", method.operators.matrices[a], method.objs[o])),
        "labelembed-plus": lambda: nearness(
            method.output[1](method.hidden.linear(literal.joined(method.words, pairs)).relu())
        ),
        "tmn": lambda: literal.tmn_scores(method, x.repeat_interleave(len(pairs), 0), pairs.repeat(3, 1)).view(3, -1),
        "compcos": lambda: literal.cos(
            method.image_embedder(x), method.composer.linear(literal.joined(method.words, pairs))
        ),
        "graphemb": lambda: method.image_embedder(x) @ literal.graphemb_nodes(method).T,
    }[name]()
    torch.testing.assert_close(method.score(method.embed_images(x), method.embed_pairs(pairs)), expected)


def feasibility_by_loops(words):
    seen, table = set(map(tuple, SEEN.tolist())), torch.zeros(4, 5, dtype=torch.float64)
    attrs, objs = literal.cos(words.attrs, words.attrs).detach(), literal.cos(words.objs, words.objs).detach()
    for a, o in set(itertools.product(range(4), range(5))) - seen:
        by_obj = max((objs[o, other] for attr, other in seen if attr == a), default=-1)
        table[a, o] = (by_obj + max((attrs[a, other] for other, obj in seen if obj == o), default=-1)) / 2
    return table.flatten()


@pytest.mark.parametrize(("epoch", "warmth"), [(0, None), (2, 0.5), (9, 1)])
def test_compcos_margins_in_the_open_world(epoch, warmth):
    method = build("compcos", {"dropout": 0, "hidden": 9, "margin": 0.7, "warmup_epochs": 4}, "open")
    batch = batch_for(method)
    method.start_epoch(epoch)
    expected = literal.compcos(method, batch)
    if warmth:
        cosines = literal.cos(method.image_embedder(batch.x), method.composer.linear(literal.joined(method.words, ALL)))
        lowered = cosines - 0.7 * warmth * feasibility_by_loops(method.words)
        expected = {"ce": literal.ce(20 * lowered, batch.attr * 5 + batch.obj)}
    assert_same_losses(method, method(batch), expected)


def test_compcos_thresholds_drop_only_infeasible_unseen_pairs():
    method = build("compcos", {}, "open")
    assert len(method.options()) > 3
    for threshold in method.options():
        dropped = method.apply_option(torch.zeros(1, len(ALL)), ALL, threshold)[0] == -1
        assert torch.equal(dropped, ~IS_SEEN & (feasibility_by_loops(method.words) < threshold))
    assert build("compcos", {}).options() == []


def test_compcos_applies_an_option_before_it_is_asked_for_any():
    method, trained = build("compcos", {}, "open"), build("compcos", {}, "open")
    trained.words.objs.data.copy_(trained.words.objs.flip(0))
    tables = []
    for _ in range(2):
        tables.append(method.apply_option(torch.zeros(1, len(ALL)), ALL, 0.2)[0] == -1)
        assert torch.equal(tables[-1], ~IS_SEEN & (feasibility_by_loops(method.words) < 0.2))
        method.load_state_dict(trained.state_dict())
    assert not torch.equal(*tables)


def test_feasibility_is_minus_one_with_no_companion():
    table = layers.feasibility(torch.eye(2), torch.eye(2), torch.tensor([[0, 0]]))
    assert table.tolist() == [[torch.inf, -0.5], [-0.5, -1]]


@pytest.mark.parametrize("fixed_shapes", [False, True])
def test_oadis_without_any_partner_has_only_its_main_loss(fixed_shapes, monkeypatch):
    if fixed_shapes:
        as_off_the_cpu(monkeypatch)
    method = build("oadis", OADIS)
    batch = batch_for(method)
    losses = method(batch._replace(same_obj=batch.same_obj._replace(found=batch.same_obj.found & False)))
    sum(losses.values()).backward()
    assert [name for name, loss in losses.items() if loss != 0] == ["cls"]
    assert all(parameter.grad is None or parameter.grad.isfinite().all() for parameter in method.parameters())
    alone = build("oadis", OADIS)
    alone.encoder(batch.x)
    for statistic in ("running_mean", "running_var"):
        torch.testing.assert_close(*(getattr(one.encoder.norm, statistic) for one in (method, alone)))


def test_oadis_drops_whole_channels():
    method = build("oadis", {**OADIS, "channel_dropout": 0.5})
    x = batch_for(method).x
    dropped = method.encoder(x)
    method.encoder.dropout.p = 0
    whole = method.encoder(x)
    kept = (dropped.sum(1, keepdim=True) > 0).double()
    torch.testing.assert_close(dropped, 2 * whole * kept)
    assert 0.3 < kept.mean() < 0.6


def test_negatives_are_uniform_over_the_other_pairs():
    batch = batch_for(build("compcos", {}), copies=1)
    for own, drawn in zip(batch.pair, layers.other_pairs(batch, len(SEEN), 5000), strict=True):
        expected = (torch.arange(len(SEEN)) != own) / (len(SEEN) - 1)
        assert own not in drawn
        torch.testing.assert_close(drawn.bincount(minlength=len(SEEN)) / 5000, expected, atol=0.02, rtol=0)


def test_symnet_draws_the_attribute_of_another_image_of_the_object():
    method = build("symnet", {"hidden": 4})
    batch = batch_for(method, copies=3000)
    drawn = method.other_attr(batch)
    assert (drawn != batch.attr).all()
    for row, (a, o) in enumerate(SEEN.tolist()):
        images = torch.zeros(4).index_put((SEEN[SEEN[:, 1] == o, 0],), method.task.seen_counts[SEEN[:, 1] == o].float())
        images = (images if o < 4 else torch.ones(4)) * (torch.arange(4) != a)
        torch.testing.assert_close(
            drawn[batch.pair == row].bincount(minlength=4) / 3000, images / images.sum(), atol=0.04, rtol=0
        )


@pytest.mark.parametrize(
    ("name", "part", "rate"),
    [
        ("oadis", "words", 2.5e-6),
        ("attrop", "operators", 0.05),
        ("tmn", "gates", 1e-2),
        ("symnet", "object_classifier", 3e-3),
    ],
)
def test_parts_with_their_own_rates(name, part, rate):
    method = build(name, {})
    rates = {parameter: group["lr"] for group in method.param_groups(0.5) for parameter in group["params"]}
    assert all(rates[p] == (rate if key.startswith(f"{part}.") else 0.5) for key, p in method.named_parameters())


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_method_passes_check(name):
    assert check_faults(name) == {}
