"""The module that is trained: a method and, if it is fine-tuned, its backbone."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from czsl_bench.api import Batch, Method, Needs
from czsl_bench.errors import UserError
from czsl_bench.features.backbones.base import Backbone
from czsl_bench.features.backbones.pretrained import Pretrained, own_tensors
from czsl_bench.features.inputs import (
    BLOCK,
    FEATURES,
    SECOND_VIEW,
    as_x,
    input_names,
)


def checked_losses(losses: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the losses unchanged, or raises an error if they are not a dict of scalar tensors."""
    if not isinstance(losses, dict) or not losses:
        raise NotImplementedError('forward must return a dict of named losses, such as {"ce": loss}.')
    for name, loss in losses.items():
        if not isinstance(loss, Tensor) or loss.dim():
            raise NotImplementedError(f"The loss '{name}' must be a tensor of one number: take its mean.")
    return losses


def _drop_frozen(model: "Model", state: dict[str, Tensor], prefix: str, _: object) -> None:
    """Removes the towers' frozen tensors from a state dict, because they can be loaded from the backbone."""
    trained = {name for name, p in model.named_parameters(remove_duplicate=False) if p.requires_grad}
    if late := sorted(trained & model.frozen_keys):
        raise UserError(
            f"{late[0]} was unfrozen after the method's __init__, so it would be neither trained nor saved. "
            "Unfreeze it in __init__. You can then freeze it for some epochs in start_epoch."
        )
    for key in model.frozen_keys:
        state.pop(prefix + key, None)


def _excuse_frozen(model: "Model", keys: Any) -> None:
    """Lets `load_state_dict` accept a state dict without the towers' frozen tensors."""
    keys.missing_keys[:] = [key for key in keys.missing_keys if key not in model.frozen_keys]


class Model(nn.Module):
    """The module that is trained: the method and, if it is fine-tuned, the backbone. The input is then pixels.

    The state dict leaves out the frozen tensors of the method's towers.
    """

    def __init__(
        self, method: Method, needs: Needs, backbone: Backbone | None, pretrained: Pretrained | None = None
    ) -> None:
        super().__init__()
        self.method = method
        self.needs = needs
        self.backbone = backbone
        self.has_parent = False  # whether it starts from another experiment's weights
        self.only_scores = False  # whether train.epochs is 0
        self.pretrained = pretrained.modules if pretrained else {}
        self.frozen_keys = {
            f"{path}.{name}"
            for path, module in self.named_modules(remove_duplicate=False)
            for name, tensor in own_tensors(module).items()
            if name in self.pretrained.get(module, ()) and not tensor.requires_grad
        }
        self.backbone_trained = 1.0 if backbone is not None else 0.0
        if pretrained:
            self.backbone_trained = max(self.backbone_trained, pretrained.share_trained(method))
        self.fixed_norms = [module for module in self.pretrained if getattr(module, "track_running_stats", False)]
        self.register_state_dict_post_hook(_drop_frozen)
        self.register_load_state_dict_post_hook(_excuse_frozen)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.pretrained:
            module.training = False
        return self

    def sync_batch_norm(self) -> None:
        """Makes BatchNorm layers compute their statistics over all ranks. Unknown subclasses are left unchanged."""
        # torch's own converter would drop the activations that timm's BatchNorm layers contain.
        from timm.layers import BatchNormAct2d, convert_sync_batchnorm

        known = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, BatchNormAct2d)
        for path, module in list(self.named_modules(remove_duplicate=False)):
            if type(module) in known and module not in self.pretrained:
                self.set_submodule(path, convert_sync_batchnorm(module))

    def features(self, inputs: Mapping[str, Tensor]) -> Any:
        """Turns the inputs that `ModelSpec.stored_inputs` names into the method's `x`."""
        if self.needs.last_blocks is not None:  # a banked block's input takes the place of the pixels
            banked = f"{BLOCK}{self.method.image_tower.first_block}"
            inputs = {name.replace(banked, "pixels"): x for name, x in inputs.items()}
        if self.backbone is not None:
            inputs = dict(inputs)
            stopped = self.method.stops_backbone
            if stopped and self.backbone.training:
                self.backbone.eval()
            for view in ("", SECOND_VIEW):
                if kinds := [kind for kind in FEATURES if kind + view in input_names(self.needs)]:
                    with torch.set_grad_enabled(torch.is_grad_enabled() and not stopped):
                        inputs |= {kind + view: x for kind, x in self.backbone(inputs["pixels" + view], kinds).items()}
        return as_x(inputs, self.needs)

    def with_features(self, batch: Batch) -> Batch:
        """Returns the batch with `features` applied to the inputs of its images and their partners."""
        # The statistics of frozen norms are not saved in checkpoints, so a method's own train() must not update them.
        for norm in self.fixed_norms:
            if norm.training:
                norm.eval()
        same_attr, same_obj = (
            None if partner is None else partner._replace(x=self.features(partner.x))
            for partner in (batch.same_attr, batch.same_obj)
        )
        return batch._replace(x=self.features(batch.x), same_attr=same_attr, same_obj=same_obj)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Returns the method's losses. For a method with `own_step`, it collects all losses and makes no update."""
        if not self.owns_step:
            return checked_losses(self.method(self.with_features(batch)))
        collected: dict[str, Tensor] = {}

        def collect(losses: dict[str, Tensor], optimizer: str = "") -> None:
            collected.update(checked_losses(losses))

        self.method.own_step(self.with_features(batch), collect)
        return collected

    @property
    def owns_step(self) -> bool:
        """Whether the method overrides `own_step`."""
        return type(self.method).own_step is not Method.own_step

    def take_logged(self) -> dict[str, Tensor | float]:
        """Returns the values that the method has logged since the last call, and clears them."""
        logged = dict(self.method._logged)
        self.method._logged.clear()
        return logged

    @property
    def takes_steps(self) -> bool:
        """Whether training makes any optimiser steps."""
        return not self.only_scores and any(parameter.requires_grad for parameter in self.parameters())

    @property
    def studies(self) -> bool:
        """Whether the method reads the training set before each epoch, in `study` or `sample_weights`."""
        hooks = ("study", "sample_weights")
        has_a_hook = any(getattr(type(self.method), hook) is not getattr(Method, hook) for hook in hooks)
        return has_a_hook and not self.only_scores

    @property
    def trains(self) -> bool:
        """Whether the results can depend on the seed. If not, the experiment has only seed 0."""
        return self.takes_steps or self.studies or self.needs.adapts or self.has_parent
