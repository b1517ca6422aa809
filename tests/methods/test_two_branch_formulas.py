"""Visual Product, CANet, IVR, ADE and CoT against their formulas, written out sample by sample in float64."""

import copy
import itertools

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from torch import nn
from torch.nn import functional as F

from czsl_bench.api import Batch, Partner, Task
from czsl_methods.ade import ADE, exact_plans
from czsl_methods.canet import CANet
from czsl_methods.cot import CoT
from czsl_methods.ivr import IVR
from czsl_methods.visprod import VisualProduct

EVERY_PAIR = torch.cartesian_prod(torch.arange(3), torch.arange(4))
TRAINING = torch.tensor([[0, 0], [0, 1], [0, 3], [1, 1], [1, 2], [2, 0], [2, 2]])
HELDOUT = torch.tensor([[1, 0], [2, 3]])
SHAPES = {"pooled": (8,), "maps": (8, 2, 3), "stage1": (3, 5, 4), "stage2": (18, 4, 4), "stage3": (7, 2, 3)}
SETTINGS = {
    CANet: {"hidden": 9, "temperature": 0.07, "alpha": 0.3},
    IVR: {"hidden": 9, "width": 6, "kept_channels": 4},
    ADE: {"head_width": 4},
    CoT: {"mix_after": 2},
}


def make(kind, world="closed", shapes=SHAPES, **settings):
    torch.manual_seed(1)
    words = torch.randn(7, 5)
    counts = torch.ones(len(TRAINING), dtype=torch.long)
    task = Task(tuple("abc"), tuple("wxyz"), words[:3], words[3:], TRAINING, counts, world, HELDOUT, 8, None, shapes)
    method = kind(task, kind.Config(**{"dropout": 0, **SETTINGS.get(kind, {}), **settings})).double()
    for parameter in method.parameters():  # a gain of one or a shift of zero would hide a mistake
        parameter.data += torch.randn_like(parameter) * (0.3 if parameter.dim() == 1 else parameter.std())
    return method


def inputs(method, size):
    x = {name: torch.randn(size, *shape, dtype=torch.float64) for name, shape in method.task.input_shapes.items()}
    return {name: x[name] for name in method.needs.inputs} or x["pooled"]


def some_batch(method, size=7):
    """The partner of row 2 by object, and that of row 5 by attribute, are stand-ins."""
    rows = torch.arange(7)
    same_attr, same_obj = (
        Partner(inputs(method, size), *TRAINING[others[:size]].T, (others != rows)[:size])
        for others in (torch.tensor([1, 2, 0, 4, 3, 5, 5]), torch.tensor([5, 3, 2, 1, 6, 0, 4]))
    )
    return Batch(inputs(method, size), *TRAINING[:size].T, rows[:size], 11 * rows[:size], same_attr, same_obj)


def cos(u, v):
    return u @ v / (u @ u * (v @ v)).sqrt()


def table(function, rows, columns):
    return torch.stack([torch.stack([function(row, column) for column in columns]) for row in rows])


def ce(logits, labels):
    return torch.stack([row.exp().sum().log() - row[label] for row, label in zip(logits, labels, strict=True)]).mean()


def m(layers, x):
    """M: Linear, LayerNorm, ReLU, Linear."""
    first, norm, _, _, last = layers
    return last(F.layer_norm(first(x), norm.weight.shape, norm.weight, norm.bias).clamp(min=0))


def joined(method, pairs):
    return torch.stack([torch.cat([method.words.attrs[a], method.words.objs[o]]) for a, o in pairs])


def rows_of(partner):
    return [TRAINING.tolist().index(pair) for pair in torch.stack([partner.attr, partner.obj], 1).tolist()]


def agree(method, losses, expected):
    assert losses.keys() == expected.keys()
    for name, loss in losses.items():
        torch.testing.assert_close(loss, expected[name], rtol=1e-6, atol=1e-9, msg=name)
        ours, literal = (
            torch.autograd.grad(each, list(method.parameters()), retain_graph=True, materialize_grads=True)
            for each in (loss, expected[name])
        )
        assert any(gradient.any() for gradient in ours)
        torch.testing.assert_close(ours, literal, rtol=1e-5, atol=1e-6)


def scores_agree(method, x, score):
    """`score` takes an image's row, an attribute and an object."""
    found = method.score(method.embed_images(x), method.embed_pairs(EVERY_PAIR))
    torch.testing.assert_close(found, table(lambda i, pair: score(i, *pair), range(len(found)), EVERY_PAIR))


@pytest.mark.parametrize(("head", "widths"), [("plain", [512]), ("deep", [768, 1024])])
def test_visual_product(head, widths):
    method = make(VisualProduct, head=head)
    batch = some_batch(method)
    attr, obj = (
        layers[2]((layers[0](batch.x) if head == "plain" else m(layers[0], batch.x)).clamp(min=0))
        for layers in (method.attr_head, method.obj_head)
    )
    linear = [layer.out_features for layer in method.obj_head.modules() if isinstance(layer, nn.Linear)]
    assert linear == [*widths, 4]
    agree(method, method(batch), {"attr": ce(attr, batch.attr), "obj": ce(obj, batch.obj)})
    scores_agree(
        method, batch.x, lambda i, a, o: (attr[i, a] + obj[i, o]).exp() / (attr[i, :, None] + obj[i]).exp().sum()
    )


def test_canet():
    method = make(CANet)
    batch, words, learner = some_batch(method), method.words, method.attr_learner
    u_a, u_o, u_c = (m(each, batch.x) for each in (method.attr_embedder, method.obj_embedder, method.pair_embedder))
    obj = table(cos, u_o, words.objs)
    assert not torch.equal(obj.argmax(1), batch.obj)

    def conditional(i, e):
        b = m(method.prior, torch.cat([words.objs[obj[i].argmax()], batch.x[i]])).clamp(min=0)
        return learner.h2(b) * learner.l2(learner.activation[0](learner.h1(b) * learner.l1(e)).clamp(min=0))

    attr = table(lambda i, e: cos(u_a[i], conditional(i, e)), range(7), words.attrs)
    seen, every = (
        table(cos, u_c, m(method.composer, joined(method, pairs)).clamp(min=0)) for pairs in (TRAINING, EVERY_PAIR)
    )
    expected = {"pair": ce(seen / 0.07, batch.pair), "attr": ce(attr / 0.07, batch.attr) / 2}
    agree(method, method(batch), {**expected, "obj": ce(obj / 0.07, batch.obj) / 2})
    scores_agree(
        method, batch.x, lambda i, a, o: 0.35 * (1 + every[i, 4 * a + o]) + 0.075 * (1 + attr[i, a]) * (1 + obj[i, o])
    )


def test_canet_draws_dropout_for_each_image_and_attribute():
    learner = make(CANet, dropout=0.5).attr_learner
    conditional = learner(torch.ones(2, 5).double(), torch.ones(2, 5).double()).flatten(0, 1)
    assert len(conditional.unique(dim=0)) == 4


def ivr_pair_term(method, z, pairs):
    g, seen = (method.composer.linear(joined(method, each)) for each in (pairs, TRAINING))
    if method.config.normalize_along == "channels":
        return table(cos, z, g)
    return table(lambda u, v: (u / u.norm() * v / seen.square().sum(0).sqrt()).sum(), z, g)


def ivr_side(side, z, labels, z_same, same_found, z_other, other_labels, other_found):
    """The gradient term comes from autograd."""
    h, h_same, h_other = (side.disentangler[1](side.disentangler[0](each)).relu() for each in (z, z_same, z_other))
    first, second = side.classifier, side.partner_classifier
    kept = labels[same_found]
    plain = ce(first(h), labels) + ce(second(h_same[same_found]), kept)
    plain = plain + ce(first(h_other[other_found]), other_labels[other_found])
    gaps = (first.weight - second.weight).abs()[kept]
    mask = gaps <= gaps.sort().values[:, 3:4]
    losses = ce(first(mask * h[same_found]), kept), ce(second(mask * h_same[same_found]), kept)
    gradients = [
        torch.autograd.grad(loss, list(head.parameters()), create_graph=True)
        for loss, head in zip(losses, (first, second), strict=True)
    ]
    return torch.stack([plain, sum(losses), sum((a - b).square().sum() for a, b in zip(*gradients, strict=True)) / 2])


@pytest.mark.parametrize("along", ["channels", "pairs"])
def test_ivr(along):
    method = make(IVR, normalize_along=along)
    batch = some_batch(method)
    by_attr, by_obj = batch.same_attr, batch.same_obj
    z, z_attr, z_obj = (m(method.embedder, each.x) for each in (batch, by_attr, by_obj))
    pair = ce(20 * ivr_pair_term(method, z, TRAINING), batch.pair)
    for embedded, partner in ((z_attr, by_attr), (z_obj, by_obj)):
        labels = torch.tensor(rows_of(partner))[partner.found]
        pair = pair + ce(20 * ivr_pair_term(method, embedded[partner.found], TRAINING), labels)
    plain, masked, gradient = ivr_side(
        method.attr_side, z, batch.attr, z_attr, by_attr.found, z_obj, by_obj.attr, by_obj.found
    ) + ivr_side(method.obj_side, z, batch.obj, z_obj, by_obj.found, z_attr, by_attr.obj, by_attr.found)
    agree(method, method(batch), {"pair": pair, "plain": plain, "masked": masked, "gradient": 10 * gradient})

    method.eval()
    k = ivr_pair_term(method, z, EVERY_PAIR)
    attr, obj = (side.classifier(side.disentangler(z)).softmax(1) for side in (method.attr_side, method.obj_side))
    scores_agree(method, batch.x, lambda i, a, o: k[i, 4 * a + o] + attr[i, a] * obj[i, o])


def test_ivr_without_any_partner_keeps_the_losses_of_the_image():
    method = make(IVR)
    batch, nobody = some_batch(method), torch.zeros(7, dtype=torch.bool)
    partners = {role: getattr(batch, role)._replace(found=nobody) for role in ("same_attr", "same_obj")}
    losses = method(batch._replace(**partners))
    sum(losses.values()).backward()
    assert losses["masked"] == losses["gradient"] == 0 < min(losses["pair"], losses["plain"])
    assert all(parameter.grad.isfinite().all() for parameter in method.parameters())


def test_ivr_cannot_keep_more_channels_than_it_has():
    with pytest.raises(ValueError, match=r"at most method\.width, 100"):
        IVR.Config(width=100)


def ade_block(block, queries, keys):
    """A whole transformer block, by torch's own attention. Gives token 0, and the attention summed over heads."""
    weights = torch.cat([block.query.weight, block.key.weight, block.value.weight])
    q, k = (block.norm(tokens).transpose(0, 1) for tokens in (queries, keys))
    attended, attention = F.multi_head_attention_forward(
        q, k, k, 8, 2, weights, None, None, None, False, 0.0, block.output.weight, block.output.bias
    )
    y = queries + attended.transpose(0, 1)
    norm, widen, _, narrow = block.branch
    return block.last_norm(y + narrow(F.gelu(widen(norm(y)))))[:, 0], 2 * attention


def ade_sequence(x):
    return torch.cat([x["pooled"][:, None], x["maps"].permute(0, 2, 3, 1).flatten(1, 2)], dim=1)


def ade_transport(block, first, second, side=None):
    """The plan comes from SciPy's linear programming."""

    def patches(attention):
        if side is None:
            return attention[0, 1:], attention[1:, 1:]
        grid = (side // 2, 2, side // 2, 2)
        pooled = attention[1:, 1:].reshape(*grid, *grid).mean((1, 3, 5, 7))
        return attention[0, 1:].reshape(grid).mean((1, 3)).flatten(), pooled.flatten(2).flatten(0, 1)

    values = []
    for p, q in zip(ade_block(block, first, second)[1], ade_block(block, second, first)[1], strict=True):
        (columns, p), (rows, q) = patches(p), patches(q)
        s, n = (p + q.T) / 2, len(p)
        masses = torch.cat([(mass / mass.sum() + 1e-5) * n / (1 + n * 1e-5) for mass in (rows, columns)])
        sums = np.concatenate([np.kron(np.eye(n), np.ones(n)), np.kron(np.ones(n), np.eye(n))])
        plan = linprog((1 - s).flatten().tolist(), A_eq=sums, b_eq=masses.tolist()).x
        values.append(s.flatten() @ torch.tensor(plan))
    return sum(values) / len(values)


@pytest.mark.parametrize(
    ("world", "heldout", "side"), [("closed", False, None), ("closed", True, 10), ("open", False, None)]
)
def test_ade(world, heldout, side):
    shapes = {**SHAPES, "maps": (8, side, side)} if side else SHAPES
    method = make(ADE, world, shapes, heldout_classes=heldout)
    assert ADE.needs_for(method.config).heldout == heldout
    batch, words = some_batch(method, 3), method.words
    image, by_attr, by_obj = (ade_sequence(each.x) for each in (batch, batch.same_attr, batch.same_obj))

    def u(kind, queries, keys):
        return m(getattr(method, f"{kind}_embedder"), ade_block(getattr(method, f"{kind}_block"), queries, keys)[0])

    def both_ways(kind, partner, classes, labels):
        orders = itertools.permutations([image, partner])
        return sum(ce(50 * table(cos, u(kind, *order), classes), labels) for order in orders)

    classes = EVERY_PAIR if world == "open" else torch.cat([HELDOUT, TRAINING]) if heldout else TRAINING
    labels = [classes.tolist().index(pair) for pair in TRAINING[batch.pair].tolist()]
    u_c, u_a, u_o = (u(kind, image, image) for kind in ("pair", "attr", "obj"))
    a_attr, a_obj, o_attr, o_obj = (
        ade_transport(block, image, partner, side)
        for block in (method.attr_block, method.obj_block)
        for partner in (by_attr, by_obj)
    )
    expected = {
        "pair": ce(50 * table(cos, u_c, method.composer.linear(joined(method, classes))), labels),
        "attr": both_ways("attr", by_attr, words.attrs, batch.attr),
        "obj": both_ways("obj", by_obj, words.objs, batch.obj),
        "transport": a_obj + o_attr - a_attr - o_obj,
    }
    agree(method, method(batch), expected)

    pair = table(cos, u_c, method.composer.linear(joined(method, EVERY_PAIR)))
    product = (table(cos, u_a, words.attrs)[:, :, None] * table(cos, u_o, words.objs)[:, None]).flatten(1)
    scores_agree(method, batch.x, lambda i, a, o: (pair + product)[i, 4 * a + o])
    assert [*method.options(), 1] == pytest.approx(np.linspace(0, 1, 11))
    embedded = method.embed_images(batch.x), method.embed_pairs(EVERY_PAIR)
    torch.testing.assert_close(method.score_option(*embedded, 0.3), pair + 0.3 * product)


def test_ade_takes_the_mean_patch_where_the_pooled_feature_has_another_width():
    method, projected = make(ADE), make(ADE, shapes={**SHAPES, "pooled": (3,)})
    x = inputs(projected, 2)
    expected = method.embed_images({**x, "pooled": x["maps"].mean((2, 3))})
    torch.testing.assert_close(projected.embed_images(x), expected)


def test_a_diverged_attention_does_not_stop_the_solver():
    broken = torch.full((1, 4, 4), torch.nan)
    assert exact_plans(broken[:, 0], broken[:, 0], broken).sum() == pytest.approx(4)


def cot_experts(method, x):
    u_o, pooled = method.obj_expert(x["pooled"]), []
    for name in ("stage3", "stage2", "stage1"):
        f, (first, _, second, _) = x[name], method.attention[name].channel_gate
        convolution, norm, _ = method.attention[name].spatial_gate
        assert first.out_features == 5 + f.shape[1] // 16 and norm.momentum == 0.01
        c = second(first(torch.cat([u_o, f.mean((2, 3))], 1)).relu()).sigmoid()[:, :, None, None]
        planes = torch.stack([u_o.mean(1)[:, None, None] * torch.ones_like(f[:, 0]), (c * f).mean(1)], 1)
        s = norm(F.conv2d(F.pad(planes, (1, 1, 1, 1)), convolution.weight)).sigmoid()
        pooled.append((f + s * c * f).mean((2, 3)))
    u_a = method.attr_expert(torch.cat(pooled, 1))
    return method.pair_embedder[3](method.pair_embedder[1](torch.cat([u_o, u_a], 1)).relu()), u_a, u_o


def cot_g(method, e_a, e_o):
    (first, second), norms = method.composer.hidden, method.composer.norms
    return method.composer.output(norms[1](second(norms[0](first(torch.cat([e_o, e_a], 1))).relu())).relu())


@pytest.mark.parametrize("epoch", [1, 2])
def test_cot(epoch):
    method = make(CoT)
    method.start_epoch(epoch)
    batch, attrs, objs = some_batch(method), method.words.attrs, method.words.objs
    g = cot_g(method, attrs[TRAINING[:, 0]], objs[TRAINING[:, 1]])

    def three_losses(images, u_c, u_a, u_o):
        return {
            "pair": ce(table(cos, u_c, g) / 0.05, rows_of(images)),
            "attr": 0.6 * ce(table(cos, u_a, attrs) / 0.05, images.attr),
            "obj": 0.4 * ce(table(cos, u_o, objs) / 0.05, images.obj),
        }

    expected, partner = three_losses(batch, *cot_experts(method, batch.x)), batch.same_obj
    if epoch == 2:
        both = cot_experts(method, {name: torch.cat([partner.x[name], x]) for name, x in batch.x.items()})
        own, partners = three_losses(batch, *(u[7:] for u in both)), three_losses(partner, *(u[:7] for u in both))
        expected = {name: 0.75 * own[name] + 0.25 * partners[name] for name in own}
        share = batch.uniform("mix").float().double()
        v = both[0][:7].lerp(both[0][7:], share)
        targets = cot_g(method, attrs[partner.attr].lerp(attrs[batch.attr], share), objs[batch.obj])
        logits = [table(cos, [own], [*g, target])[0] / 0.1 for own, target in zip(v, targets, strict=True)]
        expected["mix"] = 0.5 * ce(logits, [len(g)] * 7)
    agree(method, method(batch), expected)

    method.eval()
    u_c, u_a, u_o = cot_experts(method, batch.x)
    g = cot_g(method, attrs[EVERY_PAIR[:, 0]], objs[EVERY_PAIR[:, 1]])
    scores_agree(
        method, batch.x, lambda i, a, o: cos(u_c[i], g[4 * a + o]) + cos(u_a[i], attrs[a]) + cos(u_o[i], objs[o])
    )


def test_mixed_targets_leave_the_running_statistics_alone():
    early = make(CoT)
    late, batch = copy.deepcopy(early), some_batch(early)
    late.start_epoch(2)
    assert "mix" in late(batch).keys() - early(batch).keys()
    torch.testing.assert_close(late.composer.state_dict(), early.composer.state_dict())
