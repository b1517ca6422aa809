"""Builds a method from its plugin, its settings and its vocabulary."""

import gc
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from czsl_bench import draws
from czsl_bench.api import Method, Needs, TextEncoder
from czsl_bench.config.settings import Settings
from czsl_bench.errors import UserError, list_names
from czsl_bench.features.backbones import backbone_of, image_tower, load_both_sides, load_text_encoder
from czsl_bench.features.backbones.base import Backbone
from czsl_bench.features.backbones.image_tower import require_frozen_start
from czsl_bench.features.backbones.pretrained import Pretrained
from czsl_bench.features.backbones.text_tower import HfTextEncoder
from czsl_bench.features.inputs import (
    feature_kinds,
    first_block,
    input_names,
    kind_of,
    needs_pixels,
)
from czsl_bench.model.module import Model
from czsl_bench.model.vocabulary import Vocabulary
from czsl_bench.plugins.plugin import Plugin
from czsl_bench.plugins.side_files import SideFile, path_digest


def seed_everything(*purpose: str | int) -> None:
    """Seeds the global random generators, which a method uses for its initial weights and its dropout."""
    seed = draws.key_of(*purpose) % 2**32
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@dataclass(frozen=True)
class ModelSpec:
    """Everything that is needed to build a Model. It contains no images."""

    plugin: Plugin
    settings: Settings
    vocabulary: Vocabulary
    side_files: Sequence[SideFile] = ()
    banked_block: str | None = None  # the name of the banked block input that replaces the pixels

    @property
    def method_config(self) -> Method.Config:
        return self.plugin.load().Config.model_validate(self.settings.method)

    @property
    def needs(self) -> Needs:
        return self.plugin.load().needs_for(self.method_config)

    def with_memory_savings(self, savings: Mapping[str, Any]) -> "ModelSpec":
        """Returns a copy with these train settings, which save memory but take more time."""
        values = {f"train.{name}": value for name, value in savings.items()}
        return replace(self, settings=self.settings.updated(values))

    def undeclared_reads(self) -> dict[str, str]:
        """Returns the files that the method has opened without declaring them in its Config, with their digests."""
        root = self.plugin.snapshot.root
        reads = self.plugin.opened_files().items()
        return {name: found for name, found in reads if not any(file.holds(name, root) for file in self.side_files)}

    def require_side_files(self) -> None:
        """Raises a UserError if a file that the method declares has changed since the experiment's id was computed."""
        changed = [file.given for file in self.side_files if file.digest not in (None, path_digest(Path(file.given)))]
        if changed:
            raise UserError(
                f"{list_names(changed)} is not as it was when this row was planned. Run the command again: the new "
                "content creates a new experiment. If the method itself writes there, mark the setting SpeedOnly()."
            )

    @property
    def stored_inputs(self) -> tuple[str, ...]:
        """The names of the Model's inputs. They are the method's inputs, but a fine-tuned backbone takes pixels."""
        names = input_names(self.needs)
        if self.banked_block:
            return tuple(name.replace("pixels", self.banked_block) for name in names)
        if not self.settings.protocol.finetune:
            return names
        return tuple(dict.fromkeys(name if name == "id" else name.replace(kind_of(name), "pixels") for name in names))

    @property
    def frozen_kinds(self) -> tuple[str, ...]:
        """The kinds of features that the Model gets from a frozen backbone."""
        kinds = (*feature_kinds(self.needs), *filter(None, [self.banked_block]))
        return () if self.settings.protocol.finetune else kinds

    @property
    def uses_bank(self) -> bool:
        return bool(self.banked_block) or not (self.settings.protocol.finetune or needs_pixels(self.needs))

    @property
    def loads_backbone(self) -> bool:
        """Whether the Model holds the backbone's image encoder or text encoder."""
        return self.settings.protocol.finetune or self.needs.image_tower or self.needs.text

    def build(
        self, seed: int, device: torch.device, text: TextEncoder | None = None, backbone: Backbone | None = None
    ) -> Model:
        """Builds the model with the initial weights of one seed.

        If `text` or `backbone` is given, it is used in place of the protocol's. A method that owns a tower modifies it.
        """
        method_class = self.plugin.load()
        protocol = self.settings.protocol
        needs = self.needs
        checkpointing = self.settings.train.gradient_checkpointing
        if text is None and backbone is None and self.loads_backbone:
            gc.collect()  # frees an earlier model's towers, which may be in reference cycles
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
        model.has_parent = bool(self.settings.train.init_from)
        model.only_scores = self.settings.train.epochs == 0
        return model

    def restored(self, seed: int, device: torch.device, weights: Mapping[str, Tensor]) -> Model:
        """Builds the model, loads saved weights into it, and prepares it for scoring."""
        model = self.build(seed, device)
        try:
            model.load_state_dict(weights)
        except RuntimeError as error:
            raise UserError(
                f"The weights of {self.plugin.name} do not fit the method as it is now built: {error}\n"
                "A tensor that depends on protocol.world must be a buffer with persistent=False."
            ) from None
        with torch.no_grad():
            model.eval().method.options()
        return model
