"""train.compile: a model's losses and their gradients as one captured graph."""

import os
from collections.abc import Callable

import torch
from torch import Tensor

from czsl_bench.api import Batch
from czsl_bench.config.settings import Train
from czsl_bench.model.module import Model

Forward = Callable[[Batch], dict[str, Tensor]]
# Compiles the backward pass with the forward one, so that its faults are caught too. torch 2.9 lacks it.
_EAGER_BACKWARD = "force_non_lazy_backward_lowering"


class CompiledForward:
    """Stands in for a model's forward. From the first batch that cannot be captured whole, it runs the plain one."""

    def __init__(self, plain: Forward, backend: str, cuda_graphs: bool) -> None:
        self.mode = "reduce-overhead" if cuda_graphs and backend == "inductor" else None
        torch.compiler.reset()  # all methods share one forward, and with it one limit on recompiling
        # The process has this mode already. Only the public function passes it on to the compiler.
        torch.use_deterministic_algorithms(torch.are_deterministic_algorithms_enabled(), warn_only=True)
        self.plain = plain
        self.captured = torch.compile(plain, fullgraph=True, dynamic=False, backend=backend, mode=self.mode)
        self.refusal: str | None = None

    @classmethod
    def install(cls, model: Model, train: Train, device: torch.device) -> "CompiledForward":
        # A replay overwrites the gradients of the one before, which micro-batches add up.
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
    frames = [frame for frame in getattr(error, "real_stack", None) or () if "/torch/" not in frame.filename]
    where = f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})" if frames else ""
    return str(error).strip().splitlines()[0].rstrip(".:") + where
