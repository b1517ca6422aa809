"""The names of a method's inputs, and what the harness needs in order to supply them."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from czsl_bench.api import Needs
from czsl_bench.errors import UserError, suggestion

STAGES = ("stage1", "stage2", "stage3", "stage4")
FEATURES = ("pooled", "maps", "tokens", *STAGES)  # what a backbone gives, and a bank can hold
BLOCK = "block"  # a bank can also hold "block3", the input of block 3 of CLIP or SigLIP, and so on
SECOND_VIEW = "_2"
_VIEW_KINDS = (*FEATURES, "pixels")
_NAMES = (*_VIEW_KINDS, *(kind + SECOND_VIEW for kind in _VIEW_KINDS), "id")


def input_names(needs: Needs) -> tuple[str, ...]:
    """Returns the names of the inputs that a method asks for. Raises UserError for an unknown name."""
    if isinstance(needs.inputs, str):
        raise UserError(f"Needs.inputs takes a tuple of names: write ('{needs.inputs}',).")
    for name in needs.inputs:
        if name not in _NAMES:
            raise UserError(f"Needs.inputs has no '{name}'. {suggestion(name, _NAMES)}")
    if needs.inputs:
        return tuple(needs.inputs)
    if needs.image_tower:
        return ("pixels",)
    return ("maps",) if needs.maps else ("pooled",)


def kind_of(name: str) -> str:
    """Returns an input's name without the suffix of the second view."""
    return name.removesuffix(SECOND_VIEW)


def feature_kinds(needs: Needs) -> tuple[str, ...]:
    """Returns the kinds of backbone features that a method reads, in either view."""
    return tuple(dict.fromkeys(kind_of(name) for name in input_names(needs) if kind_of(name) in FEATURES))


def needs_pixels(needs: Needs) -> bool:
    return "pixels" in map(kind_of, input_names(needs))


def first_block(needs: Needs, depth: int) -> int:
    """Returns the index of the first block that a method changes, in an image tower with `depth` blocks."""
    if needs.last_blocks is None:
        return 0
    if needs.last_blocks < 0 or not (needs.image_tower and depth):
        raise UserError("Needs.last_blocks must not be negative, and needs the image_tower of CLIP or SigLIP.")
    is_share = isinstance(needs.last_blocks, float)
    return max(depth - math.ceil(round(needs.last_blocks * (depth if is_share else 1), 6)), 0)


def needs_second_view(needs: Needs) -> bool:
    return any(name.endswith(SECOND_VIEW) for name in input_names(needs))


def input_marks(needs: Needs) -> dict[str, Any]:
    """Returns the fields about a method's inputs for its record.

    A method that gets ids, or pixels without an image tower, uses features that do not come from the backbone.
    """
    names = tuple(sorted(set(input_names(needs))))
    return {
        "reads_from_backbone": names,
        "test_time": needs.adapts,
        "own_network": "id" in names or (needs_pixels(needs) and not needs.image_tower),
    }


def input_shapes(needs: Needs, stored: Mapping[str, tuple[int, ...]], image_size: int) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each input for one image, given the shapes in which the backbone returns features."""
    shapes = {kind: (shape[2], *shape[:2]) if len(shape) == 3 else shape for kind, shape in stored.items()}
    shapes |= {"pixels": (image_size, image_size, 3), "id": ()}
    return {name: shapes[kind_of(name)] for name in input_names(needs)}


def channels_first(name: str, x: Tensor) -> Tensor:
    """Returns maps as [B, C, H, W]. The channels stay last in memory, so a 1 x 1 convolution is one matrix product."""
    return x.permute(0, 3, 1, 2) if kind_of(name) in ("maps", *STAGES) else x


def as_x(inputs: Mapping[str, Tensor], needs: Needs) -> Any:
    """Returns the `x` that a method gets: a dict if `Needs.inputs` is set, and otherwise one tensor."""
    x = {name: channels_first(name, inputs[name]) for name in input_names(needs)}
    return x if needs.inputs else x.popitem()[1]
