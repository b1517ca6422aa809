"""What a method may offer to `czsl-bench inspect`."""

from typing import Any, Literal, NamedTuple

from torch import Tensor


class Heatmap(NamedTuple):
    """A picture for `czsl-bench inspect`: [B, H, W] weights, laid over each image or over one of its partners."""

    title: str
    over: Literal["image", "same_attr", "same_obj"]
    weights: Tensor


class Retrieval(NamedTuple):
    """A picture for `czsl-bench inspect`: the images whose embeddings are nearest to each query, by cosine."""

    title: str
    pairs: Tensor  # [B, 2], what each query stands for
    queries: Any  # shaped as the result of embed_images
