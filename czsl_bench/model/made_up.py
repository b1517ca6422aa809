"""Made-up batches, for trying a model without a dataset."""

import torch
from torch import Tensor

from czsl_bench.api import Batch, Partner
from czsl_bench.features.inputs import kind_of
from czsl_bench.model.building import ModelSpec


def made_up_batch(spec: ModelSpec, size: int) -> Batch:
    """Random inputs and real labels, in the form that a Model takes."""

    def made_up(name: str) -> Tensor:
        if kind_of(name) == "pixels":
            side = spec.settings.protocol.image_size
            return torch.randint(256, (size, side, side, 3), dtype=torch.uint8)
        shape = spec.vocabulary.input_shapes[name if name in spec.vocabulary.input_shapes else kind_of(name)]
        return (
            torch.arange(size)
            if name == "id"
            else torch.rand(size, *((*shape[1:], shape[0]) if len(shape) == 3 else shape))
        )

    def inputs() -> dict[str, Tensor]:
        return {name: made_up(name) for name in spec.stored_inputs}

    seen, needs = torch.tensor(spec.vocabulary.seen), spec.needs
    pair = torch.arange(size) % len(seen)
    attr, obj = seen[pair].unbind(1)
    same_attr, same_obj = (
        Partner(inputs(), attr, obj, torch.ones(size, dtype=torch.bool)) if wanted else None
        for wanted in (needs.partners, needs.partners or needs.rare_partner)
    )
    return Batch(inputs(), attr, obj, pair, torch.arange(size), same_attr, same_obj)
