"""The names of a method's inputs, and what it takes to supply them."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from czsl_bench.api import Needs
from czsl_bench.errors import UserError, suggestion

STAGES = ("stage1", "stage2", "stage3", "stage4")
FEATURES = ("pooled", "maps", "tokens", *STAGES)  # what a backbone gives, and a bank can hold
BLOCK = "block"  # with a number: the input of that block of CLIP or SigLIP, which a bank can hold too
SECOND_VIEW = "_2"
_OF_A_VIEW = (*FEATURES, "pixels")
_NAMES = (*_OF_A_VIEW, *(kind + SECOND_VIEW for kind in _OF_A_VIEW), "id")


def input_names(needs: Needs) -> tuple[str, ...]:
    if isinstance(needs.inputs, str):
        raise UserError(f"Needs.inputs takes a tuple of names: write ('{needs.inputs}',).")
    for name in needs.inputs:
        if name not in _NAMES:
            raise UserError(f"Needs.inputs has no '{name}'. {suggestion(name, _NAMES)}")
    return tuple(needs.inputs) or ("pixels" if needs.image_tower else "maps" if needs.maps else "pooled",)


def kind_of(name: str) -> str:
    return name.removesuffix(SECOND_VIEW)


def feature_kinds(needs: Needs) -> tuple[str, ...]:
    """What the method reads from the backbone, of either view."""
    return tuple(dict.fromkeys(kind_of(name) for name in input_names(needs) if kind_of(name) in FEATURES))


def needs_pixels(needs: Needs) -> bool:
    return "pixels" in map(kind_of, input_names(needs))


def first_block(needs: Needs, depth: int) -> int:
    """The first that a method changes in an image tower of so many blocks."""
    if needs.last_blocks is None:
        return 0
    if needs.last_blocks < 0 or not (needs.image_tower and depth):
        raise UserError("Needs.last_blocks must not be negative, and needs the image_tower of CLIP or SigLIP.")
    is_share = isinstance(needs.last_blocks, float)
    return max(depth - math.ceil(round(needs.last_blocks * (depth if is_share else 1), 6)), 0)


def needs_second_view(needs: Needs) -> bool:
    return any(name.endswith(SECOND_VIEW) for name in input_names(needs))


def input_marks(needs: Needs) -> dict[str, Any]:
    """For a record. With pixels and no tower, or with ids, a method has features that are not the backbone's."""
    names = tuple(sorted(set(input_names(needs))))
    return {
        "reads_from_backbone": names,
        "test_time": needs.adapts,
        "own_network": "id" in names or (needs_pixels(needs) and not needs.image_tower),
    }


def input_shapes(needs: Needs, stored: Mapping[str, tuple[int, ...]], image_size: int) -> dict[str, tuple[int, ...]]:
    """As the method gets them, from the shapes in which the backbone gives them."""
    shapes = {kind: (shape[2], *shape[:2]) if len(shape) == 3 else shape for kind, shape in stored.items()}
    shapes |= {"pixels": (image_size, image_size, 3), "id": ()}
    return {name: shapes[kind_of(name)] for name in input_names(needs)}


def channels_first(name: str, x: Tensor) -> Tensor:
    """Maps keep their channels last in memory, so that a 1 x 1 convolution is one matrix product."""
    return x.permute(0, 3, 1, 2) if kind_of(name) in ("maps", *STAGES) else x


def as_x(inputs: Mapping[str, Tensor], needs: Needs) -> Any:
    """The method's x."""
    x = {name: channels_first(name, inputs[name]) for name in input_names(needs)}
    return x if needs.inputs else x.popitem()[1]
