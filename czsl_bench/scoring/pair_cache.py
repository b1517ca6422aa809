"""Keeps the pairs' embeddings from one group of images to the next."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

MOST_BYTES = 500_000_000


class PairCache:
    """Holds blocks of pair embeddings in CPU memory, up to MOST_BYTES. Further blocks are embedded for each group."""

    def __init__(self) -> None:
        self._blocks: dict[bytes, Any] = {}
        self._bytes = 0

    def embeddings(self, pairs: Tensor, embed: Callable[[], Any], device: torch.device) -> Any:
        """Returns the embeddings of `pairs`, which must be on the CPU. It calls `embed` if they are not cached."""
        key = pairs.numpy().tobytes()
        if key in self._blocks:
            return tree_map(lambda tensor: tensor.to(device), self._blocks[key])
        embedded = embed()
        size = sum(tensor.nbytes for tensor in tree_leaves(embedded))
        if self._bytes + size <= MOST_BYTES:
            self._blocks[key] = tree_map(Tensor.cpu, embedded)
            self._bytes += size
        return embedded
