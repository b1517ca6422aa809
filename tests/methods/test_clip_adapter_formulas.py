"""CAMS, MSCI, RAPR and TOMCAT against their formulas, written out on transformers' own forward passes."""

import math
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.nn import functional as F

from benchmarks.literal import ce, cos
from benchmarks.literal_towers import attention, dfsp_block, image_pass, mlp, pair_prompts, pool, text_pass
from czsl_bench.config.precedence import UserSettings
from czsl_bench.conformance import checks
from czsl_bench.plugins import registry
from czsl_bench.scoring import adapting
from czsl_methods.rapr import quotas
from support import toy_tasks

DEPTH = 4


@pytest.fixture(scope="module", params=[transformers.CLIPConfig, transformers.SiglipConfig])
def config(request, tmp_path_factory):
    folders = {depth: tmp_path_factory.mktemp("model") for depth in (2, DEPTH)}
    for depth, folder in folders.items():
        request.param(text_config={"num_hidden_layers": 1}, vision_config={"num_hidden_layers": depth}).save_pretrained(
            folder
        )
    return lambda settings, depth=DEPTH: UserSettings.load({"protocol.backbone": f"hf:{folders[depth]}", **settings})


def shaken(name, config, **settings):
    """The open world's task, and its model in float64, in eval mode, with no trained tensor at zero."""
    task = toy_tasks(registry.methods()[name][0], config({f"method.{key}": v for key, v in settings.items()}))[1]
    model = task.build().double().eval()
    model.method.text.tower.double()
    for key, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.data += (0.001 if key.endswith("tokens") else 0.05) * torch.randn_like(parameter)
    task.study(model, 0)
    return task, model


def assert_follows(task, model, losses, scores):
    """`losses` and `scores` are the literal forms."""
    method, batch = model.method, task.batch(0, 7)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    ours, theirs = (
        (found, torch.autograd.grad(sum(found.values()), trained, materialize_grads=True))
        for found in (model(batch), losses(method, model.with_features(batch)))
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-7, atol=1e-8)
    found = task.scores(model, slice(4))
    torch.testing.assert_close(
        found, scores(method, task.take(slice(4))["pixels"], task.all_pairs), rtol=1e-7, atol=1e-8
    )
    assert method.dropping().score < found.min()


def adapters_from(method, first):
    def adapt(block, sublayer, h, _):
        if block < first:
            return 0
        adapter = method.adapters[2 * (block - first) + sublayer]
        return 0.1 * adapter.up(adapter.down(h).relu())

    return adapt


def three_prompts(method, pairs):
    attrs, objs = method.tokens.tensor_split([len(method.task.attrs)])
    if getattr(method.config, "constant_attribute_prompt", False):
        attrs = method.text.token_vectors("x").double().expand_as(attrs)
    singles = [
        [torch.cat([method.prefixes[kind], one[None]]) for one in some] for kind, some in ((1, attrs), (2, objs))
    ]
    return [text_pass(method, prompts)[0] for prompts in (pair_prompts(method, method.prefixes[0], pairs), *singles)]


def product(attr, obj, pairs):
    return attr.softmax(1)[:, pairs[:, 0]] * obj.softmax(1)[:, pairs[:, 1]]


@pytest.mark.parametrize("as_released", [False, True])
def test_cams(config, as_released):
    def logits(m, pixels, pairs):
        v, streams = image_pass(m, pixels, adapters_from(m, 2))  # 9 of 24 blocks are 2 of 4
        u, layer = m.units.expand(len(v), -1, -1), m.reader
        for x in streams[3:]:
            q, x = layer.query(layer.norm(u)), layer.norm(x)
            y = attention(q, layer.key(x), layer.value(x), layer.heads)
            u = u + layer.out(y * torch.sigmoid(layer.query_gate(q) * layer.read_gate(y)))
            u = u + mlp(layer.mlp, u)
        assert all(space.attention.num_heads == 8 for space in m.spaces)
        own = [
            m.norm(dfsp_block(space, u).mean(1)) @ matrix for space, matrix in zip(m.spaces, m.projections, strict=True)
        ]
        pair, attr, obj = three_prompts(m, pairs)
        return [m.scale * cos(*both) for both in zip([v, *own], [pair, pair, attr, obj], strict=True)]

    def losses(m, batch):
        whole, pair, attr, obj = logits(m, batch.x, m.seen)
        primitives = {"attr": 0.5 * ce(attr, batch.attr), "obj": 0.5 * ce(obj, batch.obj)}
        return {"global": ce(whole, batch.pair), "pair": ce(pair, batch.pair), **primitives}

    def scores(m, pixels, pairs):
        whole, pair, attr, obj = logits(m, pixels, pairs)
        return 0.85 * whole + 0.15 * pair + product(attr, obj, pairs)

    task, model = shaken("cams", config, blocks=9, constant_attribute_prompt=as_released, exact_gelu=as_released)
    assert_follows(task, model, losses, scores)
    assert (model(task.batch(0, 7))["attr"].item() == pytest.approx(0.5 * math.log(5))) == as_released
    activation = model.method.text_tower.network.encoder.layers[0].mlp.activation_fn
    assert torch.equal(activation(torch.ones(1)), F.gelu(torch.ones(1))) == as_released


def test_msci(config):
    def logits(m, pixels, pairs):
        v, streams = image_pass(m, pixels, adapters_from(m, 0))
        z = [m.image_tower.projection(m.image_tower.network.post_layernorm(x)) for x in streams[1:]]
        memories = [
            own[4](own[1](own[0](torch.cat(some, 2))).relu())
            for own, some in zip(m.memories, (z[:2], z[2:]), strict=True)
        ]
        for feature, t in zip([v, m.attr_head(v), m.obj_head(v)], three_prompts(m, pairs), strict=True):
            moved = q = F.normalize(t, dim=1).expand(len(v), -1, -1)
            for layer, memory, gate in zip(m.traction, memories, (m.gate, m.high_gate), strict=True):
                q = q + layer.out(attention(layer.query(q), layer.key(memory), layer.value(memory), layer.heads))
                q = q + mlp(layer.mlp, q)
                moved = moved + gate * q
            yield m.text.logit_scale * F.cosine_similarity(feature[:, None], moved, dim=2)

    def losses(m, batch):
        pair, attr, obj = logits(m, batch.x, m.seen)
        return {"pair": ce(pair, batch.pair), "attr": 0.1 * ce(attr, batch.attr), "obj": 0.1 * ce(obj, batch.obj)}

    def scores(m, pixels, pairs):
        pair, attr, obj = logits(m, pixels, pairs)
        return 0.3 * pair + 0.49 * product(attr, obj, pairs)

    assert_follows(*shaken("msci", config, blocks=2, primitive_weight=0.1, score_weights=[0.3, 0.7]), losses, scores)
    with pytest.raises(ValueError, match="blocks to 2 or less"):
        shaken("msci", config, blocks=3)


@pytest.mark.parametrize(("head", "repaired"), [("mlp", False), ("self", True)])
def test_rapr(config, head, repaired):
    def features(m, pixels):
        v, streams = image_pass(m, pixels)  # LoRA is in the tower's own layers
        x = streams[-1]
        heads = [dfsp_block(own, x) if head == "self" else x + mlp(own, x) for own in m.heads]
        return [r * v + (1 - r) * pool(m, h) for r, h in zip((0.9, 0.2, 0.2), heads, strict=True)]

    def ranked(e, base):
        return cos(e, base.features).detach().sort(dim=1, descending=True, stable=True)

    def blended(e, base):
        c, rows = ranked(e, base)
        return 0.5 * torch.einsum("bn,bnd->bd", (10 * c[:, :4]).softmax(1), base.features[rows[:, :4]]) + 0.5 * e

    def prompts(m, pairs):
        attrs, objs = m.primitive_tokens.tensor_split([len(m.task.attrs)])
        x = m.text.token_vectors("x").double()
        by_attr = [torch.cat([m.prefixes[1], attr[None], m.object_token[None]]) for attr in attrs]
        by_obj = [torch.cat([m.prefixes[1], x, obj[None]]) for obj in objs]
        return [text_pass(m, some)[0] for some in (pair_prompts(m, m.prefixes[0], pairs), by_attr, by_obj)]

    def retrieval(e, base, labels):
        rows = ranked(e, base)[1][:, :16]
        y, same = (
            F.cosine_similarity(blended(e, base)[:, None], base.features[rows], dim=2),
            base.labels[rows] == labels[:, None],
        )
        return 0.1 * ((1 + (-y[same]).exp()).log().mean() + (1 + y[~same].exp()).log().mean())

    def losses(m, batch):
        (e_pair, e_attr, e_obj), (t_pair, t_attr, t_obj), s = (
            features(m, batch.x),
            prompts(m, m.seen),
            m.text.logit_scale,
        )
        attr, obj, rows = blended(e_attr, m.attr_base), blended(e_obj, m.obj_base), range(len(e_pair))
        leak, mirror = (
            (s * cos(obj, t_attr)).softmax(1)[rows, batch.attr],
            (s * cos(attr, t_obj)).softmax(1)[rows, batch.obj],
        )
        return {
            "pair": 0.8 * ce(s * cos(e_pair, t_pair), batch.pair),
            "attr": 0.2 * ce(s * cos(attr, t_attr), batch.attr),
            "obj": 0.2 * ce(s * cos(obj, t_obj), batch.obj),
            "debias": 5 * (leak + mirror if repaired else 2 * leak).mean(),
            "attr_retrieval": retrieval(e_attr, m.attr_base, batch.attr),
            "obj_retrieval": retrieval(e_obj, m.obj_base, batch.obj),
        }

    def scores(m, pixels, pairs):
        (e_pair, e_attr, e_obj), (t_pair, t_attr, t_obj) = features(m, pixels), prompts(m, pairs)
        attr, obj = cos(blended(e_attr, m.attr_base), t_attr), cos(blended(e_obj, m.obj_base), t_obj)
        return m.text.logit_scale * (0.8 * cos(e_pair, t_pair) + 0.2 * (attr[:, pairs[:, 0]] + obj[:, pairs[:, 1]]))

    repairs = {"own_object_list": repaired, "mirrored_debias": repaired}
    task, model = shaken("rapr", config, head=head, blocks=2, budget=5, debias_weight=5, **repairs)
    assert_follows(task, model, losses, scores)
    method = model.method
    for side, base in enumerate((method.attr_base, method.obj_base)):  # each is some training image's, with its label
        nearest, rows = torch.cdist(base.features, features(method, task.take()["pixels"])[1 + side]).min(1)
        assert nearest.max() < 1e-5 and torch.equal(task.seen[task.pair[rows], side], base.labels)
    assert (method.attr_base.quota != method.obj_base.quota) == repaired
    layers = method.image_tower.network.encoder.layers
    assert [hasattr(layer.self_attn.v_proj, "up") for layer in layers] == [False, False, True, True]


def test_raprs_database_shares_an_attributes_budget_from_its_rarest_pair_up():
    seen = torch.tensor([[0, 0], [0, 1], [0, 2], [0, 3], [1, 0], [1, 1]])
    task = SimpleNamespace(seen=seen, seen_counts=torch.tensor([500, 4, 0, 90, 70, 300]))
    assert quotas(task, 0, 128).tolist() == [9, 4, 0, 6, 64, 64]


def test_tomcat(config):
    def embedded(m, pixels, pairs):
        v, t = image_pass(m, pixels, adapters_from(m, 0))[0], text_pass(m, pair_prompts(m, m.context, pairs))[0]
        return F.normalize(v, dim=1), F.normalize(t, dim=1)

    def scores(m, pixels, pairs):
        return m.text.logit_scale * cos(*embedded(m, pixels, pairs))

    task, model = shaken("tomcat", config, test_lr=0.01, test_decay=0.1)
    assert_follows(task, model, lambda m, batch: {"ce": ce(scores(m, batch.x, m.seen), batch.pair)}, scores)

    images, t = (x.detach() for x in embedded(model.method, task.take()["pixels"], task.all_pairs))
    tables, first, second = (torch.zeros(2, *t.shape, dtype=t.dtype) for _ in range(3))
    s, queues, expected, replaced = model.method.text.logit_scale, [[] for _ in t], [], 0
    for step, v in enumerate(images, 1):
        tables.requires_grad_()
        texts = torch.stack(
            [F.normalize(p + torch.sigmoid(-1.5 * v @ p) * r, dim=0) for p, r in zip(t, tables[0], strict=True)]
        )
        logits = s * texts @ v
        queue, h = queues[logits.argmax()], torch.distributions.Categorical(logits=logits).entropy().item()
        if len(queue) < 3:
            queue.append((h, v))
        elif h < max(entropies := [entry[0] for entry in queue]):
            queue[entropies.index(max(entropies))], replaced = (h, v), replaced + 1
        known = [p for p in range(len(t)) if queues[p]]
        means = [sum(entry[1] for entry in queues[p]) / len(queues[p]) for p in known]
        m = torch.stack(
            [
                F.normalize(x + torch.sigmoid(-1.5 * v @ x) * tables[1, p], dim=0)
                for p, x in zip(known, means, strict=True)
            ]
        )
        z = logits + 1.25 * torch.exp(-10 * (1 - m @ v)) @ torch.eye(len(t), dtype=t.dtype)[known]
        matrix, diagonal = s * m @ texts[known].T, torch.arange(len(known))
        loss = (
            torch.distributions.Categorical(logits=z).entropy()
            + 2.5 * (ce(matrix, diagonal) + ce(matrix.T, diagonal)) / 2
        )
        (gradient,) = torch.autograd.grad(loss, tables)
        first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
        move = first / (1 - 0.9**step) / ((second / (1 - 0.999**step)).sqrt() + 1e-3)
        tables = tables.detach() * (1 - 0.01 * 0.1) - 0.01 * move
        expected.append(z.detach())
    adapting.start_adapting(model, task.all_pairs)
    found = [
        adapting.score_adapting(model, task.take(rows), (len(rows), len(t))) for rows in torch.arange(36).split(16)
    ]
    torch.testing.assert_close(torch.cat(found), torch.stack(expected), rtol=1e-6, atol=1e-6)
    assert replaced and tables.abs().amax((1, 2)).min() > 1e-3


@pytest.mark.parametrize("config", [transformers.SiglipConfig], indirect=True)  # test_methods.py has them on a CLIP
@pytest.mark.parametrize("name", ["cams", "msci", "rapr", "tomcat"])
def test_check_passes(config, name):
    results = list(checks.check(registry.methods()[name][0], config({}, depth=2)))
    assert len(results) >= 10 and [one for one in results if one.fault or one.skipped] == []
