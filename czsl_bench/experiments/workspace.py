"""The datasets, backbones, vectors and banks of one command, each loaded once, and experiments made from them."""

import dataclasses
import functools
import logging
from pathlib import Path

import numpy as np
import torch

from czsl_bench.api import Needs, TextEncoder
from czsl_bench.config.precedence import UserSettings
from czsl_bench.config.settings import VISION_LANGUAGE_VIEWS, Paths, Protocol, Settings
from czsl_bench.data import locations, verify
from czsl_bench.data.dataset import Dataset
from czsl_bench.data.words import name_vectors
from czsl_bench.errors import Unsupported, UserError, some
from czsl_bench.experiments import presets
from czsl_bench.experiments.spec import Experiment
from czsl_bench.features.backbones import load_text_encoder
from czsl_bench.features.backbones.hf import load_tokenizer
from czsl_bench.features.backbones.timm import as_it_was_trained
from czsl_bench.features.bank import Bank
from czsl_bench.features.extractor import Extractor
from czsl_bench.features.inputs import (
    BLOCK,
    feature_kinds,
    first_block,
    input_marks,
    input_shapes,
    needs_second_view,
)
from czsl_bench.features.viewing import Viewing
from czsl_bench.files import digest
from czsl_bench.model.building import ModelSpec
from czsl_bench.model.vocabulary import Vocabulary
from czsl_bench.plugins import registry
from czsl_bench.plugins.inheritance import starting_card
from czsl_bench.plugins.plugin import Plugin
from czsl_bench.plugins.side_files import side_files
from czsl_bench.records.formats import FORMAT, Content, Marks, Run
from czsl_bench.records.identity import declared
from czsl_bench.records.layout import Origin

log = logging.getLogger(__name__)


class Workspace:
    def __init__(self, paths: Paths) -> None:
        self.paths = paths
        self.dataset = functools.cache(self._dataset)
        self._extractor = functools.cache(Extractor)
        self._vectors: dict[object, np.ndarray] = {}
        self._viewings, self._tried = dict[str, Viewing](), set[tuple[str, int]]()
        self._tokenizer = functools.cache(load_tokenizer)

    def _dataset(self, wanted: str) -> tuple[locations.Location, Dataset]:
        location, dataset = locations.load_dataset(locations.locate(wanted, self.paths))
        for warning in verify.checks(dataset, location.card):
            log.warning(f"{dataset.name}: {warning}")
        return location, dataset

    def extractor(self, protocol: Protocol) -> Extractor:
        return self._extractor(*Extractor.arguments(protocol))

    def viewing(self, protocol: Protocol, dataset: Dataset | None = None) -> Viewing:
        """A transform file is read once, and tried on the training images of any `dataset`."""
        key = protocol.model_dump_json(include={"backbone", "image_size", "resize", "views", "augment"})
        if key not in self._viewings:
            self._viewings[key] = Viewing.of(protocol)
        if dataset and (key, id(dataset)) not in self._tried:
            self._viewings[key].try_on(dataset.images("train"))
            self._tried.add((key, id(dataset)))
        return self._viewings[key]

    def _lack_of_text(self, protocol: Protocol) -> str | None:
        if self.extractor(protocol).has_text:
            return None
        return (
            f"needs a backbone with a text side, and {protocol.backbone} has none. "
            "Set protocol.backbone to a CLIP or SigLIP model, such as hf:google/siglip-base-patch16-224."
        )

    def _require_support(self, needs: Needs, protocol: Protocol, method: str) -> None:
        if needs.text and (lack := self._lack_of_text(protocol)):
            raise Unsupported(method, lack)
        if needs.text:
            self._tokenizer(protocol.backbone.removeprefix("hf:"))  # so that a refusal comes before the bank is built
        if needs.image_tower and protocol.finetune:
            raise Unsupported(method, "chooses for itself what trains in the backbone. Set protocol.finetune to false.")
        if lacking := [kind for kind in feature_kinds(needs) if kind not in self.extractor(protocol).shapes]:
            raise Unsupported(
                method, f"needs {some(lacking)}, which {protocol.backbone} does not give. Choose a ResNet or a ViT."
            )
        if needs_second_view(needs) and protocol.views in (0, 1):
            raise Unsupported(method, "needs two views of an image. Set protocol.views to 2 or more, or to 'fresh'.")

    def vectors(self, dataset: Dataset, protocol: Protocol) -> np.ndarray:
        def text_encoder() -> TextEncoder:
            if lack := self._lack_of_text(protocol):
                raise UserError(f"protocol.words = 'backbone' {lack}")
            return load_text_encoder(protocol.backbone, torch.device("cpu"))

        key = (id(dataset), protocol.words, protocol.backbone)
        if key not in self._vectors:
            names = [*dataset.split.attrs, *dataset.split.objs]
            self._vectors[key] = name_vectors(protocol.words, names, dataset.aliases, self.paths.data, text_encoder)
        return self._vectors[key]

    def content(self, dataset: Dataset, protocol: Protocol) -> Content:
        weights = self.extractor(protocol).weights
        # A text encoder's vectors differ in their last bits between machines, so they go by its weights.
        if protocol.words == ("backbone",):
            words = digest(protocol.words, weights)
        else:
            words = digest(self.vectors(dataset, protocol).tobytes())
        return Content(
            split=dataset.fingerprint, backbone=weights, words=words, source="", augment=self.viewing(protocol).code
        )

    def settings(self, entry: registry.Entry, plugin: Plugin, wanted_dataset: str, config: UserSettings) -> Settings:
        (location, dataset), method = self.dataset(wanted_dataset), plugin.load()
        card = starting_card(entry, method)
        settings = config.resolve(entry.name, card, method.Config, location.name, location.card, registry.datasets())
        given, split = config.user_values(entry.name, location.name), dataset.split
        protocol = settings.protocol.model_copy(update={"backbone": as_it_was_trained(settings.protocol.backbone)})
        if self.extractor(protocol).is_vision_language:
            unset = {key: value for key, value in VISION_LANGUAGE_VIEWS.items() if key not in protocol.model_fields_set}
            protocol = protocol.model_copy(update=unset)
        settings = settings.model_copy(update={"protocol": protocol})
        if settings.preset not in (None, location.name):
            settings = presets.stretched(settings, given, len(dataset.shots(protocol.shots, 0)))
        feature_dim = self.extractor(settings.protocol).shapes["pooled"][-1]
        settings = presets.with_own_settings(settings, given, entry.name, method, card, feature_dim, len(split.seen))
        if method.needs_for(method.Config.model_validate(settings.method)).last_blocks is None:
            settings = settings.model_copy(update={"train": settings.train.model_copy(update={"bank_blocks": False})})
        return settings

    def experiment(
        self,
        plugin: Plugin,
        wanted_dataset: str,
        settings: Settings,
        processes: int = 1,
        seeds: int = 1,
        variant: str | None = None,
    ) -> Experiment:
        (location, dataset), protocol = self.dataset(wanted_dataset), settings.protocol
        if settings.train.batch_size < 2 * processes:
            raise UserError(
                f"train.batch_size is global, and each of {processes} processes needs two images. Raise it."
            )
        vectors, extractor = self.vectors(dataset, protocol), self.extractor(protocol)
        whole = Vocabulary.of(dataset.split, vectors, 0)
        counts = whole.seen_counts if protocol.shots == "all" else whole.seen_counts.clip(max=protocol.shots)
        model_spec = ModelSpec(plugin, settings, dataclasses.replace(whole, seen_counts=counts))
        needs = model_spec.needs
        self._require_support(needs, protocol, plugin.name)
        model_spec = self.with_banked_block(model_spec)
        banked = {kind: extractor.shapes[kind] for kind in filter(None, [model_spec.banked_block])}
        vocabulary = dataclasses.replace(
            model_spec.vocabulary,
            feature_dim=extractor.shapes["maps" if needs.maps and not needs.inputs else "pooled"][-1],
            input_shapes=input_shapes(needs, extractor.shapes, protocol.image_size) | banked,
        )
        files = side_files(model_spec.method_config)
        model_spec = dataclasses.replace(model_spec, vocabulary=vocabulary, side_files=files)
        adapted = needs.image_tower or needs.text_tower
        wordless = plugin.load().closed_vocabulary or (protocol.words == ("random",) and not needs.text)
        run = Run(
            format=FORMAT,
            method=plugin.name,
            dataset=dataset.name,
            seed=0,
            seeds=seeds,
            variant=variant,
            built_in=plugin.built_in,
            **declared(settings, plugin, self.content(dataset, protocol)),
            k=dataset.k,
            filtered=dataset.filtered,
            published_split=verify.version(dataset, location.card) == "published",
            processes=processes,
            marks=Marks(
                heldout_names=needs.heldout and protocol.world == "closed",
                adapted=adapted,
                closed_vocabulary=wordless and dataset.split.new_share("val", "test") > 0,
                backbone_trained=float(protocol.finetune) if protocol.finetune or not adapted else None,
                **input_marks(needs),
            ),
        )
        origin = Origin(
            wanted_dataset if wanted_dataset in registry.datasets() else str(location.path),
            plugin.name if plugin.target else str(plugin.path),
            protocol.backbone,
            tuple(str(path.absolute()) if (path := Path(name)).is_file() else name for name in protocol.words),
            plugin.target,
            {file.name: str(file.path) for file in files},
        )
        return Experiment(
            model_spec, dataset, self.banks(dataset, model_spec), run, origin, self.viewing(protocol, dataset)
        )

    def with_banked_block(self, model_spec: ModelSpec) -> ModelSpec:
        protocol = model_spec.settings.protocol
        if not model_spec.settings.train.bank_blocks:
            return model_spec
        if protocol.views == "fresh":
            raise UserError("No bank can hold fresh views. For train.bank_blocks, set protocol.views to a number.")
        first = first_block(model_spec.needs, self.extractor(protocol).depth)
        return dataclasses.replace(model_spec, banked_block=f"{BLOCK}{first}")

    def banks(self, dataset: Dataset, model_spec: ModelSpec) -> dict[str, Bank]:
        if not model_spec.uses_bank:
            return {}
        protocol = model_spec.settings.protocol
        extractor, cache = self.extractor(protocol), self.paths.cache.absolute()
        # The small parts come first, so that a bad image shows early.
        parts, viewing = ["val", "test", *([] if protocol.views == "fresh" else ["train"])], self.viewing(protocol)
        return {part: extractor.bank(cache, dataset.images(part), viewing.for_part(part)) for part in parts}
