"""Layers and helper functions that several methods use. This module is public, like czsl_bench.api."""

from os import PathLike
from pathlib import Path

from czsl_bench.files import content_key
from czsl_bench.layers.grouped import grouped_product, grouped_solve
from czsl_bench.layers.masks import batch_mean, masked_batch_norm, masked_mean, on_host, where_counted
from czsl_bench.layers.modules import FeedForward, PairLinear, Words, cosines, head_count, lr_groups, mlp, triplet
from czsl_bench.layers.pairs import choose, feasibility, feasibility_thresholds, other_pairs, pair_table

__all__ = [
    "FeedForward",
    "PairLinear",
    "Words",
    "batch_mean",
    "choose",
    "cosines",
    "feasibility",
    "feasibility_thresholds",
    "grouped_product",
    "grouped_solve",
    "head_count",
    "image_id",
    "lr_groups",
    "masked_batch_norm",
    "masked_mean",
    "mlp",
    "on_host",
    "other_pairs",
    "pair_table",
    "triplet",
    "where_counted",
]


def image_id(path: str | PathLike[str]) -> int:
    """Returns the value of the input `"id"` for an image file. The id is a hash of its bytes, not of its name."""
    return content_key(Path(path).read_bytes())
