"""Each method's losses, written directly from its formulas without optimisations, using our module's weights.

The tests compare the optimised code with these, and the benchmarks time them. This is not the authors' code.
"""

import torch
from torch.nn import functional as F

from czsl_bench.layers import choose, other_pairs

ce = F.cross_entropy


def cos(rows, columns):
    return (rows / rows.norm(dim=1, keepdim=True)) @ (columns / columns.norm(dim=1, keepdim=True)).T


def distance(u, w):
    return torch.linalg.vector_norm(u - w, dim=1)


def hinge(u, positive, negative, margin=0.5):
    return (distance(u, positive) - distance(u, negative) + margin).clamp(min=0)


def mean(values):
    return values.mean() if len(values) else values.sum()


def joined(words, pairs):
    return torch.cat([words.attrs[pairs[:, 0]], words.objs[pairs[:, 1]]], dim=1)


def oadis_composer(method, pairs):
    net, kind = method.composer, method.config.composer
    e_a, e_o = method.words.attrs[pairs[:, 0]], method.words.objs[pairs[:, 1]]
    context = e_a
    if kind.startswith("object-conditioned"):
        context = net.attr_gate[0](e_a).relu() * net.obj_gate[0](e_o).relu()
    if kind == "object-conditioned":
        context = net.mix[0](context).relu()
    both = net.dropout(torch.cat([e_o, context], dim=1))
    return net.output[2](net.output[0](both).relu()) if kind in ("mlp", "object-conditioned") else net.output(both)


def oadis(method, batch):
    config, encoder = method.config, method.encoder

    def encode(x):
        f = F.conv2d(x.contiguous(), encoder.convolution.weight)
        f = F.batch_norm(f, None, None, encoder.norm.weight, encoder.norm.bias, training=True).relu()
        return F.dropout2d(f, config.channel_dropout).flatten(2)

    def classify(v, classes, labels):
        return mean(ce(cos(v, classes) / config.temperature, labels, reduction="none"))

    def split(f, g):
        similarity = F.normalize(f, dim=1).transpose(1, 2) @ F.normalize(g, dim=1)
        m_g = (config.similarity_sharpness * similarity).softmax(2).sum(1)
        m_f = (config.similarity_sharpness * similarity).softmax(1).sum(2)
        d_g = (-config.difference_sharpness * similarity).softmax(2).sum(1)
        return [(h * (m / m.sum(1, keepdim=True))[:, None]).sum(2) for h, m in ((f, m_f), (g, m_g), (g, d_g))]

    f, w = encode(batch.x), oadis_composer(method, method.seen)
    cls = classify(method.image_embedder(f.mean(2)), w, batch.pair)
    keep = batch.same_attr.found & batch.same_obj.found
    attr_of_f, attr_of_g, other_obj = split(f[keep], encode(batch.same_attr.x[keep]))
    obj_of_f, obj_of_g, other_attr = split(f[keep], encode(batch.same_obj.x[keep]))
    p_attr, p_obj, q = method.attr_embedder, method.obj_embedder, method.recomposer
    attrs, objs = method.attr_classes(method.words.attrs), method.obj_classes(method.words.objs)
    attr = sum(classify(p_attr(v), attrs, batch.attr[keep]) for v in (attr_of_f, attr_of_g)) / 2
    obj = sum(classify(p_obj(v), objs, batch.obj[keep]) for v in (obj_of_f, obj_of_g)) / 2
    seen = classify(q(torch.cat([p_attr(attr_of_g), p_obj(obj_of_g)], 1)), w, batch.pair[keep])
    made_up, unseen = q(torch.cat([p_attr(other_attr), p_obj(other_obj)], 1)), 0
    labels = torch.stack([batch.same_obj.attr[keep], batch.same_attr.obj[keep]], 1)
    for pairs, classes in ((method.seen, w), (method.task.heldout, oadis_composer(method, method.task.heldout))):
        samples, rows = (labels[:, None] == pairs).all(2).nonzero().T
        unseen = unseen + classify(made_up[samples], classes, rows)
    terms = {"attr": attr, "obj": obj, "seen": seen, "hallucinated": unseen}
    return {"cls": cls, **{name: getattr(config, f"{name}_weight") * term for name, term in terms.items()}}


def attrop(method, batch):
    config, matrices, a, o = method.config, method.operators.matrices, batch.attr, batch.obj

    def act(operators, vectors):
        return (operators @ vectors[:, :, None])[:, :, 0].relu()

    def g(attr, obj):
        return act(matrices[attr], method.objs[obj])

    others = torch.zeros(len(a), len(matrices))
    samples, rows = ((o[:, None] == method.seen[:, 1]) & (a[:, None] != method.seen[:, 0])).nonzero().T
    others[samples, method.seen[rows, 0]] = 1
    b, c, has = choose(batch, "b", others), choose(batch, "c", others), others.sum(1) > 0
    u, true = method.image_embedder[0](batch.x).relu(), g(a, o)
    wrong = g(*method.seen[other_pairs(batch, len(method.seen))[:, 0]].T)
    swapped = act(matrices[b], act(matrices.inverse()[a], u))
    crossed = distance(act(matrices[a], g(c, o)), act(matrices[c], true)) ** 2
    return {
        "triplet": hinge(u, true, wrong).mean(),
        "aux": config.aux_weight * (ce(method.attr_head(true), a) + ce(method.obj_head(true), o)),
        "inverse": config.inverse_weight * mean(hinge(swapped, g(b, o), true)[has]),
        "commutativity": config.commutativity_weight * mean(crossed[has]),
    }


def labelembed_plus(method, batch):
    def g(rows):
        return method.output[1](method.hidden.linear(joined(method.words, method.seen[rows])).relu()).relu()

    wrong = other_pairs(batch, len(method.seen))[:, 0]
    return {"triplet": hinge(method.image_embedder[0](batch.x).relu(), g(batch.pair), g(wrong)).mean()}


def tmn_scores(method, x, pairs):
    """Returns one score for each (image, pair) row. Everything is computed again for every row, module by module."""
    count, width, gates = method.config.modules, method.config.module_width, method.gates

    def norm(layer, module, values):
        own = slice(module * width, (module + 1) * width)
        statistics = (None, None) if method.training else (layer.running_mean[own], layer.running_var[own])
        return F.batch_norm(values, *statistics, layer.weight[own], layer.bias[own], training=method.training)

    logits = gates.output(gates.norm(gates.hidden.linear(joined(method.words, pairs))).relu())
    mixes = iter(logits.view(len(x), 2 * count + 1, 1, count).softmax(3).unbind(1))
    first = method.first[0].weight.split(width)
    below = torch.stack([norm(method.first[1], m, x @ first[m].T).relu() for m in range(count)], 1)
    for layer in (method.second, method.third):
        inputs = [norm(layer.norm_in, m, (next(mixes) @ below)[:, 0]) for m in range(count)]
        below = torch.stack([norm(layer.norm_out, m, inputs[m] @ layer.weight[m]).relu() for m in range(count)], 1)
    return method.output((next(mixes) @ below)[:, 0])[:, 0]


def tmn(method, batch):
    rows = torch.cat([batch.pair[:, None], other_pairs(batch, len(method.seen), method.config.negatives)], 1)
    scores = tmn_scores(method, batch.x.repeat_interleave(rows.shape[1], 0), method.seen[rows.flatten()])
    return {"ce": -scores.view(rows.shape).log_softmax(1)[:, 0].mean()}


def symnet_moves(method, network, f):
    attrs = len(method.v)
    every = f.repeat_interleave(attrs, 0)
    return distance(network(every, method.v.repeat(len(f), 1)), every).view(len(f), attrs)


def symnet(method, batch):
    config, task, a, o, b = method.config, method.task, batch.attr, batch.obj, method.other_attr(batch)

    def plus(f, attr):
        return method.add(f, method.v[attr])

    def minus(f, attr):
        return method.remove(f, method.v[attr])

    def p(logits, labels):
        return logits.softmax(1)[torch.arange(len(labels)), labels]

    def weights(side, labels):
        return -(torch.bincount(task.seen[:, side], task.seen_counts.double()) / task.seen_counts.sum())[labels].log()

    f = method.embedder(batch.x)
    pa, ma, pb, mb = plus(f, a), minus(f, a), plus(f, b), minus(f, b)
    axioms = [(minus(pa, a), ma), (plus(mb, b), pb), (plus(ma, a), f), (minus(pb, b), f), (minus(pa, b), plus(mb, a))]
    d_plus, d_minus = symnet_moves(method, method.add, f), symnet_moves(method, method.remove, f)
    attr = [p(method.attr_head(f), a), 1 - p(method.attr_head(ma), a), p(-d_plus, a), p(d_minus, a)]
    obj = [p(method.obj_head(h), o) for h in (f, ma, pb)]
    return {
        "attribute": config.attr_weight * (-weights(0, a) * sum(term.log() for term in attr)).mean(),
        "object": config.obj_weight * (-weights(1, o) * sum(term.log() for term in obj)).mean(),
        "triplet": config.triplet_weight * (hinge(f, pa, ma, config.margin) + hinge(f, mb, pb, config.margin)).mean(),
        "symmetry": config.symmetry_weight * (distance(pa, f).mean() + distance(mb, f).mean()),
        "axioms": config.axioms_weight * sum(distance(u, w).mean() for u, w in axioms),
        "object classifier": (-weights(1, o) * p(method.object_classifier(batch.x), o).log()).mean(),
    }


def compcos(method, batch):
    g = method.composer.linear(joined(method.words, method.seen))
    return {"ce": ce(method.config.scale * cos(method.image_embedder(batch.x), g), batch.pair)}


_graphs = {}


def graphemb_nodes(method):
    """Returns G for every pair node, seen pairs first, using the sparse adjacency matrix of the whole graph."""
    task = method.task
    words = len(task.attrs) + len(task.objs)
    if id(task) not in _graphs:
        pairs = torch.cat([task.seen, task.heldout])
        adjacency = torch.eye(words + len(pairs))
        for row, (attr, obj) in enumerate(pairs.tolist()):
            triangle = torch.tensor([attr, len(task.attrs) + obj, words + row])
            adjacency[triangle[:, None], triangle] = 1
        means = (task.attr_vectors[pairs[:, 0]] + task.obj_vectors[pairs[:, 1]]) / 2
        inputs = torch.cat([task.attr_vectors, task.obj_vectors, means])
        _graphs[id(task)] = task, (adjacency.to(inputs) / adjacency.sum(1, keepdim=True)).to_sparse(), inputs
    _, adjacency, inputs = _graphs[id(task)]
    hidden = method.first(adjacency @ method.dropout(inputs)).relu()
    g = adjacency @ (method.dropout(hidden) @ method.second.weight.T) + method.second.bias
    return (g / g.norm(dim=1, keepdim=True))[words:]


def graphemb(method, batch):
    return {"ce": ce(method.image_embedder(batch.x) @ graphemb_nodes(method)[: len(method.seen)].T, batch.pair)}


LOSSES = {
    "oadis": oadis,
    "attrop": attrop,
    "labelembed-plus": labelembed_plus,
    "tmn": tmn,
    "symnet": symnet,
    "compcos": compcos,
    "graphemb": graphemb,
}


def evaluate(scores, pairs, seen, labels):
    """Returns the standard metrics, by ranking all candidates again for each k and bias. Scores must not tie."""
    figures = {}
    seen_image, true = seen[labels], scores[torch.arange(len(labels)), labels]
    infinity = 2 * float(scores.max() - scores.min()) + 1
    for k in (1, 3, 5):

        def top(bias, k=k):
            return (scores + bias * ~seen).topk(k, dim=1).indices

        at_infinity = top(infinity)
        right = (at_infinity == labels[:, None]).any(1) & ~seen_image
        gaps = (scores[right][:, seen].topk(k, dim=1).values[:, -1] - true[right] - 1e-4).sort().values
        hits = [(top(float(bias)) == labels[:, None]).any(1) for bias in gaps[:: max(len(gaps) // 20, 1)]]
        hits = torch.stack([*hits, (at_infinity == labels[:, None]).any(1)]).double()
        s, u = hits[:, seen_image].mean(1), hits[:, ~seen_image].mean(1)
        same = (pairs[at_infinity] == pairs[labels][:, None]).any(1).double().mean(0)
        values = [torch.trapezoid(s, u), (2 * s * u / (s + u)).nan_to_num().max(), s.max(), u.max(), *same]
        names = ["auc", "hm", "seen", "unseen", "attr", "obj"]
        figures |= {f"{name}@{k}": 100 * float(value) for name, value in zip(names, values, strict=True)}
    return figures
