"""The pictures that a method can return to `czsl-bench inspect`."""

from typing import Any, Literal, NamedTuple

from torch import Tensor


class Heatmap(NamedTuple):
    """A picture that shows a map of weights, such as attention, on top of each image."""

    title: str
    """The title of the picture."""
    over: Literal["image", "same_attr", "same_obj"]
    """The image under the map: the batch's own image, or one of its two partners."""
    weights: Tensor
    """The [B, H, W] weights."""


class Retrieval(NamedTuple):
    """A picture that shows, for each query, the images whose embeddings have the highest cosine similarity to it."""

    title: str
    """The title of the picture."""
    pairs: Tensor
    """The [B, 2] attribute and object indices of the pair that each query represents."""
    queries: Any
    """The query embeddings, in the same form as the result of `Method.embed_images`."""
