"""Each vector with a matrix of its own, without a copy of that matrix for each.

A CPU takes only the matrices in use, which needs shapes that depend on values. Other devices keep fixed shapes.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from czsl_bench.layers.masks import on_host


def grouped_product(matrices: Tensor, index: Tensor, vectors: Tensor) -> Tensor:
    """matrices[index[i]] @ vectors[i] for each i."""
    if on_host(index):
        return _by_matrix(torch.bmm, matrices, index, vectors)
    return _tiled_product(matrices, index, vectors)


def grouped_solve(matrices: Tensor, index: Tensor, vectors: Tensor) -> Tensor:
    """As `grouped_product`, with each matrix's inverse."""
    vectors = vectors.to(matrices.dtype)
    if on_host(index):
        return _by_matrix(partial(_batched_lu, torch.linalg.solve), matrices, index, vectors)
    # Unlike inv, inv_ex does not wait to learn whether a matrix is singular. The result is then not finite.
    return _tiled_product(_batched_lu(lambda some: torch.linalg.inv_ex(some)[0], matrices), index, vectors)


def _by_matrix(
    operation: Callable[[Tensor, Tensor], Tensor], matrices: Tensor, index: Tensor, vectors: Tensor
) -> Tensor:
    used, group = index.unique(return_inverse=True)
    place = F.one_hot(group).cumsum(0).gather(1, group[:, None])[:, 0] - 1
    columns = vectors.new_zeros(len(used), int(place.max()) + 1, vectors.shape[1]).index_put((group, place), vectors)
    matrices = matrices if len(used) == len(matrices) else matrices.index_select(0, used)
    return operation(matrices, columns.transpose(1, 2).to(matrices.dtype))[group, :, place]


def _batched_lu(operation: Callable[..., Tensor], *batches: Tensor) -> Tensor:
    """On several CPU threads torch factorises a batch of wide matrices wrongly (pytorch/pytorch#142815)."""
    if batches[0].is_cpu and (not on_host(batches[0]) or torch.get_num_threads() > 1):
        return torch.stack([operation(*arguments) for arguments in zip(*batches, strict=True)])
    return operation(*batches)


def _tiled_product(matrices: Tensor, index: Tensor, vectors: Tensor) -> Tensor:
    """Each matrix's vectors fill tiles of one size, of which there are at most twice as many as matrices."""
    size = -(-len(index) // len(matrices))
    tile_count = min(len(index) // size + len(matrices), len(index))
    counts = index.new_zeros(len(matrices)).index_add(0, index, torch.ones_like(index))
    tiles = (counts + size - 1) // size
    padding = tiles * size - counts
    # In the order of the matrices, a vector lies behind the padding of all those before its own.
    place = index.argsort(stable=True).argsort() + (padding.cumsum(0) - padding)[index]
    owner = (tiles.cumsum(0) <= torch.arange(tile_count, device=index.device)[:, None]).sum(1) % len(matrices)
    rows = vectors.new_zeros(tile_count * size, vectors.shape[1]).index_put((place,), vectors)
    products = rows.view(tile_count, size, -1) @ matrices.index_select(0, owner).mT
    return products.flatten(0, 1).index_select(0, place)
