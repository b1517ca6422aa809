"""A method with what it is built from, as the one module that is trained."""

import gc
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from czsl_bench import draws
from czsl_bench.api import Batch, Method, Needs, Task, TextEncoder
from czsl_bench.config.settings import Settings
from czsl_bench.data.split import Split
from czsl_bench.errors import UserError, some
from czsl_bench.features.backbones import backbone_of, image_tower, load_both_sides, load_text_encoder
from czsl_bench.features.backbones.base import Backbone
from czsl_bench.features.backbones.image_tower import require_frozen_start
from czsl_bench.features.backbones.pretrained import Pretrained, own_tensors
from czsl_bench.features.backbones.text_tower import HfTextEncoder
from czsl_bench.features.inputs import (
    BLOCK,
    FEATURES,
    SECOND_VIEW,
    as_x,
    feature_kinds,
    first_block,
    input_names,
    kind_of,
    needs_pixels,
)
from czsl_bench.plugins.plugin import Plugin
from czsl_bench.plugins.side_files import SideFile, path_digest


@dataclass(frozen=True)
class Vocabulary:
    """What a Task is made from, in either world. It is saved with a trained model."""

    attrs: tuple[str, ...]
    objs: tuple[str, ...]
    vectors: np.ndarray  # the attributes', then the objects'
    seen: np.ndarray  # [S, 2]
    seen_counts: np.ndarray
    unseen: np.ndarray  # [H, 2], the closed world's
    feature_dim: int
    input_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    @classmethod
    def of(cls, split: Split, vectors: np.ndarray, feature_dim: int) -> "Vocabulary":
        counts = np.bincount(np.searchsorted(split.seen, split.labels[split.rows("train")]), minlength=len(split.seen))
        unseen = split.decode(split.unseen("closed", "val", "test"))
        return cls(split.attrs, split.objs, vectors, split.decode(split.seen), counts, unseen, feature_dim)

    def unseen_in(self, world: str) -> np.ndarray:
        if world == "closed":
            return self.unseen
        unseen = np.ones((len(self.attrs), len(self.objs)), dtype=bool)
        unseen[self.seen[:, 0], self.seen[:, 1]] = False
        return np.argwhere(unseen)

    def task(self, world: Literal["closed", "open"], needs: Needs, text: TextEncoder | None, seed: int = 0) -> Task:
        return Task(
            self.attrs,
            self.objs,
            torch.tensor(self.vectors[: len(self.attrs)]),
            torch.tensor(self.vectors[len(self.attrs) :]),
            torch.tensor(self.seen),
            torch.tensor(self.seen_counts),
            world,
            torch.tensor(self.unseen_in(world)) if needs.heldout else None,
            self.feature_dim,
            text,
            dict(self.input_shapes),
            seed=seed,
        )


def seed_everything(*purpose: str | int) -> None:
    """For what a method draws by itself, such as its first weights and its dropout."""
    seed = draws.key_of(*purpose) % 2**32
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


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
        self.starts_from_a_row = False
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
        return any(parameter.requires_grad for parameter in self.parameters())

    @property
    def studies(self) -> bool:
        return any(
            getattr(type(self.method), hook) is not getattr(Method, hook) for hook in ("study", "sample_weights")
        )

    @property
    def trains(self) -> bool:
        """Whether a seed can change its figures. One that takes no steps then has a single epoch."""
        return self.takes_steps or self.studies or self.needs.adapts or self.starts_from_a_row


@dataclass(frozen=True)
class ModelSpec:
    """All that it takes to build a Model. That needs no image."""

    plugin: Plugin
    settings: Settings
    vocabulary: Vocabulary
    side_files: Sequence[SideFile] = ()
    banked_block: str | None = None  # the kind that a bank gives in place of pixels

    @property
    def method_config(self) -> Method.Config:
        return self.plugin.load().Config.model_validate(self.settings.method)

    @property
    def needs(self) -> Needs:
        return self.plugin.load().needs_for(self.method_config)

    def undeclared_reads(self) -> dict[str, str]:
        root = self.plugin.snapshot.root
        reads = self.plugin.reads().items()
        return {name: found for name, found in reads if not any(file.holds(name, root) for file in self.side_files)}

    def require_side_files(self) -> None:
        """As they were when the id was worked out."""
        if unlike := [
            file.given for file in self.side_files if file.digest not in (None, path_digest(Path(file.given)))
        ]:
            raise UserError(
                f"{some(unlike)} is not as it was when this row was planned. Run the command again: its content now "
                "gets a row of its own. If the method writes there, mark the setting SpeedOnly()."
            )

    @property
    def stored_inputs(self) -> tuple[str, ...]:
        """The inputs that a Model takes: its method's, but pixels in place of a fine-tuned backbone's features."""
        names = input_names(self.needs)
        if self.banked_block:
            return tuple(name.replace("pixels", self.banked_block) for name in names)
        if not self.settings.protocol.finetune:
            return names
        return tuple(dict.fromkeys(name if name == "id" else name.replace(kind_of(name), "pixels") for name in names))

    @property
    def frozen_kinds(self) -> tuple[str, ...]:
        """What it takes from a frozen backbone."""
        kinds = (*feature_kinds(self.needs), *filter(None, [self.banked_block]))
        return () if self.settings.protocol.finetune else kinds

    @property
    def uses_bank(self) -> bool:
        return bool(self.banked_block) or not (self.settings.protocol.finetune or needs_pixels(self.needs))

    @property
    def loads_backbone(self) -> bool:
        """Whether a Model holds either side of it."""
        return self.settings.protocol.finetune or self.needs.image_tower or self.needs.text

    def build(
        self, seed: int, device: torch.device, text: TextEncoder | None = None, backbone: Backbone | None = None
    ) -> Model:
        """`text` and `backbone` stand in for the protocol's. A method that owns them changes them."""
        method_class, protocol, needs = self.plugin.load(), self.settings.protocol, self.needs
        checkpointing = self.settings.train.gradient_checkpointing
        if text is None and backbone is None and self.loads_backbone:
            gc.collect()  # an earlier model's towers, which may hold cycles
            if not needs.text:
                backbone = backbone_of(protocol)
            elif protocol.finetune or needs.image_tower:
                backbone, text = load_both_sides(protocol, device, checkpointing)
            else:
                text = load_text_encoder(protocol.backbone, device, checkpointing)
        if isinstance(text, HfTextEncoder) and self.settings.train.text_chunk:
            text.tower.tokens_at_once = self.settings.train.text_chunk
        towers: dict[str, Any] = {}
        if needs.image_tower:
            assert backbone is not None
            towers["image_tower"] = image_tower(backbone, checkpointing)
            towers["image_tower"].first_block = first_block(needs, backbone.depth)
        if needs.text_tower:
            assert isinstance(text, HfTextEncoder)
            towers["text_tower"] = text.tower
        pretrained = Pretrained(towers)
        seed_everything("weights", seed)
        task = self.vocabulary.task(protocol.world, needs, text if needs.text else None, seed)
        method = method_class(replace(task, **towers), self.method_config)
        finetuned = backbone.requires_grad_(True) if backbone and protocol.finetune else None
        if self.settings.train.bank_blocks and needs.last_blocks is not None:
            require_frozen_start(method.image_tower)
        model = Model(method, needs, finetuned, pretrained).to(device)
        model.starts_from_a_row = bool(self.settings.train.init_from)
        return model

    def restored(self, seed: int, device: torch.device, weights: Mapping[str, Tensor]) -> Model:
        model = self.build(seed, device)
        try:
            model.load_state_dict(weights)
        except RuntimeError as error:
            raise UserError(
                f"The weights of {self.plugin.name} do not fit it as it is now built: {error}\n"
                "What depends on the world must be a buffer with persistent=False."
            ) from None
        with torch.no_grad():
            model.eval().method.options()
        return model
