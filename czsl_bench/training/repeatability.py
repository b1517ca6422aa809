"""Makes a GPU's steps repeat exactly, and names the operations that cannot.

torch is set to warn of such an operation, so that a method which uses one still trains. In that mode, its fused
attention keeps a backward pass that does not repeat, though it has one that does.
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
    """Has each fused attention behind this loss run backward in torch's strict mode. Says whether there is any."""
    seen, waiting = set[Any](), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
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
    """Adds to `names` what torch would have warned of."""
    with warnings.catch_warnings():
        show = warnings.showwarning

        def note(message: Warning | str, *details: Any, **more: Any) -> None:
            if not (found := re.match(_UNREPEATABLE, str(message))):
                show(message, *details, **more)
            elif found[1] not in names:
                names.append(found[1])

        warnings.filterwarnings("always", _UNREPEATABLE)
        warnings.showwarning = note
        yield
