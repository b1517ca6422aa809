"""Saves and restores the state that a method keeps outside its `state_dict`.

This state is the method's plain attributes and non-persistent buffers, those of its helper objects, and the variables
of its classes and modules. A checkpoint holds everything that has changed since the method was built, so that a resumed
seed gives the same result as an uninterrupted one.
"""

import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from czsl_bench.api import Task
from czsl_bench.model.module import Model
from czsl_bench.plugins.registry import built_in_modules
from czsl_bench.training.state_values import Described, Describer, Restorer

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_ABSENT = Described({"absent": True}, is_plain=True)


@dataclass(frozen=True)
class _Variable:
    owner: object
    name: str
    value: object
    described: Described


@dataclass(frozen=True)
class Changes:
    """The variables that have changed since the method was built."""

    values: dict[str, Any]  # the new values by name, in a form that JSON can hold
    tensors: dict[str, Tensor]  # the tensors that the values refer to
    unsaveable: list[str]  # the names of the changed variables that cannot be saved

    @property
    def names(self) -> list[str]:
        return sorted([*self.values, *self.unsaveable])


class MethodState:
    """Tracks a method's variables. Create it after the method and its optimisers are built, and before any training."""

    def __init__(self, model: Model, optimizers: Mapping[str, object]) -> None:
        self._model = model
        self._optimizers = optimizers
        classes = [kind for kind in type(model.method).__mro__ if _package(kind.__module__) not in _LIBRARIES]
        self._packages = {_package(kind.__module__) for kind in classes}
        self._views: dict[str, object] = {}
        self._views = self._views_of_saved_tensors()
        describer = Describer(self._known())
        self._as_built = self._variables(describer)
        self._tensors_as_built = {key: tensor.to("cpu", copy=True) for key, tensor in describer.tensors.items()}

    def changes(self) -> Changes:
        """Returns the variables that differ from when the method was built."""
        describer = Describer(self._known())
        now = self._variables(describer)
        uses = Counter(item for variable in now.values() for item in variable.described.mutables)
        values = {}
        keys: set[str] = set()
        unsaveable = []
        for name in self._changed(now):
            described = now[name].described if name in now else _ABSENT
            in_place = self._is_changed_in_place(name, now)
            # A restored value is a new object, which would no longer be shared with other variables.
            replaced = described.mutables[1:] if in_place else described.mutables
            if described.can_be_restored(in_place) and all(uses[item] == 1 for item in replaced):
                values[name] = {"value": described.tree, "in_place": in_place}
                keys.update(described.tensor_keys)
            else:
                unsaveable.append(name)
        return Changes(values, {key: describer.tensors[key] for key in keys}, unsaveable)

    def restore(self, values: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """Gives a newly built method the changes that a checkpoint holds."""
        owners = dict(self._owners())
        restorer = Restorer(self._known(), tensors, self._model.method.seen.device)
        for path, saved in values.items():
            owner_path, _, name = path.rpartition(".")
            if saved["value"] == _ABSENT.tree:
                delattr(owners[owner_path], name)
            elif saved["in_place"]:
                restorer.fill(self._as_built[path].value, saved["value"])
            else:
                _assign(owners[owner_path], name, restorer.new(saved["value"]))

    @contextmanager
    def as_built(self) -> Iterator[None]:
        """Temporarily resets the method's variables to their initial values. The weights keep their current values."""
        describer = Describer(self._known())
        device = self._model.method.seen.device
        now = self._variables(describer)
        refillable = self.changes().values
        changed = self._changed(now)
        in_place = [path for path in changed if path in refillable and refillable[path]["in_place"]]
        replaced = [path for path in changed if not self._is_changed_in_place(path, now)]
        present = {key: describer.tensors[key].clone() for path in in_place for key in now[path].described.tensor_keys}
        earlier = Restorer(self._known(), self._tensors_as_built, device)
        for path in in_place:
            if self._as_built[path].described.can_be_restored(in_place=True):
                earlier.fill(now[path].value, self._as_built[path].described.tree)
        for path in replaced:
            if path in self._as_built:
                built = self._as_built[path]
                value = earlier.new(built.described.tree) if built.described.is_plain else built.value
                _assign(built.owner, built.name, value)
            else:
                delattr(now[path].owner, now[path].name)
        try:
            yield
        finally:
            for path in in_place:
                Restorer(self._known(), present, device).fill(now[path].value, now[path].described.tree)
            for path in [*in_place, *replaced]:
                if path in now:
                    _assign(now[path].owner, now[path].name, now[path].value)
                elif hasattr(self._as_built[path].owner, self._as_built[path].name):
                    delattr(self._as_built[path].owner, self._as_built[path].name)

    def _changed(self, now: Mapping[str, _Variable]) -> list[str]:
        def text(variables: Mapping[str, _Variable], path: str) -> str:
            return json.dumps(variables[path].described.tree if path in variables else _ABSENT.tree)

        return [path for path in {**self._as_built, **now} if text(now, path) != text(self._as_built, path)]

    def _is_changed_in_place(self, path: str, now: Mapping[str, _Variable]) -> bool:
        return path in now and path in self._as_built and now[path].value is self._as_built[path].value

    def _known(self) -> dict[str, object]:
        """Returns the objects that a checkpoint already holds or that never change. Variables refer to them by name."""
        model = self._model
        saved = model.state_dict().keys() | model.frozen_keys
        buffers = {name: buffer for name, buffer in model.named_buffers() if name in saved}
        optimizers = {f"optimizer {name}": getattr(each, "optimizer", each) for name, each in self._optimizers.items()}
        given = {"config": model.method.config, "text": model.method.task.text} if model.needs.text else {}
        known = dict(model.named_modules()) | dict(model.named_parameters()) | buffers | optimizers
        return known | given | self._views

    def _views_of_saved_tensors(self) -> dict[str, object]:
        """Returns the variables that share their memory with a saved tensor, and so are restored with it."""
        saved = [each for each in self._known().values() if isinstance(each, Tensor)]
        storages = {_storage(tensor) for tensor in saved} - {None}
        return {
            f"view {path}.{name}": value
            for path, owner in self._owners()
            for name, value in self._items(owner)
            if isinstance(value, Tensor) and _storage(value) in storages and not any(value is each for each in saved)
        }

    def _variables(self, describer: Describer) -> dict[str, _Variable]:
        variables = {}
        for path, owner in self._owners():
            for name, value in self._items(owner):
                if self._is_helper(value):
                    described = Described({"object": type(value).__qualname__}, is_plain=False)
                else:
                    described = describer.describe(value)
                variables[f"{path}.{name}"] = _Variable(owner, name, value, described)
        return variables

    def _owners(self) -> Iterator[tuple[str, object]]:
        """Yields each object that has variables, with a path that is the same in every process."""
        modules = self._model.method.named_modules(prefix="self")
        waiting: list[tuple[str, object]] = [each for each in modules if each[1] not in self._model.pretrained]
        waiting += self._classes_and_modules()
        visited = set()
        while waiting:
            path, owner = waiting.pop(0)
            if id(owner) not in visited:
                visited.add(id(owner))
                yield path, owner
                waiting += [(f"{path}.{name}", value) for name, value in self._items(owner) if self._is_helper(value)]

    def _classes_and_modules(self) -> Iterator[tuple[str, object]]:
        packages = self._packages - {_package(module) for module in built_in_modules()}
        names = sorted(name for name in list(sys.modules) if _package(name) in packages) if packages else []
        for name in names:
            path = "module" + name.removeprefix(_package(name))  # a plugin's top name depends on where its file is
            yield path, sys.modules[name]
            for value in list(vars(sys.modules[name]).values()):
                if isinstance(value, type) and value.__module__ == name and not issubclass(value, BaseModel):
                    yield f"{path}.{value.__qualname__}", value

    def _items(self, owner: object) -> Iterable[tuple[str, object]]:
        variables = dict(vars(owner))
        if isinstance(owner, nn.Module):
            own = {name: value for name, value in variables.items() if name not in _OF_EVERY_MODULE}
            buffers = {name: owner._buffers.get(name) for name in sorted(owner._non_persistent_buffers_set)}
            return (own | buffers).items()
        if isinstance(owner, type | ModuleType):
            return [(name, value) for name, value in variables.items() if not name.startswith("__")]
        return variables.items()

    def _is_helper(self, value: object) -> bool:
        """Returns whether a value is a plain object of the method, whose attributes are tracked one by one."""
        if isinstance(value, SimpleNamespace | Task):
            return True
        is_own = _package(type(value).__module__) in self._packages and hasattr(value, "__dict__")
        return is_own and not isinstance(value, nn.Module | BaseModel | list | dict | set | tuple | Tensor)


_LIBRARIES = ("builtins", "czsl_bench", "torch", "abc", "typing")


def _package(module: str) -> str:
    return module.partition(".")[0]


def _storage(tensor: Tensor) -> int | None:
    is_ordinary = tensor.layout == torch.strided and type(tensor) in (Tensor, nn.Parameter)
    return (tensor.untyped_storage().data_ptr() or None) if is_ordinary else None


def _assign(owner: object, name: str, value: object) -> None:
    if isinstance(owner, nn.Module | type):
        setattr(owner, name, value)
    else:
        vars(owner)[name] = value  # setattr would fail on a frozen dataclass
