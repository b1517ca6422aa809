"""CSP, Troika, DFSP and CAILA, written directly from their formulas, using our modules' weights.

Every prompt runs through transformers' own `forward` at full length, and hooks insert the adapters. There is no
dropout. The tests compare the optimised code with these, and the benchmarks time them. This is not the authors' code.
"""

from contextlib import ExitStack, contextmanager

import torch
from torch.nn import functional as F

from benchmarks.literal import ce, cos
from czsl_bench.api import as_words


@contextmanager
def adapted(network, adapt):
    """Adds adapt(block, sublayer, h, y) to every sublayer's output."""
    streams = []

    def hook(block, sublayer):
        def add(_, __, output):
            y = output if sublayer else output[0]
            y = y + adapt(block, sublayer, streams.pop(), y)
            return y if sublayer else (y, None)

        return add

    with ExitStack() as hooks:
        for block, layer in enumerate(network.encoder.layers if adapt else []):
            for sublayer, (norm, own) in enumerate(
                [(layer.layer_norm1, layer.self_attn), (layer.layer_norm2, layer.mlp)]
            ):
                hooks.enter_context(norm.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0])))
                hooks.enter_context(own.register_forward_hook(hook(block, sublayer)))
        yield


def is_clip(method):
    return bool(method.text.tokenizer.start)


def text_pass(method, prompts, adapt=None, length=0):
    """Returns the features and the last block's hidden states of a list of [tokens, width] prompts."""
    tower, tokens = method.text.tower, method.text.tokenizer
    network, first, last = tower.network, len(tokens.start), []
    length = max(length, first + 1 + max(map(len, prompts))) if is_clip(method) else tower.max_length
    ids = [[*tokens.start, *[0] * len(prompt), tokens.end, *[tokens.padding] * length][:length] for prompt in prompts]

    def supply(_, __, rows):
        return torch.stack(
            [torch.cat([row[:first], own, row[first + len(own) :]]) for row, own in zip(rows, prompts, strict=True)]
        )

    with (
        adapted(network, adapt),
        network.embeddings.token_embedding.register_forward_hook(supply),
        network.final_layer_norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0])),
    ):
        pooled = network(input_ids=torch.tensor(ids)).pooler_output
    return tower.projection(pooled) if is_clip(method) else pooled, last[0]


def image_pass(method, pixels, adapt=None):
    """Returns the pooled feature, and the hidden states before each block and after the last."""
    network, streams = method.image_tower.network, []
    with adapted(network, adapt), ExitStack() as hooks:
        for layer in network.encoder.layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0])))
        hooks.enter_context(layer.register_forward_hook(lambda _, __, output: streams.append(output)))
        output = network(method.image_tower.backbone.normalized(pixels), interpolate_pos_encoding=True)
    return method.image_tower.projection(output.pooler_output), streams


def pool(method, states):
    tower = method.image_tower
    normed = tower.network.post_layernorm(states)
    return tower.projection(normed[:, 0]) if is_clip(method) else tower.network.head(normed)


def pair_prompts(method, prefix, pairs):
    attrs = len(method.task.attrs)
    return [torch.cat([prefix, method.tokens[[attr, attrs + obj]]]) for attr, obj in pairs.tolist()]


def csp(method, batch, length=0):
    text = text_pass(method, pair_prompts(method, method.prefix, method.seen), length=length)[0]
    return {"ce": ce(method.text.logit_scale * cos(batch.x, text), batch.pair)}


def mlp(layer, x):
    u = layer.up(layer.norm(x))
    return layer.down(u * torch.sigmoid(1.702 * u))


def attention(queries, keys, values, heads):
    q, k, v = (x.unflatten(2, (heads, -1)) for x in (queries, keys, values))
    weights = (torch.einsum("bqhc,bkhc->bhqk", q, k) / q.shape[-1] ** 0.5).softmax(-1)
    return torch.einsum("bhqk,bkhc->bqhc", weights, v).flatten(2)


def troika_logits(method, pixels, pairs):
    def adapt(block, sublayer, h, _):
        adapter = method.adapters[2 * block + sublayer]
        return 0.1 * adapter.up(adapter.down(h).relu())

    v, streams = image_pass(method, pixels, adapt)
    z = method.image_tower.projection(method.image_tower.network.post_layernorm(streams[-1]))
    memory = method.memory_norm(z if is_clip(method) else torch.cat([v[:, None], z], dim=1))
    attrs, objs = method.tokens.tensor_split([len(method.task.attrs)])
    branches = [
        (v, pair_prompts(method, method.prefixes[0], pairs)),
        (method.attr_head[:3](v), [torch.cat([method.prefixes[1], token[None]]) for token in attrs]),
        (method.obj_head[:3](v), [torch.cat([method.prefixes[2], token[None]]) for token in objs]),
    ]
    for feature, prompts in branches:
        t = q = F.normalize(text_pass(method, prompts)[0], dim=1).expand(len(v), -1, -1)
        for layer in method.traction:
            q = q + layer.out(attention(layer.query(q), layer.key(memory), layer.value(memory), layer.heads))
            q = q + mlp(layer.mlp, q)
        yield method.text.logit_scale * F.cosine_similarity(feature[:, None], t + method.gate * q, dim=2)


def troika(method, batch):
    pair, attr, obj = troika_logits(method, batch.x, method.seen)
    weight = method.config.primitive_weight
    return {"pair": ce(pair, batch.pair), "attr": weight * ce(attr, batch.attr), "obj": weight * ce(obj, batch.obj)}


def troika_scores(method, pixels, pairs):
    pair, attr, obj = troika_logits(method, pixels, pairs)
    return pair + attr.softmax(1)[:, pairs[:, 0]] * obj.softmax(1)[:, pairs[:, 1]]


def dfsp_block(block, x, memory=None):
    normed, own = block.norm(x), block.attention
    memory = normed if memory is None else memory.expand(len(x), -1, -1)
    q, k, v = map(F.linear, (normed, memory, memory), own.in_proj_weight.chunk(3), own.in_proj_bias.chunk(3))
    x = x + own.out_proj(attention(q, k, v, own.num_heads))
    return x + mlp(block.mlp, x)


def dfsp_cosines(method, pixels, pairs, averaged):
    """Returns the cosines without fusion and with fusion."""

    def text(some):
        t, states = text_pass(method, pair_prompts(method, method.context, some))
        return t, states if is_clip(method) else states[:, [*range(len(method.context) + 3), -1]]

    states, tower = text(averaged)[1], method.text_tower
    holders = [averaged[:, 0] == attr for attr in range(len(method.task.attrs))]
    holders += [averaged[:, 1] == obj for obj in range(len(method.task.objs))]
    means = torch.cat([states[held].mean(0) if held.any() else 0 * states[0] for held in holders])
    k = method.to_tokens.weight @ method.widen(means) + method.to_tokens.bias[:, None]
    v, streams = image_pass(method, pixels)
    x = dfsp_block(method.image_block, dfsp_block(method.cross_block, streams[-1], method.shared_norm(k)))
    t, states = text(pairs)
    fused = tower.projection(tower.network.final_layer_norm(dfsp_block(method.text_block, states)[:, -1]))
    return cos(v, t), cos(0.8 * v + 0.2 * pool(method, x), 0.8 * t + 0.2 * fused)


def dfsp(method, batch):
    seen = method.seen
    plain, fused = (method.text.logit_scale * x for x in dfsp_cosines(method, batch.x, seen, seen))
    losses = {"fused": ce(fused, batch.pair), "plain": 0.1 * ce(plain, batch.pair)}
    for column, (name, labels) in enumerate([("attr", batch.attr), ("obj", batch.obj)]):
        classes = seen[:, column].unique()
        logits = torch.stack([plain[:, seen[:, column] == own].mean(1) for own in classes], dim=1)
        losses[name] = 0.01 * ce(logits, torch.searchsorted(classes, labels.contiguous()))
    return losses


def dfsp_scores(method, pixels, pairs):
    heldout = method.task.heldout
    return dfsp_cosines(method, pixels, pairs, method.seen if heldout is None else torch.cat([method.seen, heldout]))[1]


def caila_features(method, for_attr, for_obj, pairs):
    """Returns v, v_attr and v_obj, and then t, t_attr and t_obj."""

    def down(adapters, block, sublayer, y):
        return adapters.activation(adapters.downs[2 * (block - adapters.first) + sublayer](y))

    def up(adapters, block, sublayer, z):
        return adapters.ups[2 * (block - adapters.first) + sublayer](z)

    def alone(adapters):
        return lambda block, sublayer, _, y: up(adapters, block, sublayer, down(adapters, block, sublayer, y))

    def mix(block, sublayer, _, y):
        concepts = (method.image_attr, method.image_obj, method.image_mixed)
        z = [down(adapters, block, sublayer, y) for adapters in concepts]
        z[2] = torch.stack(z).mean(0)
        return torch.stack([up(own, block, sublayer, x) for own, x in zip(concepts, z, strict=True)]).mean(0)

    v_attr, attr_streams = image_pass(method, for_attr, alone(method.image_attr))
    v_obj, obj_streams = image_pass(method, for_obj, alone(method.image_obj))
    network = method.image_tower.network
    half = len(network.encoder.layers) // 2
    x = torch.cat([attr_streams[half], obj_streams[half]], dim=1)
    with adapted(network, mix):
        for layer in network.encoder.layers[half:]:
            x = layer(x, None)
    v = pool(method, sum(x.chunk(2, dim=1)) / 2 if is_clip(method) else x)

    def encoded(sentences, adapters):
        """Returns a word's trained tokens, which are those nearest to the backbone's own tokens."""
        own = [method.text.token_vectors(as_words(words)).to(method.tokens) for words in sentences]
        rows = [torch.cdist(vectors, method.tokens).argmin(1) for vectors in own]
        prefix = method.text.token_vectors("a photo of a", opening=True).to(method.tokens)
        return text_pass(method, [torch.cat([prefix, method.tokens[some]]) for some in rows], alone(adapters))[0]

    attrs, objs = method.task.attrs, method.task.objs
    t_attr, t_obj = encoded([f"{attr} object" for attr in attrs], method.text_attr), encoded(objs, method.text_obj)
    t_pair = encoded([f"{attrs[attr]} {objs[obj]}" for attr, obj in pairs], method.text_pair)
    return (v, v_attr, v_obj), ((t_pair + t_attr[pairs[:, 0]] + t_obj[pairs[:, 1]]) / 3, t_attr, t_obj)


def caila(method, batch):
    for_attr, for_obj = batch.x.clone(), batch.x.clone()
    shifted = batch.uniform("concept shift")[:, 0] < method.config.shift_probability
    if shifted.any():
        for_attr[shifted], for_obj[shifted] = batch.same_attr.x[shifted], batch.same_obj.x[shifted]
    images, texts = caila_features(method, for_attr, for_obj, method.seen)
    labels = {"pair": batch.pair, "attr": batch.attr, "obj": batch.obj}
    branches = zip(labels, method.log_scales.exp(), images, texts, strict=True)
    return {name: ce(scale * cos(v, t), labels[name]) for name, scale, v, t in branches}


def caila_scores(method, pixels, pairs):
    images, texts = caila_features(method, pixels, pixels, pairs)
    return cos(images[0], texts[0])


LOSSES = {"troika": troika, "dfsp": dfsp, "caila": caila}
SCORES = {"troika": troika_scores, "dfsp": dfsp_scores, "caila": caila_scores}
