"""Computes an experiment's probe: the losses and scores of a newly built method on a small made-up batch.

The probe always runs on the CPU, so that it is the same for seeds that were trained on any device.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from czsl_bench.api import Method
from czsl_bench.experiments.spec import ExperimentSpec
from czsl_bench.model.building import ModelSpec, seed_everything
from czsl_bench.model.made_up import made_up_batch
from czsl_bench.model.module import Model
from czsl_bench.probing import rounded
from czsl_bench.records.probes import Probe
from czsl_bench.runtime import heartbeat

_IMAGES = 2
_PAIRS_OF_EACH_KIND = 3

USUAL_CAUSES = (
    "The usual cause is something that the id does not cover: an environment variable, a file that the method or the "
    "transform reads, or an edit of a built-in method or a library."
)
HOW_TO_DECLARE = (
    "To keep both versions as separate experiments, declare what changed. Make a variable a setting, name a file by a "
    "Path in the method's Config, write a value into the transform file, or raise an edited method's `version`."
)


class _Watcher(TorchFunctionMode):
    """Sends a heartbeat for each torch operation, and notes whether any operation uses half precision."""

    half_precision = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        heartbeat.beat()
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.dtype in (torch.bfloat16, torch.float16):
            self.half_precision = True
        return result


def compute_probe(
    experiment: ExperimentSpec, with_losses: bool = True, on_built: Callable[[], object] = lambda: None
) -> Probe:
    """Builds the method and computes its probe. This reseeds the global random generators.

    Args:
        experiment: The experiment whose method is probed.
        with_losses: If false, the losses are left out. Computing them may need files that scoring does not need.
        on_built: A function that is called when the method has been built.
    """
    model_spec = experiment.model_spec
    model = model_spec.build(0, torch.device("cpu"))
    on_built()
    with _Watcher() as watcher:
        numbers = {"scores": _scores(model, model_spec)}
        if with_losses and model.takes_steps and not experiment.is_rescored:
            numbers |= _losses(model, model_spec)
            numbers["learning rates"] = [float(group.get("lr", 1)) for group in model.method.param_groups(1.0)]
    return Probe(
        torch_version=".".join(torch.__version__.split(".")[:2]),
        half_precision=watcher.half_precision or experiment.settings.protocol.backbone_precision != "fp32",
        numbers={name: rounded(values) for name, values in numbers.items()} | dict(experiment.inputs.image_probe),
    )


@torch.no_grad()
def _scores(model: Model, model_spec: ModelSpec) -> list[float]:
    seed_everything("probe")
    method = model.eval().method
    vocabulary = model_spec.vocabulary
    pairs = np.concatenate([vocabulary.seen[:_PAIRS_OF_EACH_KIND], vocabulary.unseen[:_PAIRS_OF_EACH_KIND]])
    method.start_scoring()
    images = method.embed_images(model.features(made_up_batch(model_spec, _IMAGES).x))
    return method.score(images, method.embed_pairs(torch.tensor(pairs))).flatten().tolist()


def _losses(model: Model, model_spec: ModelSpec) -> dict[str, list[float]]:
    """Returns the losses in the first epoch, and also in the last if the method's `start_epoch` could change them."""
    has_phases = type(model.method).start_epoch is not Method.start_epoch
    epochs = sorted({0, max(model_spec.settings.train.epochs - 1, 0)}) if has_phases else [0]
    numbers: dict[str, list[float]] = {"number of losses": []}
    for epoch in epochs:
        seed_everything("probe")
        model.method.start_epoch(epoch)
        losses = model.eval()(made_up_batch(model_spec, _IMAGES))
        numbers["number of losses"].append(len(losses))
        for name, loss in losses.items():
            numbers.setdefault(f"loss '{name}'", []).append(loss.item())
    return numbers
