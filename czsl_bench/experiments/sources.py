"""Where the inputs of an experiment come from: a dataset with its backbone and word vectors, or a saved model."""

from dataclasses import dataclass, replace
from pathlib import Path

from czsl_bench.api import Needs
from czsl_bench.config.settings import Protocol, Settings
from czsl_bench.data import verify
from czsl_bench.data.dataset import Dataset
from czsl_bench.errors import Unsupported, UserError, list_names
from czsl_bench.experiments.spec import DatasetFacts, Images, Inputs
from czsl_bench.experiments.workspace import Workspace, needs_a_text_side
from czsl_bench.features.crops import Framing
from czsl_bench.features.inputs import BLOCK, feature_kinds, first_block, input_shapes, needs_pixels, needs_second_view
from czsl_bench.features.viewing import Viewing
from czsl_bench.files import digest
from czsl_bench.model.vocabulary import Vocabulary
from czsl_bench.plugins import registry
from czsl_bench.plugins.plugin import Plugin
from czsl_bench.records.formats import Content, Record
from czsl_bench.records.layout import Origin


@dataclass(frozen=True)
class FromDataset:
    """The inputs of an experiment that will be trained."""

    workspace: Workspace
    wanted: str  # the dataset's name or path

    def __call__(self, plugin: Plugin, settings: Settings, needs: Needs) -> Inputs:
        workspace = self.workspace
        protocol = settings.protocol
        location, dataset = workspace.dataset(self.wanted)
        _require_support(workspace, needs, protocol, plugin.name)
        banked_block = _banked_block(workspace, settings, needs)
        viewing = workspace.viewing(protocol, dataset)
        facts = DatasetFacts(
            dataset.name,
            dataset.k,
            dataset.filtered,
            is_published_split=verify.version(dataset, location.card) == "published",
            has_new_words=dataset.split.new_share("val", "test") > 0,
            unseen_in_training=dataset.unseen_in_training,
        )
        origin = Origin(
            self.wanted if self.wanted in registry.datasets() else str(location.path),
            plugin.name if plugin.target else str(plugin.path),
            protocol.backbone,
            tuple(str(Path(name).absolute()) if Path(name).is_file() else name for name in protocol.words),
            plugin.target,
        )
        split_names = ["val", "test"] if protocol.views == "fresh" else ["val", "test", "train"]
        return Inputs(
            facts,
            self._vocabulary(dataset, protocol, needs, banked_block),
            self.content(protocol),
            origin,
            _images(
                workspace, dataset, protocol, viewing, split_names if _uses_bank(protocol, needs, banked_block) else []
            ),
            banked_block,
            workspace.extractor(protocol).probe | viewing.probe,
        )

    def content(self, protocol: Protocol) -> Content:
        """Returns the content digests of the split, the backbone, the word vectors and the transform file."""
        workspace = self.workspace
        _, dataset = workspace.dataset(self.wanted)
        weights = workspace.extractor(protocol).weights
        if protocol.words == ("backbone",):  # a text encoder's vectors differ in their last bits between machines
            words = digest(protocol.words, weights)
        else:
            words = digest(workspace.vectors(dataset, protocol).tobytes())
        return Content(
            split=dataset.fingerprint,
            backbone=weights,
            backbone_config=backbone_config(workspace, protocol),
            words=words,
            source="",
            augment=workspace.viewing(protocol).code,
        )

    def _vocabulary(self, dataset: Dataset, protocol: Protocol, needs: Needs, banked_block: str | None) -> Vocabulary:
        shapes = self.workspace.extractor(protocol).shapes
        feature_dim = shapes["maps" if needs.maps and not needs.inputs else "pooled"][-1]
        vocabulary = Vocabulary.of(dataset.split, self.workspace.vectors(dataset, protocol), feature_dim)
        own_shapes = input_shapes(needs, shapes, protocol.image_size)
        if banked_block:
            own_shapes[banked_block] = shapes[banked_block]
        counts = vocabulary.seen_counts if protocol.shots == "all" else vocabulary.seen_counts.clip(max=protocol.shots)
        return replace(vocabulary, seen_counts=counts, input_shapes=own_shapes)


@dataclass(frozen=True)
class FromSavedModel:
    """The inputs of a finished seed. Its word vectors are saved with its model, and it needs no augmentation."""

    workspace: Workspace
    record: Record
    vocabulary: Vocabulary
    origin: Origin
    with_dataset: bool

    def __call__(self, plugin: Plugin, settings: Settings, needs: Needs) -> Inputs:
        workspace = self.workspace
        record = self.record
        protocol = settings.updated({"protocol.views": 0}).protocol
        self._require_same_backbone(protocol)
        banked_block = _banked_block(workspace, settings, needs)
        images = None
        if self.with_dataset:
            split_names = ["val", "test"] if _uses_bank(protocol, needs, banked_block) else []
            images = _images(workspace, self._dataset(), protocol, workspace.viewing(protocol), split_names)
        facts = DatasetFacts(record.dataset, record.k, record.filtered, record.published_split)
        image_probe = workspace.extractor(protocol).probe
        return Inputs(facts, self.vocabulary, record.content, self.origin, images, banked_block, image_probe)

    def _require_same_backbone(self, protocol: Protocol) -> None:
        recorded = self.record.content
        if self.workspace.extractor(protocol).weights != recorded.backbone:
            raise UserError(
                f"{protocol.backbone} does not have the weights that this run had. Restore the original weights."
            )
        if recorded.backbone_config not in ("", backbone_config(self.workspace, protocol)):
            raise UserError(
                f"{protocol.backbone} does not have the configuration, text projection and tokenizer that this run "
                "had. Restore the original files."
            )

    def _dataset(self) -> Dataset:
        try:
            dataset = self.workspace.dataset(self.origin.dataset)[1]
        except UserError as error:
            raise UserError(f"{error}\nIf the dataset has moved, give its new path to --data.") from None
        if dataset.fingerprint != self.record.content.split:
            raise UserError(f"{self.origin.dataset} is not the split that this run had. Give the original to --data.")
        return dataset


def backbone_config(workspace: Workspace, protocol: Protocol) -> str:
    """Returns a digest of everything except the weights that affects the backbone's output, or "" if nothing does."""
    config = workspace.extractor(protocol).config
    framing = workspace.viewing(protocol).framing
    return config if framing == Framing.imagenet(protocol.image_size) else digest(config, framing)


def _require_support(workspace: Workspace, needs: Needs, protocol: Protocol, method: str) -> None:
    """Raises Unsupported if the protocol cannot give the method the inputs that it needs."""
    extractor = workspace.extractor(protocol)
    if needs.text and not extractor.has_text:
        raise Unsupported(method, needs_a_text_side(protocol))
    if needs.text:
        # load it now, so that an error comes before the bank is built
        workspace.tokenizer(protocol.backbone.removeprefix("hf:"))
    if needs.image_tower and protocol.finetune:
        raise Unsupported(method, "chooses for itself what trains in the backbone. Set protocol.finetune to false.")
    if lacking := [kind for kind in feature_kinds(needs) if kind not in extractor.shapes]:
        raise Unsupported(
            method, f"needs {list_names(lacking)}, which {protocol.backbone} does not give. Choose a ResNet or a ViT."
        )
    if needs_second_view(needs) and protocol.views in (0, 1):
        raise Unsupported(method, "needs two views of an image. Set protocol.views to 2 or more, or to 'fresh'.")


def _banked_block(workspace: Workspace, settings: Settings, needs: Needs) -> str | None:
    """Returns the name of the block input that the bank stores under train.bank_blocks, and otherwise None."""
    if not settings.train.bank_blocks:
        return None
    if settings.protocol.views == "fresh":
        raise UserError("No bank can hold fresh views. For train.bank_blocks, set protocol.views to a number.")
    return f"{BLOCK}{first_block(needs, workspace.extractor(settings.protocol).depth)}"


def _uses_bank(protocol: Protocol, needs: Needs, banked_block: str | None) -> bool:
    return bool(banked_block) or not (protocol.finetune or needs_pixels(needs))


def _images(
    workspace: Workspace, dataset: Dataset, protocol: Protocol, viewing: Viewing, split_names: list[str]
) -> Images:
    """Returns the images with a bank for each of these splits. List small splits first, to find bad images early."""
    extractor = workspace.extractor(protocol)
    cache = workspace.paths.cache.absolute()
    banks = {
        split_name: extractor.bank(cache, dataset.images(split_name), viewing.for_split(split_name))
        for split_name in split_names
    }
    return Images(dataset, viewing, banks)
