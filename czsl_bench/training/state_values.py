"""Describes a Python value as JSON and tensors, and makes the value again from that. Nothing is ever unpickled."""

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
    tree: Any = None
    is_plain: bool = True  # whether the tree is enough to make the value again
    can_be_filled: bool = False  # whether the tree is enough to put the value into an object of its own kind
    mutables: list[int] = field(default_factory=list)  # the ids of the objects in it that can change, outermost first
    tensor_keys: list[str] = field(default_factory=list)

    def can_be_restored(self, in_place: bool) -> bool:
        return self.can_be_filled if in_place else self.is_plain


class Describer:
    def __init__(self, known: Mapping[str, object]) -> None:
        """`known` are objects that are described by their names alone."""
        self._names = {id(value): name for name, value in known.items()}
        self._open: set[int] = set()  # the containers that are being described
        self.tensors: dict[str, Tensor] = {}  # by checksum

    def describe(self, value: object) -> Described:
        described = Described()
        # These two can be restored only into an object that exists.
        if isinstance(value, _GENERATORS):
            described.mutables.append(id(value))
            described.tree = {"generator": self._tree(_generator_state(value), Described(), described.tensor_keys)}
            described.is_plain, described.can_be_filled = False, True
        elif type(value) is defaultdict:
            described.tree = self._mapping(value, described, described.tensor_keys)
            described.is_plain, described.can_be_filled = False, described.is_plain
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
            whole.mutables += [id(value)] if isinstance(value, np.ndarray) else []
            key = self._key(torch.from_numpy(np.array(value)), keys)
            return {"array": key, "is_scalar": isinstance(value, np.generic)}
        is_container = kind in _SEQUENCES.values() or (kind in _MAPPINGS.values() and kind is not defaultdict)
        if is_container and id(value) not in self._open:
            return (self._mapping if isinstance(value, dict) else self._sequence)(value, whole, keys)
        whole.is_plain = False
        return {"other": self._fingerprint(value)}

    def _sequence(self, value: Any, whole: Described, keys: list[str]) -> Any:
        whole.mutables += [] if isinstance(value, tuple | frozenset) else [id(value)]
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
        """Returns something that changes when the value does. Such a value cannot be saved."""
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

        with suppress(Exception):  # any object's own code can refuse
            pickler = Pickler(file := io.BytesIO())
            pickler.dump(value)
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
    def __init__(self, known: Mapping[str, object], tensors: Mapping[str, Tensor], device: torch.device) -> None:
        self._known, self._tensors, self._device = known, tensors, device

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
            (target.update if isinstance(target, set) else target.extend)(items)

    def _dict(self, tree: Any) -> dict[Any, Any]:
        return {self.new(key): self.new(item) for key, item in tree["items"]}


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
