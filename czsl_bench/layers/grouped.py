"""Multiplies each vector by the matrix that an index selects, without making a copy of the matrix for each vector.

On a CPU, only the selected matrices are used, so the shapes depend on the index's values. On other devices, all shapes
are fixed.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from czsl_bench.layers.masks import on_host


def grouped_product(matrices: Tensor, index: Tensor, vectors: Tensor) -> Tensor:
    """Returns `matrices[index[i]] @ vectors[i]` for each i, without copying a matrix for each vector.

    Args:
        matrices: The [M, outputs, inputs] matrices.
        index: The [B] index of the matrix for each vector.
        vectors: The [B, inputs] vectors.

    Returns:
        The [B, outputs] products.
    """
    if on_host(index):
        return _by_matrix(torch.bmm, matrices, index, vectors)
    return _tiled_product(matrices, index, vectors)


def grouped_solve(matrices: Tensor, index: Tensor, vectors: Tensor) -> Tensor:
    """Returns `inverse(matrices[index[i]]) @ vectors[i]` for each i.

    Args:
        matrices: The [M, width, width] invertible matrices.
        index: The [B] index of the matrix for each vector.
        vectors: The [B, width] vectors.

    Returns:
        The [B, width] solutions.
    """
    vectors = vectors.to(matrices.dtype)
    if on_host(index):
        return _by_matrix(partial(_batched_lu, torch.linalg.solve), matrices, index, vectors)
    # Unlike inv, inv_ex does not wait for the GPU to report a singular matrix. Such a matrix gives NaN or infinity.
    inverses = _batched_lu(lambda batch: torch.linalg.inv_ex(batch)[0], matrices)
    return _tiled_product(inverses, index, vectors)


def _by_matrix(
    operation: Callable[[Tensor, Tensor], Tensor], matrices: Tensor, index: Tensor, vectors: Tensor
) -> Tensor:
    """Collects the vectors of each selected matrix as columns, and applies `operation` to all matrices at once."""
    used, group = index.unique(return_inverse=True)
    place = F.one_hot(group).cumsum(0).gather(1, group[:, None])[:, 0] - 1
    columns = vectors.new_zeros(len(used), int(place.max()) + 1, vectors.shape[1]).index_put((group, place), vectors)
    matrices = matrices if len(used) == len(matrices) else matrices.index_select(0, used)
    return operation(matrices, columns.transpose(1, 2).to(matrices.dtype))[group, :, place]


def _batched_lu(operation: Callable[..., Tensor], *batches: Tensor) -> Tensor:
    """Applies an operation that uses an LU factorisation to a batch of matrices.

    With several CPU threads, torch factorises a batch of large matrices wrongly (pytorch/pytorch#142815). In that case
    the matrices are processed one at a time.
    """
    if batches[0].is_cpu and (not on_host(batches[0]) or torch.get_num_threads() > 1):
        return torch.stack([operation(*arguments) for arguments in zip(*batches, strict=True)])
    return operation(*batches)


def _tiled_product(matrices: Tensor, index: Tensor, vectors: Tensor) -> Tensor:
    """Computes `grouped_product` with fixed shapes.

    The vectors of each matrix are packed into tiles of equal size. There are at most twice as many tiles as matrices.
    """
    size = -(-len(index) // len(matrices))  # the quotient, rounded up
    tile_count = min(len(index) // size + len(matrices), len(index))
    counts = index.new_zeros(len(matrices)).index_add(0, index, torch.ones_like(index))
    tiles = (counts + size - 1) // size
    padding = tiles * size - counts
    # A vector's position is its rank when sorted by matrix, plus the padding of all earlier matrices.
    place = index.argsort(stable=True).argsort() + (padding.cumsum(0) - padding)[index]
    owner = (tiles.cumsum(0) <= torch.arange(tile_count, device=index.device)[:, None]).sum(1) % len(matrices)
    rows = vectors.new_zeros(tile_count * size, vectors.shape[1]).index_put((place,), vectors)
    products = rows.view(tile_count, size, -1) @ matrices.index_select(0, owner).mT
    return products.flatten(0, 1).index_select(0, place)
