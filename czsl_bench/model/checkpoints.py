"""Stores tensors and JSON notes in one safetensors file, with a checksum. Nothing is pickled."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from czsl_bench.errors import UserError
from czsl_bench.files import digest, write_atomically
from czsl_bench.model.vocabulary import Vocabulary
from czsl_bench.records.io import NewerFormat
from czsl_bench.records.migrations import checkpoint_notes

FORMAT = 2
Groups = Mapping[str, Mapping[str, Tensor]]


def snapshot(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns contiguous CPU copies of the tensors."""
    return {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in state.items()
    }


def checksum(tensors: Mapping[str, Tensor], notes: str = "") -> str:
    """Returns a CRC-32 of the notes and of the tensors' names, types, shapes and values."""
    total = zlib.crc32(notes.encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), total)
        total = zlib.crc32(_as_bytes(tensor), total)
    return str(total)


def weights_digest(weights: Mapping[str, Tensor]) -> str:
    """Returns the digest that identifies a saved model in its record, and in those of seeds that start from it."""
    names = sorted(weights)
    return digest(names, *(_as_bytes(weights[name]) for name in names))


def _as_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def save(path: Path, groups: Groups, notes: Mapping[str, Any]) -> None:
    """Writes named groups of tensors, and notes, to one file atomically."""
    tensors = snapshot({f"{group}/{name}": tensor for group, named in groups.items() for name, tensor in named.items()})
    text = json.dumps(notes)
    metadata = {"czsl_format": str(FORMAT), "notes": text, "checksum": checksum(tensors, text)}
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def load(path: Path) -> tuple[dict[str, dict[str, Tensor]], dict[str, Any]]:
    """Returns the groups of tensors and the notes in a file. Raises a UserError if it is missing or damaged."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
        if int(metadata["czsl_format"]) > FORMAT:
            raise NewerFormat(f"{path} is from a newer czsl-bench. Upgrade to read it.")
        if metadata["checksum"] != checksum(tensors, metadata["notes"]):
            raise ValueError("its checksum is wrong")
    except (safetensors.SafetensorError, OSError, KeyError, ValueError) as error:
        raise UserError(f"{path} is missing or damaged ({error}).") from None
    groups: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        group, _, name = key.partition("/")
        groups.setdefault(group, {})[name] = tensor
    return groups, checkpoint_notes(json.loads(metadata["notes"]))


def load_notes(path: Path) -> dict[str, Any]:
    """Reads a file's notes without its tensors, and so without checking its checksum."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return dict(json.loads((file.metadata() or {})["notes"]))
    except (safetensors.SafetensorError, OSError, KeyError, ValueError) as error:
        raise UserError(f"{path} is missing or damaged ({error}).") from None


def save_model(path: Path, weights: Mapping[str, Tensor], vocabulary: Vocabulary) -> None:
    """Saves a trained model's weights together with the vocabulary that is needed to build it again."""
    arrays = {name: torch.tensor(value) for name, value in vars(vocabulary).items() if isinstance(value, np.ndarray)}
    rest = {name: value for name, value in vars(vocabulary).items() if name not in arrays}
    save(path, {"weights": weights, "vocabulary": arrays}, rest)


def load_model(path: Path) -> tuple[dict[str, Tensor], Vocabulary]:
    """Returns the weights and the vocabulary that `save_model` has saved."""
    groups, notes = load(path)
    arrays = {name: tensor.numpy() for name, tensor in groups["vocabulary"].items()}
    shapes = {name: tuple(shape) for name, shape in notes["input_shapes"].items()}
    vocabulary = Vocabulary(
        tuple(notes["attrs"]), tuple(notes["objs"]), feature_dim=notes["feature_dim"], input_shapes=shapes, **arrays
    )
    return groups.get("weights", {}), vocabulary
