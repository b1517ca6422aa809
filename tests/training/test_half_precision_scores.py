"""The check that scores do not depend on their batch, for a method with its own bfloat16 autocast."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from czsl_bench.api import Method
from czsl_bench.conformance import checks
from czsl_bench.scoring import blockwise, rules
from czsl_bench.scoring.rounding import uses_half_precision
from czsl_bench.scoring.summarizing import summarize
from support import PLUGIN, check_faults, write

SIDE, WIDTH = 12, 64
SPLIT = SimpleNamespace(seen=np.arange(0, SIDE**2, 2), decode=lambda codes: np.stack(np.divmod(codes, SIDE), axis=1))
UNSEEN = np.arange(1, SIDE**2, 2)


class KernelsByShape(TorchDispatchMode):
    """Like a GPU, it splits a bfloat16 product's sum by the number of rows, and rounds each partial sum."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is not torch.ops.aten.mm.default or args[0].dtype != torch.bfloat16:
            return func(*args, **(kwargs or {}))
        left, right = (matrix.float() for matrix in args)
        parts = len(left).bit_length()
        slices = zip(left.tensor_split(parts, 1), right.tensor_split(parts), strict=True)
        return sum((one @ other).bfloat16().float() for one, other in slices).bfloat16()


class Towers(Method):
    def __init__(self, depth, fault=lambda images, pairs: images @ pairs.T):
        super().__init__(
            SimpleNamespace(seen=torch.tensor(SPLIT.decode(SPLIT.seen)), image_tower=None, text_tower=None), None
        )
        self.words, self.fault = torch.randn(2, SIDE, WIDTH), fault
        self.weights = nn.Parameter(torch.randn(2, depth, 2, WIDTH, WIDTH) * 2 / WIDTH**0.5)

    def tower(self, side, x):
        with torch.autocast("cpu", torch.bfloat16):
            x = x.bfloat16()
            for up, down in self.weights[side]:
                x = x + F.gelu(F.layer_norm(x, [WIDTH]) @ up) @ down
        return F.normalize(x.float(), dim=1)

    def embed_images(self, x):
        return self.tower(0, x)

    def embed_pairs(self, pairs):
        return self.tower(1, self.words[0, pairs[:, 0]] + self.words[1, pairs[:, 1]])

    def score(self, images, pairs):
        return self.fault(20 * images, pairs)


@torch.no_grad()
def verdict(seed, *arguments):
    torch.manual_seed(seed)
    method, x = Towers(*arguments), torch.randn(64, WIDTH)
    labels = torch.randint(SIDE**2, (64,)).numpy()
    with KernelsByShape():
        (summary,) = summarize(method, method.embed_images(x), labels, SPLIT, UNSEEN, [None])
        return rules.dependent_scores(
            lambda rows, pairs: blockwise.all_scores(method, method.embed_images(x[rows]), pairs, None), summary
        )


def test_an_honest_method_passes_where_float32s_tolerance_would_refuse_it(monkeypatch):
    assert not any(verdict(seed, 12) for seed in range(5))
    monkeypatch.setattr(rules, "uses_half_precision", lambda _: False)
    assert any(verdict(seed, 12) for seed in range(5))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda images, pairs: (images @ pairs.T).log_softmax(1), "other pairs of its block"),
        (lambda images, pairs: (images @ pairs.T).softmax(1), "other pairs of its block"),
        (lambda images, pairs: (images - images.mean(0)) @ pairs.T, "other images of its batch"),
        (lambda images, pairs: F.dropout(images, 0.5) @ pairs.T, "Two calls give different scores"),
    ],
)
def test_a_planted_fault_still_fails(fault, cause):
    assert cause in verdict(0, 2, fault)


def test_a_banks_float16_does_not_count_as_half_precision():
    stored = torch.ones(4, 4).half()
    assert not uses_half_precision(lambda: stored[:2].clone().float() @ stored.float())
    assert uses_half_precision(lambda: F.linear(stored, stored).float())


IN_BFLOAT16 = """
    def embed_images(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return (x @ self.image.weight.T).float() + self.image.bias

    def score(self, images, pairs):
        return {}
"""


@pytest.mark.parametrize(
    ("scores", "cause"),
    [
        ("images @ pairs.T", None),
        ("(images - images.mean(0)) @ pairs.T", "other images"),
        ("(images @ pairs.T).log_softmax(1)", "other pairs"),
    ],
)
def test_check_tells_rounding_from_a_fault(scores, cause, monkeypatch):
    name = "scores do not depend on batch, block or order"
    monkeypatch.setattr(checks, "_CHECKS", {name: checks._CHECKS[name]})
    write("methods/mine.py", PLUGIN + IN_BFLOAT16.format(scores))
    with KernelsByShape():
        fault = check_faults("mine").get(name)
    assert cause in fault if cause else fault is None
