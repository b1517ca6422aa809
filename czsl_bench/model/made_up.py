"""Synthetic batches, with which a model can be tested without a dataset."""

import torch
from torch import Tensor

from czsl_bench.api import Batch, Partner
from czsl_bench.features.inputs import kind_of
from czsl_bench.model.building import ModelSpec


def made_up_batch(spec: ModelSpec, size: int) -> Batch:
    """Returns a batch of random inputs with real labels, in the form that a Model takes."""

    def made_up(name: str) -> Tensor:
        if kind_of(name) == "pixels":
            side = spec.settings.protocol.image_size
            return torch.randint(256, (size, side, side, 3), dtype=torch.uint8)
        shape = spec.vocabulary.input_shapes[name if name in spec.vocabulary.input_shapes else kind_of(name)]
        if name == "id":
            return torch.arange(size)
        if len(shape) == 3:
            channels, height, width = shape
            shape = (height, width, channels)
        return torch.rand(size, *shape)

    def inputs() -> dict[str, Tensor]:
        return {name: made_up(name) for name in spec.stored_inputs}

    seen = torch.tensor(spec.vocabulary.seen)
    needs = spec.needs
    pair = torch.arange(size) % len(seen)
    attr, obj = seen[pair].unbind(1)

    def partner() -> Partner:
        return Partner(inputs(), attr, obj, torch.ones(size, dtype=torch.bool))

    same_attr = partner() if needs.partners else None
    same_obj = partner() if needs.partners or needs.rare_partner else None
    return Batch(inputs(), attr, obj, pair, torch.arange(size), same_attr, same_obj)
