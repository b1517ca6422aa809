"""Implements train.compile, which captures a model's losses and their gradients as one graph."""

import os
from collections.abc import Callable

import torch
from torch import Tensor

from czsl_bench.api import Batch
from czsl_bench.config.settings import Train
from czsl_bench.model.module import Model

Forward = Callable[[Batch], dict[str, Tensor]]
# This option compiles the backward pass together with the forward pass, so that its errors are caught too. torch 2.9
# does not have it.
_EAGER_BACKWARD = "force_non_lazy_backward_lowering"


class CompiledForward:
    """Replaces a model's `forward` by a compiled one.

    If a batch cannot be captured as one graph, the uncompiled `forward` is used from then on, and `refusal` says why.
    """

    def __init__(self, plain: Forward, backend: str, cuda_graphs: bool) -> None:
        self.mode = "reduce-overhead" if cuda_graphs and backend == "inductor" else None
        torch.compiler.reset()  # all methods share Model.forward, and so would share its limit on recompilations
        # The process is already in this mode, but only the public function also tells the compiler.
        torch.use_deterministic_algorithms(torch.are_deterministic_algorithms_enabled(), warn_only=True)
        self.plain = plain
        self.captured = torch.compile(plain, fullgraph=True, dynamic=False, backend=backend, mode=self.mode)
        self.refusal: str | None = None

    @classmethod
    def install(cls, model: Model, train: Train, device: torch.device) -> "CompiledForward":
        """Compiles the model's `forward` in place, and returns the wrapper."""
        # Replaying a CUDA graph overwrites the previous gradients, so micro-batches could not accumulate them.
        compiled = cls(
            model.forward, train.compile_backend, cuda_graphs=device.type == "cuda" and not train.micro_batch
        )
        if model.owns_step:
            compiled.refusal = "the method owns its step"
        model.forward = compiled  # type: ignore[method-assign]
        return compiled

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
        from torch._functorch import config

        if self.refusal is None:
            try:
                torch.compiler.cudagraph_mark_step_begin()
                with config.patch({_EAGER_BACKWARD: True} if hasattr(config, _EAGER_BACKWARD) else {}):
                    return self.captured(batch)
            except FailOnRecompileLimitHit:
                self.refusal = "the step changes too often. Keep in buffers the numbers that change between steps"
            except TorchDynamoException as error:  # raised before anything has run
                self.refusal = _cause(error)
        return self.plain(batch)


def _cause(error: Exception) -> str:
    """Returns the first line of a compiler error, with the file and line in the method that caused it."""
    frames = [frame for frame in getattr(error, "real_stack", None) or () if "/torch/" not in frame.filename]
    where = f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})" if frames else ""
    return str(error).strip().splitlines()[0].rstrip(".:") + where
