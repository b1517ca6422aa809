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
    if not isinstance(losses, dict) or not losses:
        raise NotImplementedError('forward must return a dict of named losses, such as {"ce": loss}.')
    for name, loss in losses.items():
        if not isinstance(loss, Tensor) or loss.dim():
            raise NotImplementedError(f"The loss '{name}' must be a tensor of one number: take its mean.")
    return losses


def _drop_frozen(model: "Model", state: dict[str, Tensor], prefix: str, _: object) -> None:
    trained = {name for name, p in model.named_parameters(remove_duplicate=False) if p.requires_grad}
    if late := sorted(trained & model.frozen_keys):
        raise UserError(
            f"{late[0]} was unfrozen after the method's __init__, so it would be neither trained nor saved. "
            "Unfreeze it there; start_epoch can then freeze it for a while."
        )
    for key in model.frozen_keys:
        state.pop(prefix + key, None)


def _excuse_frozen(model: "Model", keys: Any) -> None:
    keys.missing_keys[:] = [key for key in keys.missing_keys if key not in model.frozen_keys]


class Model(nn.Module):
    """All that is trained: the method and, when it is fine-tuned, the backbone, whose input is then pixels.

    Its state leaves out what is frozen in the method's towers.
    """

    def __init__(
        self, method: Method, needs: Needs, backbone: Backbone | None, pretrained: Pretrained | None = None
    ) -> None:
        super().__init__()
        self.method, self.needs, self.backbone = method, needs, backbone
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
        """Makes batch statistics span the ranks. A subclass that no converter knows keeps its own `forward`."""
        from timm.layers import BatchNormAct2d, convert_sync_batchnorm  # torch's drops the activations in timm's layers

        known = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, BatchNormAct2d)
        for path, module in list(self.named_modules(remove_duplicate=False)):
            if type(module) in known and module not in self.pretrained:
                self.set_submodule(path, convert_sync_batchnorm(module))

    def features(self, inputs: Mapping[str, Tensor]) -> Any:
        """From what ModelSpec.stored_inputs names to the method's x."""
        if self.needs.last_blocks is not None:  # a banked block's input takes the place of the pixels
            banked = f"{BLOCK}{self.method.image_tower.first_block}"
            inputs = {name.replace(banked, "pixels"): x for name, x in inputs.items()}
        if self.backbone is not None:
            inputs, stopped = dict(inputs), self.method.stops_backbone
            if stopped and self.backbone.training:
                self.backbone.eval()
            for view in ("", SECOND_VIEW):
                if kinds := [kind for kind in FEATURES if kind + view in input_names(self.needs)]:
                    with torch.set_grad_enabled(torch.is_grad_enabled() and not stopped):
                        inputs |= {kind + view: x for kind, x in self.backbone(inputs["pixels" + view], kinds).items()}
        return as_x(inputs, self.needs)

    def featured(self, batch: Batch) -> Batch:
        # Their statistics are in no checkpoint, so a method's own train() must not move them.
        for norm in self.fixed_norms:
            if norm.training:
                norm.eval()
        same_attr, same_obj = (p and p._replace(x=self.features(p.x)) for p in (batch.same_attr, batch.same_obj))
        return batch._replace(x=self.features(batch.x), same_attr=same_attr, same_obj=same_obj)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        if not self.owns_step:
            return checked_losses(self.method(self.featured(batch)))
        collected: dict[str, Tensor] = {}  # all the losses of its step, with no update made
        self.method.own_step(
            self.featured(batch), lambda losses, optimizer="": collected.update(checked_losses(losses))
        )
        return collected

    @property
    def owns_step(self) -> bool:
        return type(self.method).own_step is not Method.own_step

    def take_logged(self) -> dict[str, Tensor | float]:
        logged = dict(self.method._logged)
        self.method._logged.clear()
        return logged

    @property
    def takes_steps(self) -> bool:
        return not self.only_scores and any(parameter.requires_grad for parameter in self.parameters())

    @property
    def studies(self) -> bool:
        hooks = ("study", "sample_weights")
        has_a_hook = any(getattr(type(self.method), hook) is not getattr(Method, hook) for hook in hooks)
        return has_a_hook and not self.only_scores

    @property
    def trains(self) -> bool:
        """Whether the seed can change its results. If not, the experiment has only seed 0."""
        return self.takes_steps or self.studies or self.needs.adapts or self.has_parent
