"""Runs one block of CLIP or SigLIP layer by layer, so that it can use adapters and cached keys and values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from czsl_bench.api import Adapt


def run_block(
    block: Any,
    index: int,
    states: Tensor,
    adapt: Adapt | None,
    earlier: Sequence[Tensor] = (),
    mask: Tensor | None = None,
    last_only: bool = False,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Returns the new [B, L, width] states, and the keys and values, which start with the `earlier` ones."""
    attention = block.self_attn
    normed = block.layer_norm1(states)
    keys, values = attention.k_proj(normed), attention.v_proj(normed)
    if earlier:
        keys, values = torch.cat([earlier[0], keys], dim=1), torch.cat([earlier[1], values], dim=1)
    if last_only:
        states = states[:, -1:]
        normed = normed[:, -1:]
        mask = None if mask is None else mask[:, :, -1:]
    heads = [
        x.unflatten(2, (attention.num_heads, -1)).transpose(1, 2) for x in (attention.q_proj(normed), keys, values)
    ]
    attended = F.scaled_dot_product_attention(heads[0], heads[1], heads[2], mask).transpose(1, 2).flatten(2)

    def add_residual(sublayer: int, residual: Tensor, output: Tensor) -> Tensor:
        return residual + output if adapt is None else residual + output + adapt(index, sublayer, residual, output)

    states = add_residual(0, states, attention.out_proj(attended))
    return add_residual(1, states, block.mlp(block.layer_norm2(states))), (keys, values)


def recomputed(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Calls a function with gradient checkpointing, so the backward pass recomputes its activations."""
    if not torch.is_grad_enabled():
        return function(*arguments, **options)
    return checkpoint(function, *arguments, use_reentrant=False, **options)
