"""Means and statistics over the masked samples of a batch. The tensor shapes do not depend on the mask's values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

from czsl_bench import devices


def on_host(tensor: Tensor) -> bool:
    """Returns whether a tensor's values can be read at no cost: it is on the CPU, and the step is not being compiled.

    Only in that case should a training step use an operation whose shape depends on values, such as `unique` or
    indexing with a mask.
    """
    return not torch.compiler.is_compiling() and tensor.is_cpu and not devices.memory(tensor.device)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Returns the mean of a loss over the samples where `mask` is true, or 0 if there are none.

    The samples are counted over all ranks, so that the gradient is the same as in a single process. Every rank must
    therefore make the same calls.

    Args:
        values: The loss of each of the B samples, or of each sample where `mask` is true.
        mask: The [B] boolean mask.
    """
    counts = torch.stack([mask.sum(), mask.new_full((), len(mask), dtype=torch.long)])
    if distributed.is_available() and distributed.is_initialized():
        distributed.all_reduce(counts)
    total = (values.where(mask, 0) if len(values) == len(mask) else values).sum()
    # The harness weights each rank's losses by its fraction of the batch. This factor cancels that weight.
    return total * counts[1] / (counts[0].clamp(min=1) * len(mask))


class _SumOverRanks(torch.autograd.Function):
    """Sums a tensor over all ranks. Every rank's loss depends on the sum, so the gradient is summed over ranks too."""

    @staticmethod
    def forward(_: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.forward(context, gradient)


def batch_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Returns the mean over the samples of all ranks where `mask` is true, or 0 if there are none.

    Use it for a loss that is a function of such a mean. It is differentiable, and every rank must make the same calls.

    Args:
        values: The [B, ...] values.
        mask: The [B] boolean mask.

    Returns:
        The mean, with the shape [...].
    """
    broadcast_mask = mask.view(-1, *[1] * (values.dim() - 1))
    total = values.where(broadcast_mask, 0).sum(0)
    count = mask.sum()
    if distributed.is_available() and distributed.is_initialized():
        total = _SumOverRanks.apply(total)
        distributed.all_reduce(count)
    return total / count.clamp(min=1)


def masked_batch_norm(norm: nn.BatchNorm1d, f: Tensor, counted: Tensor) -> Tensor:
    """Applies batch normalisation in training mode, with statistics from only some of the samples.

    Args:
        norm: The layer. Its running statistics are updated.
        f: The [B, positions, channels] features.
        counted: The [B] mask of the samples from which the statistics are computed.

    Returns:
        The normalised features, with the shape of `f`.
    """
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
        # An earlier call of `norm` saved these buffers for its backward pass, which does not use them. Writing through
        # .data avoids autograd's error about an in-place change.
        norm.running_mean.data.lerp_(mean, share)
        norm.running_var.data.lerp_(variance * values / (values - 1).clamp(min=1), share)
        norm.get_buffer("num_batches_tracked").add_(1)
    scale = norm.weight * (variance.where(samples > 0, 1) + norm.eps).rsqrt()
    return torch.addcmul(norm.bias - mean * scale, precise, scale).to(f.dtype)


def where_counted(encode: Callable[[Tensor, Tensor | None], Tensor], x: Tensor, counted: Tensor) -> Tensor:
    """Encodes the samples where a mask is true, and skips the others if that saves time.

    Args:
        encode: A function of the samples and their mask. On a CPU, it gets only the selected samples, and None as the
            mask. On other devices, it gets all samples and `counted`.
        x: The [B, ...] samples.
        counted: The [B] boolean mask.

    Returns:
        The [B, ...] result of `encode`. Do not use the rows where `counted` is false.
    """
    if not on_host(counted):
        return encode(x, counted)
    if counted.all():
        return encode(x, None)
    encoded = encode(x[counted], None)
    return encoded.new_zeros(len(x), *encoded.shape[1:]).index_put((counted,), encoded)
