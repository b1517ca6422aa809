"""Converts a Python value into JSON and tensors, and restores it from them. Nothing is ever unpickled."""

import io
import json
import pickle
import random
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from czsl_bench.model.checkpoints import checksum

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, defaultdict)}
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_ARRAY_TYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")


@dataclass
class Described:
    """The description of one value. `tree` is its JSON form, which refers to tensors by their checksums."""

    tree: Any = None
    is_plain: bool = True  # whether a new object with this value can be made from the tree
    can_be_filled: bool = False  # whether an existing object of the same type can be given this value
    mutables: list[int] = field(default_factory=list)  # the ids of its mutable objects, outermost first
    tensor_keys: list[str] = field(default_factory=list)

    def can_be_restored(self, in_place: bool) -> bool:
        return self.can_be_filled if in_place else self.is_plain


class Describer:
    """Describes values, and collects their tensors. The objects in `known` are described only by their names."""

    def __init__(self, known: Mapping[str, object]) -> None:
        self._names = {id(value): name for name, value in known.items()}
        self._open: set[int] = set()  # the containers that are being described
        self.tensors: dict[str, Tensor] = {}  # by checksum

    def describe(self, value: object) -> Described:
        """Returns the description of a value, and adds its tensors to `self.tensors`."""
        described = Described()
        # A random generator and a defaultdict can be restored only into an existing object.
        if isinstance(value, _GENERATORS):
            described.mutables.append(id(value))
            described.tree = {"generator": self._tree(_generator_state(value), Described(), described.tensor_keys)}
            described.is_plain = False
            described.can_be_filled = True
        elif type(value) is defaultdict:
            described.tree = self._mapping(value, described, described.tensor_keys)
            described.can_be_filled = described.is_plain
            described.is_plain = False
        else:
            described.tree = self._tree(value, described, described.tensor_keys)
            described.can_be_filled = described.is_plain and not isinstance(value, tuple | frozenset)
        return described

    def _tree(self, value: Any, whole: Described, keys: list[str]) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if id(value) in self._names:
            return {"known": self._names[id(value)]}
        if isinstance(value, Tensor) and value.layout == torch.strided:
            whole.mutables.append(id(value))
            learns = value.requires_grad and value.is_leaf
            return {"tensor": self._key(value, keys), "on_cpu": value.is_cpu, "learns": learns}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.name in _ARRAY_TYPES:
            if isinstance(value, np.ndarray):
                whole.mutables.append(id(value))
            key = self._key(torch.from_numpy(np.array(value)), keys)
            return {"array": key, "is_scalar": isinstance(value, np.generic)}
        is_container = kind in _SEQUENCES.values() or (kind in _MAPPINGS.values() and kind is not defaultdict)
        if is_container and id(value) not in self._open:
            if isinstance(value, dict):
                return self._mapping(value, whole, keys)
            return self._sequence(value, whole, keys)
        whole.is_plain = False
        return {"other": self._fingerprint(value)}

    def _sequence(self, value: Any, whole: Described, keys: list[str]) -> Any:
        if not isinstance(value, tuple | frozenset):
            whole.mutables.append(id(value))
        self._open.add(id(value))
        items = [self._tree(item, whole, keys) for item in value]
        self._open.discard(id(value))
        if isinstance(value, set | frozenset):
            items.sort(key=json.dumps)
        return {"sequence": type(value).__name__, "items": items, "most": getattr(value, "maxlen", None)}

    def _mapping(self, value: Any, whole: Described, keys: list[str]) -> Any:
        whole.mutables.append(id(value))
        self._open.add(id(value))
        items = [[self._tree(key, whole, keys), self._tree(item, whole, keys)] for key, item in value.items()]
        self._open.discard(id(value))
        return {"mapping": type(value).__name__, "items": items}

    def _key(self, tensor: Tensor, keys: list[str]) -> str:
        key = checksum({"": tensor})
        self.tensors[key] = tensor.detach()
        keys.append(key)
        return key

    def _fingerprint(self, value: object) -> object:
        """Returns a fingerprint of a value that cannot be saved, so that its changes can still be detected."""
        if isinstance(value, Tensor):
            return checksum({"": value.detach().to_sparse_coo().coalesce().values()})
        names = self._names

        class Pickler(pickle.Pickler):
            def persistent_id(self, item: object) -> object:
                if isinstance(item, FunctionType):  # the variables of a closure are its state
                    cells = [] if item.__module__.startswith(("torch", "pydantic")) else item.__closure__ or ()
                    return [item.__qualname__, *map(_plain_content, cells)]
                if isinstance(item, type | ModuleType | MethodType):
                    return item.__name__
                return names.get(id(item))

        with suppress(Exception):  # pickling runs the object's own code, which can raise any error
            file = io.BytesIO()
            Pickler(file).dump(value)
            return zlib.crc32(file.getvalue())
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            return random.SystemRandom().random()  # a generator hides its state, so it always counts as changed
        return type(value).__name__


def _plain_content(cell: Any) -> str:
    content = cell.cell_contents
    return repr(content) if isinstance(content, int | float | str | list | dict | set) else ""


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    state = generator.bit_generator.state if isinstance(generator, np.random.Generator) else generator.get_state(False)
    return json.loads(json.dumps(state, default=np.ndarray.tolist))


class Restorer:
    """Restores values from the trees and the tensors that a Describer has made."""

    def __init__(self, known: Mapping[str, object], tensors: Mapping[str, Tensor], device: torch.device) -> None:
        self._known = known
        self._tensors = tensors
        self._device = device

    def new(self, tree: Any) -> Any:
        """Returns a new object with the described value."""
        if not isinstance(tree, dict):
            return tree
        if "known" in tree:
            return self._known[tree["known"]]
        if "tensor" in tree:
            tensor = self._tensors[tree["tensor"]].to("cpu" if tree["on_cpu"] else self._device, copy=True)
            return tensor.requires_grad_(tree["learns"])
        if "array" in tree:
            array = self._tensors[tree["array"]].numpy().copy()
            return array[()] if tree["is_scalar"] else array
        if "mapping" in tree:
            return _MAPPINGS[tree["mapping"]](self._dict(tree))
        items = [self.new(item) for item in tree["items"]]
        return deque(items, tree["most"]) if tree["sequence"] == "deque" else _SEQUENCES[tree["sequence"]](items)

    def fill(self, target: Any, tree: Any) -> None:
        """Puts the described value into an object that exists, which other variables may share."""
        if isinstance(target, _GENERATORS):
            _set_generator_state(target, self.new(tree["generator"]))
        elif isinstance(target, Tensor):
            value = self.new(tree).detach()
            if value.shape == target.shape:
                target.detach().copy_(value)
            else:
                target.data = value
        elif isinstance(target, np.ndarray):
            target[...] = self.new(tree)
        elif isinstance(target, dict):
            items = self._dict(tree)
            target.clear()
            for key, item in items.items():
                target[key] = item
        else:
            items = self.new(tree)
            target.clear()
            if isinstance(target, set):
                target.update(items)
            else:
                target.extend(items)

    def _dict(self, tree: Any) -> dict[Any, Any]:
        return {self.new(key): self.new(item) for key, item in tree["items"]}


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
