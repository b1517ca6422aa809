"""Means and statistics over some of a batch's samples, in shapes that do not depend on which."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

from czsl_bench import devices


def on_host(tensor: Tensor) -> bool:
    """Whether this tensor's values can be read at no cost: it is on the CPU, and the step is not being compiled.

    Only then may a step take a shortcut that depends on values, such as `unique` or indexing by a mask.
    """
    return not torch.compiler.is_compiling() and tensor.is_cpu and not devices.memory(tensor.device)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of a loss over the samples of the batch where `mask` [B] is true, or 0 if there are none.

    `values` has a number for each sample, or for each true one. Samples are counted over all ranks, so the
    gradient is that of one process; every rank must therefore make the same calls.
    """
    counts = torch.stack([mask.sum(), mask.new_full((), len(mask), dtype=torch.long)])
    if distributed.is_available() and distributed.is_initialized():
        distributed.all_reduce(counts)
    total = (values.where(mask, 0) if len(values) == len(mask) else values).sum()
    # The harness weighs each rank's losses by its share of the batch, which this undoes.
    return total * counts[1] / (counts[0].clamp(min=1) * len(mask))


class _SumOverRanks(torch.autograd.Function):
    """Every rank's loss depends on the sum, so its gradient is a sum over the ranks too."""

    @staticmethod
    def forward(_: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.forward(context, gradient)


def batch_mean(values: Tensor, mask: Tensor) -> Tensor:
    """[B, ...] to [...]: the mean over the samples of all ranks where `mask` [B] is true, or 0 if there are none.

    For a loss that is a function of such a mean. Gradients pass, and every rank must make the same calls.
    """
    total, count = values.where(mask.view(-1, *[1] * (values.dim() - 1)), 0).sum(0), mask.sum()
    if distributed.is_available() and distributed.is_initialized():
        total = _SumOverRanks.apply(total)
        distributed.all_reduce(count)
    return total / count.clamp(min=1)


def masked_batch_norm(norm: nn.BatchNorm1d, f: Tensor, counted: Tensor) -> Tensor:
    """`norm` in training on [B, positions, n], with the statistics of the samples where `counted` [B] is true."""
    assert norm.running_mean is not None and norm.running_var is not None and norm.momentum is not None

    def mean_over_counted(values: Tensor) -> Tensor:
        return values.where(counted[:, None], 0).sum(0) / counted.sum().clamp(min=1)

    over_ranks = isinstance(norm, nn.SyncBatchNorm)
    average = partial(batch_mean, mask=counted) if over_ranks else mean_over_counted
    precise = f.to(norm.weight.dtype)
    variances, means = torch.var_mean(precise, dim=1, correction=0)
    mean = average(means)
    variance = average(variances + (means - mean).square())
    with torch.no_grad():
        samples = counted.sum()
        if over_ranks:
            distributed.all_reduce(samples)
        values = (samples * f.shape[1]).to(mean.dtype)
        share = norm.momentum * values.clamp(max=1)
        # Through .data, or autograd would object: an earlier call of `norm` saved them, though it will not use them.
        norm.running_mean.data.lerp_(mean, share)
        norm.running_var.data.lerp_(variance * values / (values - 1).clamp(min=1), share)
        norm.get_buffer("num_batches_tracked").add_(1)
    scale = norm.weight * (variance.where(samples > 0, 1) + norm.eps).rsqrt()
    return torch.addcmul(norm.bias - mean * scale, precise, scale).to(f.dtype)


def where_counted(encode: Callable[[Tensor, Tensor | None], Tensor], x: Tensor, counted: Tensor) -> Tensor:
    """`encode(x, counted)`, whose other rows must not be used. A CPU leaves those out, and passes None for the mask."""
    if not on_host(counted):
        return encode(x, counted)
    if counted.all():
        return encode(x, None)
    encoded = encode(x[counted], None)
    return encoded.new_zeros(len(x), *encoded.shape[1:]).index_put((counted,), encoded)
