"""Measures the cost of inference for one image: from its pixels to its scores for all candidate pairs of test."""

import logging
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from czsl_bench.features.backbones import backbone_of
from czsl_bench.features.backbones.text_tower import HfTextEncoder
from czsl_bench.features.inputs import feature_kinds, input_names, kind_of
from czsl_bench.runtime import heartbeat
from czsl_bench.scoring import blockwise
from czsl_bench.scoring.evaluator import Evaluator

log = logging.getLogger(__name__)
_TIMED_PASSES = 3
# torch's FLOP counter covers attention only on a GPU, so we add the CPU kernel.
_ON_A_CPU = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, v, *_, **__: sdpa_flop_count(q, k, v)
}


def inference_costs(evaluator: Evaluator) -> dict[str, float]:
    """Returns the number of parameters, the FLOPs and the latency, or an empty dict if measuring fails.

    The cost of embedding the pairs is not counted, because it can be done in advance. A failure here does not lose the
    seed's results.
    """
    trained = [parameter for parameter in evaluator.model.parameters() if parameter.requires_grad]
    # torch's FLOP counter fails on a view of a trainable parameter that was taken under no_grad.
    evaluator.model.requires_grad_(False)
    try:
        return _measured(evaluator)
    except Exception as error:
        log.info(f"The costs of inference could not be measured: {error!r}")
        return {}
    finally:
        for parameter in trained:
            parameter.requires_grad_()


@torch.no_grad()
def _measured(evaluator: Evaluator) -> dict[str, float]:
    model = evaluator.model
    method = model.method
    device = evaluator.rank.device
    experiment = evaluator.experiment
    protocol = experiment.settings.protocol
    split = experiment.dataset.split
    kinds = () if protocol.finetune else feature_kinds(model.needs)
    frozen = backbone_of(protocol).to(device) if kinds else None
    codes = np.concatenate([split.seen, split.unseen(protocol.world, "test")])
    blockwise.start(model)
    pairs = method.embed_pairs(torch.tensor(split.decode(codes[: blockwise.PAIR_BLOCK]), device=device))
    blocks = len(codes) / min(len(codes), blockwise.PAIR_BLOCK)
    pixels = torch.zeros(1, protocol.image_size, protocol.image_size, 3, dtype=torch.uint8, device=device)
    given = {"pixels": pixels, "id": torch.tensor(experiment.dataset.images("val").keys[:1], device=device)}

    def embed() -> Any:
        found = given | (frozen(pixels, kinds) if frozen else {})
        names = experiment.model_spec.stored_inputs if protocol.finetune else input_names(model.needs)
        return method.embed_images(model.features({name: found[kind_of(name)] for name in names}))

    image = embed()
    # Each step comes with the number of times that one image needs it.
    steps = [(embed, 1.0), (lambda: method.score(*blockwise.copies((image, pairs))), blocks)]
    text = method.task.text.tower if isinstance(method.task.text, HfTextEncoder) else None
    parameters = {p for module in (model, frozen, text) if module is not None for p in module.parameters()}
    return {
        "total_params": sum(parameter.numel() for parameter in parameters),
        "flops": math.fsum(times * _flops(step) for step, times in steps),
        "latency": math.fsum(times * _seconds(step, device) for step, times in steps),
    }


def _flops(step: Callable[[], object]) -> int:
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # the fast path hides its products from the counter
    try:
        with FlopCounterMode(display=False, custom_mapping=_ON_A_CPU) as counter:
            step()
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)
    return counter.get_total_flops()


def _seconds(step: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        heartbeat.beat()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    taken = []
    for _ in range(_TIMED_PASSES):
        started = now()
        step()
        taken.append(now() - started)
    return statistics.median(taken)
