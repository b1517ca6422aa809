"""Makes training steps on a GPU deterministic, and names the operations that have no deterministic kernel.

We set torch to warn about such an operation and not to raise an error, so that a method which uses one still trains. In
that mode, torch's fused attention uses a non-deterministic backward pass, although it has a deterministic one.
"""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_UNREPEATABLE = r"(.+?) (does not have a deterministic implementation|defaults to a non-deterministic algorithm)"


def repeat_attention(loss: Tensor) -> bool:
    """Makes each fused attention in this loss's graph use its deterministic backward pass.

    Returns whether the graph has any fused attention.
    """
    seen: set[Any] = set()
    waiting = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    attentions = [node for node in seen if node.name().startswith("ScaledDotProduct")]
    if attentions and torch.is_deterministic_algorithms_warn_only_enabled():
        for node in attentions:
            node.register_prehook(lambda _: torch._C._set_deterministic_algorithms(True, warn_only=False))
            node.register_hook(lambda *_: torch._C._set_deterministic_algorithms(True, warn_only=True))
    return bool(attentions)


@contextmanager
def naming_unrepeatable(names: list[str]) -> Iterator[None]:
    """Collects the names of non-deterministic operations in `names`, in place of showing torch's warnings."""
    with warnings.catch_warnings():
        show = warnings.showwarning

        def note(message: Warning | str, *details: Any, **more: Any) -> None:
            found = re.match(_UNREPEATABLE, str(message))
            if not found:
                show(message, *details, **more)
            elif found[1] not in names:
                names.append(found[1])

        warnings.filterwarnings("always", _UNREPEATABLE)
        warnings.showwarning = note
        yield
