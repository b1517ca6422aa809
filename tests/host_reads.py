"""Finds the lines at which the host would wait for a GPU. The meta device shows them without one."""

import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from czsl_bench.conformance import toy_task
from czsl_bench.conformance.toy_task import SHORT_RUN, ToyTask
from czsl_bench.features.backbones.text_tower import HfTextEncoder
from czsl_bench.model.module import Model
from czsl_bench.scoring.blockwise import Block, option_scores

META = torch.device("meta")
READ = "reads a value on the host"
SHAPE = "makes a tensor whose shape depends on values"
COPY = "copies from the host"

_MOST_WAITS = 200  # a loop that runs until a value changes would never end on made-up values
_LIBRARIES = (str(Path(torch.__file__).parent), sysconfig.get_path("stdlib") + "/contextlib.py")
_MASKED_WRITES = {"index_put", "index_put_", "_index_put_impl_"}
# On CUDA these look at a status on the host, and no tag says so.
_CHECKED_ON_HOST = {"_linalg_check_errors", "_linalg_svd", "_linalg_eigh", "linalg_eig", "linalg_pinv"}
_FROM_PYTHON_DATA = {torch.tensor: 0, torch.as_tensor: 0, Tensor.new_tensor: 1}  # and which argument holds the data
_results: dict[tuple[object, str], Any] = {}


class Finding(NamedTuple):
    file: str
    line: int
    cause: str


def _has_mask(indices: Any) -> bool:
    return any(isinstance(index, Tensor) and index.is_meta and index.dtype == torch.bool for index in indices)


def _made_up(tensor: Tensor) -> Tensor:
    """Values for a meta tensor, with which most code can go on: a full mask, and small positive numbers."""
    return (1 + torch.arange(tensor.numel()) % 2).view(tensor.shape).to(tensor.dtype) if tensor.is_meta else tensor


def _to_meta(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(META), tree)


class _Operations(TorchDispatchMode):
    def __init__(self, note: Callable[[str], None]) -> None:
        super().__init__()
        self.note = note

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        on_device = any(tensor.is_meta for tensor in tensors)

        def on_made_up_values() -> Any:
            made_up_args, made_up_kwargs = tree_map_only(Tensor, _made_up, (args, kwargs))
            return func(*made_up_args, **made_up_kwargs)

        if name in ("_to_copy", "copy_"):
            source, target = (args[1], args[0].device) if name == "copy_" else (args[0], kwargs.get("device"))
            if source.is_meta and target not in (None, META):
                self.note(READ)
                return on_made_up_values()
            if not source.is_meta and target == META:
                self.note(COPY)
        elif on_device and name in _CHECKED_ON_HOST:
            self.note(READ)
        elif on_device and torch.Tag.data_dependent_output in func.tags:
            self.note(READ)
            return on_made_up_values()
        elif on_device and torch.Tag.dynamic_output_shape in func.tags and not _shape_is_given(name, args, kwargs):
            self.note(SHAPE)
            return _to_meta(on_made_up_values())
        elif name in _MASKED_WRITES and _has_mask(args[1]) and args[2].numel() > 1:  # one value is only a fill
            self.note(SHAPE)
            return args[0] if name.endswith("_") else args[0].clone()
        elif on_device and any(tensor.is_cpu and tensor.dim() for tensor in tensors):
            self.note(COPY)
            args, kwargs = _to_meta((args, kwargs))
        elif on_device and _is_plain(func, tensors):
            return _remembered(func, args, kwargs)
        return func(*args, **kwargs)


def _is_plain(func: Any, tensors: list[Tensor]) -> bool:
    """Whether it makes new tensors from dense ones."""
    aliases = any(value.alias_info for value in (*func._schema.arguments, *func._schema.returns))
    return not aliases and "sparse" not in func.__name__ and all(tensor.layout == torch.strided for tensor in tensors)


def _remembered(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """torch works a meta result's shape out in Python, slowly, and a step asks for the same ones many times."""
    key = func, repr(tree_map_only(Tensor, _layout, (args, kwargs)))
    if key not in _results:
        _results[key] = tree_map_only(Tensor, _blank, func(*args, **kwargs))
    return tree_map_only(Tensor, _blank, _results[key])


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _blank(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _shape_is_given(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name == "index":
        return not _has_mask(args[1])
    return kwargs.get("output_size") is not None or (name == "one_hot" and len(args) > 1 and args[1] > 0)


class _Calls(TorchFunctionMode):
    """What does not reach the dispatcher on the meta device."""

    def __init__(self, note: Callable[[str], None]) -> None:
        super().__init__()
        self.note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in _FROM_PYTHON_DATA:
            data = args[_FROM_PYTHON_DATA[func] :]
            if result.is_meta and not (data and isinstance(data[0], Tensor)):
                self.note(COPY)
        elif func in (Tensor.__getitem__, Tensor.__setitem__) and args[0].is_meta:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(index, list) for index in indices):
                self.note(COPY)
        return result


@contextmanager
def watching(home: Path | None = None) -> Iterator[list[Finding]]:
    """Lists each line that waits for a meta tensor, once. Reads get made-up values, so that the code goes on.

    The line is the innermost one under `home` or, failing that, outside torch.
    """
    waits: list[Finding] = []
    count = 0

    def note(cause: str) -> None:
        nonlocal count
        places = list(_stack())
        if places[0][0] == toy_task.__file__:  # the toy text encoder keeps its weights on the host
            return
        own = [place for place in places if home and Path(place[0]).is_relative_to(home)]
        if (wait := Finding(*(own or places)[0], cause)) not in waits:
            waits.append(wait)
        if (count := count + 1) > _MOST_WAITS:
            raise RuntimeError(f"The host waited more than {_MOST_WAITS} times.")

    with _Calls(note), _Operations(note):
        yield waits


def _stack() -> Iterator[tuple[str, int]]:
    frame: Any = sys._getframe()
    while frame:
        file = frame.f_code.co_filename
        if not file.startswith(_LIBRARIES) and (file != __file__ or frame.f_code.co_name == "step"):
            yield file, frame.f_lineno
        frame = frame.f_back


def host_reads(task: ToyTask, epoch: int = SHORT_RUN) -> list[Finding]:
    """The waits in a step of one epoch, and in scoring a block under a test-time option.

    Hooks that run once for an epoch or an evaluation may wait. An error is raised only if no wait came before it,
    as made-up values can cause one.
    """
    model, found = task.build(), dict[Finding, None]()
    with torch.no_grad():
        model.eval().method.start_scoring()
        options = model.method.options()[:1]  # from real values
    model = task.build().to(META)
    if isinstance(text := model.method.task.text, HfTextEncoder):
        text.tower.to(META)
    step, scoring = partial(_step, task, model, epoch), partial(_scoring, task, model, options)
    for prepare in (step, scoring) if model.trains else (scoring,):
        work = prepare()
        with watching(task.model_spec.plugin.home) as waits:
            try:
                work()
            except Exception:
                if not waits:
                    raise
        found |= dict.fromkeys(waits)
    # A wait in the backward pass has no line in the method, and as a rule mirrors one in the forward pass.
    return [wait for wait in found if wait.file != __file__] or list(found)


def _step(task: ToyTask, model: Model, epoch: int) -> Callable[[], object]:
    with watching():
        model.train().method.start_epoch(epoch)
    batch = _to_meta(task.batch(0))

    def step() -> None:
        losses = [loss for loss in model(batch).values() if loss.requires_grad]
        torch.autograd.backward(losses)
        with torch.no_grad():
            model.method.after_step()

    return step


@torch.no_grad()
def _scoring(task: ToyTask, model: Model, options: Sequence[float]) -> Callable[[], object]:
    method, (inputs, pairs) = model.eval().method, _to_meta((task.take(), task.all_pairs))
    with watching():
        method.start_scoring()
        with suppress(Exception):  # asked only for what it prepares; made-up values may not let it finish
            method.options()

    @torch.no_grad()
    def score_block() -> None:
        embedded = method.embed_images(model.features(inputs)), method.embed_pairs(pairs)
        block = Block(slice(None), slice(None), pairs, method.score(*embedded), embedded)
        for option in options:
            option_scores(method, block, option)

    return score_block
