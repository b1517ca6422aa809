"""Detects whether a hook modifies its arguments or torch's global settings."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from czsl_bench.api import Method
from czsl_bench.launch.isolation.global_state import global_settings

_HOOKS = [name for name, value in vars(Method).items() if inspect.isfunction(value)]


class SideEffects:
    """Collects the side effects of a method's hooks, as messages without duplicates."""

    def __init__(self) -> None:
        self.edits: dict[str, None] = {}
        self.settings: dict[str, None] = {}
        self._in_a_hook = False  # calls from one hook to another are not checked

    def note_settings(self, changed: list[str], where: str) -> None:
        """Records that `where` has changed these settings. The first can be the cause of the later ones."""
        if changed:
            self.settings[f"{where} changes {', '.join(changed)}."] = None

    @contextmanager
    def watching(self, method: type[Method]) -> Iterator[None]:
        """Watches every hook that the method overrides, while the block runs."""
        with ExitStack() as patches:
            for name in _HOOKS:
                hook = inspect.getattr_static(method, name)
                if inspect.isfunction(hook) and hook is not vars(Method)[name]:
                    patches.enter_context(mock.patch.object(method, name, self._watched(hook, name)))
            yield

    def _watched(self, hook: Callable[..., Any], name: str) -> Callable[..., Any]:
        @functools.wraps(hook)
        def watched(*arguments: Any, **keywords: Any) -> Any:
            if self._in_a_hook:
                return hook(*arguments, **keywords)
            given = inspect.signature(hook).bind(*arguments, **keywords).arguments
            tensors = [(key, leaf) for key in given for leaf in tree_leaves(given[key]) if isinstance(leaf, Tensor)]
            before = [(leaf._version, leaf.detach().clone()) for _, leaf in tensors]
            settings = _settings()
            self._in_a_hook = True
            try:
                return hook(*arguments, **keywords)
            finally:
                self._in_a_hook = False
                self.note_settings([key for key, value in _settings().items() if settings.get(key) != value], name)
                for (key, leaf), (version, values) in zip(tensors, before, strict=True):
                    # An edit through .data or NumPy does not change the version, so compare the values too.
                    if leaf._version != version or not torch.allclose(leaf, values, rtol=0, atol=0, equal_nan=True):
                        self.edits[f"{name} edits `{key}`."] = None

        return watched


def _settings() -> dict[str, Any]:
    return global_settings() | {"torch.manual_seed": torch.initial_seed()}
