"""A small synthetic task, on which a method trains in seconds."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from czsl_bench.api import Batch, Needs, Partner, TextEncoder
from czsl_bench.config.precedence import checked_settings
from czsl_bench.config.settings import Settings
from czsl_bench.data.dataset import Dataset
from czsl_bench.experiments.resolve import resolve
from czsl_bench.experiments.spec import DatasetFacts, Inputs
from czsl_bench.features.backbones.stand_ins import stand_in
from czsl_bench.features.inputs import STAGES, feature_kinds, input_shapes, kind_of
from czsl_bench.model.module import Model
from czsl_bench.model.vocabulary import Vocabulary
from czsl_bench.plugins.plugin import Plugin
from czsl_bench.records.formats import Content
from czsl_bench.records.layout import Origin
from czsl_bench.training.sampler import Sampler
from czsl_bench.training.starting import study

# These sizes all differ, so that a method that confuses two of them fails.
ATTRS = 5
OBJS = 6
WORD_WIDTH = 20
FEATURE_DIM = 32
COPIES = 2  # the number of images of each seen pair
SEEN_PAIRS = 18
IMAGE_SIZE = 32
_LEARNING_RATE = 3e-3
SHORT_RUN = 4  # steps


class _ToyText(TextEncoder):
    """A small random text encoder, which needs no download."""

    logit_scale = 20.0
    longest = 75

    def __init__(self) -> None:
        generator = torch.Generator().manual_seed(0)
        self.tokens = torch.randn(1024, 48, generator=generator) / 10
        self.layers = torch.randn(48, 256, generator=generator), torch.randn(256, FEATURE_DIM, generator=generator)

    def token_vectors(self, text: str, opening: bool = False) -> Tensor:
        return self.tokens[[int.from_bytes(word.encode()) % 1021 for word in text.split()]]

    def encode(self, vectors: Tensor, lengths: Tensor) -> Tensor:
        counted = torch.arange(vectors.shape[1], device=vectors.device) < lengths.to(vectors.device)[:, None]
        first, second = (layer.to(vectors) for layer in self.layers)
        return ((vectors * counted[..., None]).sum(1) @ first).sin() @ second


class _Examples(NamedTuple):
    """A vocabulary, and the labels and ids of a few images."""

    vocabulary: Vocabulary
    candidates: Tensor
    pair: Tensor
    id: Tensor


def _synthetic_examples(generator: np.random.Generator) -> _Examples:
    all_pairs = torch.cartesian_prod(torch.arange(ATTRS), torch.arange(OBJS))
    attr, obj = all_pairs.T
    # As in real splits, one object has a single training attribute, so some images lack a partner.
    is_seen = ((attr + obj) % 3 != 0) & ((obj < OBJS - 1) | (attr == 0))
    seen = all_pairs[is_seen]
    vocabulary = Vocabulary(
        tuple(f"attribute {letter}" for letter in "abcde"),
        tuple(f"object{number}" for number in range(OBJS)),
        generator.normal(0, 0.4, (ATTRS + OBJS, WORD_WIDTH)).astype(np.float32),
        seen.numpy(),
        np.full(len(seen), COPIES),
        all_pairs[~is_seen][::2].numpy(),
        FEATURE_DIM,
    )
    return _Examples(vocabulary, all_pairs, torch.arange(len(seen)).repeat(COPIES), torch.arange(len(seen) * COPIES))


def _examples_from_dataset(dataset: Dataset, generator: np.random.Generator) -> _Examples:
    """Returns examples with all names and pairs of a dataset, and with the ids of a few of its training images."""
    split = dataset.split
    vectors = generator.normal(0, 0.4, (len(split.attrs) + len(split.objs), WORD_WIDTH)).astype(np.float32)
    whole = Vocabulary.of(split, vectors, FEATURE_DIM)
    pair = np.searchsorted(split.seen, split.labels[split.rows("train")])
    chosen = np.unique(pair)
    # Choose pairs with only a few different objects, so that the images have partners.
    by_object = np.argsort(whole.seen[chosen, 1], kind="stable")
    chosen = chosen[by_object[:SEEN_PAIRS]]
    rows_by_pair = [np.resize(np.flatnonzero(pair == each), COPIES) for each in chosen]
    rows = np.stack(rows_by_pair, axis=1).ravel()
    vocabulary = replace(whole, seen_counts=np.bincount(pair[rows], minlength=len(whole.seen)))
    candidates = torch.tensor(np.concatenate([whole.seen[chosen], whole.unseen[:SEEN_PAIRS]]))
    return _Examples(vocabulary, candidates, torch.tensor(pair[rows]), torch.tensor(dataset.images("train").keys[rows]))


class _ToyTrainingSet:
    def __init__(self, task: "ToyTask", model: Model) -> None:
        self.attr, self.obj = task.seen[task.pair].T
        self.pair = task.pair.clone()
        self.id = task.id.clone()
        self._task = task
        self._model = model

    def batches(self, rows: Tensor | None = None, own_views: bool = False) -> Iterator[Batch]:
        for images in torch.arange(len(self.pair))[slice(None) if rows is None else rows].split(16):
            batch = Batch(self._task.take(images), self.attr[images], self.obj[images], self.pair[images], images)
            yield self._model.with_features(batch)


class ToyTask:
    """A few images with synthetic features, for one method in one world.

    With `dataset`, the task uses that dataset's names, pairs and image ids.
    """

    def __init__(
        self, plugin: Plugin, settings: Settings, world: Literal["closed", "open"], dataset: Dataset | None = None
    ) -> None:
        self._dataset = dataset
        toy_values = {
            "protocol.world": world,
            "protocol.finetune": False,
            "train.optimizer": "adam",
            "train.lr": _LEARNING_RATE,
        }
        toy_values |= {"train.weight_decay": 0.0, "train.momentum": 0.0, "train.init_from": ""}
        toy_values["train.epochs"] = settings.train.epochs or SHORT_RUN
        method = plugin.load()
        needs = method.needs_for(method.Config.model_validate(settings.method))
        owns_a_tower = needs.image_tower or needs.text_tower
        self.stand_in = stand_in(settings.protocol.backbone, needs.text, FEATURE_DIM) if owns_a_tower else None
        toy_values["protocol.image_size"] = self.stand_in.image_size if self.stand_in else IMAGE_SIZE
        self.model_spec = resolve(plugin, self._make_inputs, settings.model_dump() | toy_values).model_spec

    def _make_inputs(self, plugin: Plugin, settings: Settings, needs: Needs) -> Inputs:
        """Generates the labels and the features of a few images."""
        generator = np.random.default_rng(0)
        side = settings.protocol.image_size
        examples = _examples_from_dataset(self._dataset, generator) if self._dataset else _synthetic_examples(generator)
        vocabulary, self.all_pairs, self.pair, self.id = examples
        self.seen = torch.tensor(vocabulary.seen)
        attrs = len(vocabulary.attrs)
        attr, obj = self.seen[self.pair].T
        prototypes = torch.tensor(generator.normal(size=(len(vocabulary.vectors), FEATURE_DIM)), dtype=torch.float32)
        noise = torch.tensor(generator.normal(0, 0.3, (len(attr), 3, 3, FEATURE_DIM)), dtype=torch.float32)
        maps = ((prototypes[attr] + prototypes[attrs + obj])[:, None, None] + noise).relu()
        stages = {
            name: maps.repeat_interleave(2, 1).repeat_interleave(2, 2)[..., 4 * later :]
            for later, name in enumerate(reversed(STAGES), 1)
        }
        features = {"pooled": maps.mean((1, 2)), "maps": maps, **stages}
        features["tokens"] = torch.cat([features["pooled"][:, None], maps.flatten(1, 2)], dim=1)
        tile = (64 * maps[..., :12]).clamp(max=255).byte().view(-1, 6, 6, 3)
        tiles = math.ceil(side / 6)
        pixels = tile.repeat(1, tiles, tiles, 1)[:, :side, :side]
        if self.stand_in and needs.image_tower:
            features = self.stand_in.backbone(pixels, {"pooled", *feature_kinds(needs)})
        shapes = input_shapes(needs, {kind: tuple(x.shape[1:]) for kind, x in features.items()}, side)
        vocabulary = replace(vocabulary, feature_dim=features["pooled"].shape[1], input_shapes=shapes)
        features |= {"pixels": pixels, "id": self.id}
        self.inputs = {name: features[kind_of(name)] for name in shapes}
        self.sampler = Sampler(self.seen[self.pair], 0, 0, needs)
        no_digests = Content(split="", backbone="", words="", source="")
        return Inputs(DatasetFacts("made up"), vocabulary, no_digests, Origin("", plugin.name, ""))

    def with_setting(self, key: str, value: object) -> "ToyTask":
        """Returns the same task for another value of one of the method's settings."""
        plugin, settings = self.model_spec.plugin, self.model_spec.settings
        settings = checked_settings(settings.model_dump() | {key: value}, plugin.name, plugin.load().Config)
        return ToyTask(plugin, settings, settings.protocol.world, self._dataset)

    def take(self, images: Tensor | slice = slice(None)) -> dict[str, Tensor]:
        """Returns the method's inputs for these images, by name."""
        return {name: x[images] for name, x in self.inputs.items()}

    def build(self, seed: int = 0) -> Model:
        """Returns a new model on the CPU."""
        backbone, text, _ = copy.deepcopy(self.stand_in) or (None, _ToyText(), None)
        return self.model_spec.build(seed, torch.device("cpu"), text, backbone)

    def study(self, model: Model, epoch: int) -> None:
        """Calls the method's hooks that read the whole training set, if it has any."""
        if model.studies:
            study(model, _ToyTrainingSet(self, model), epoch)

    def batch(self, epoch: int, size: int | None = None) -> Batch:
        """Returns the first `size` images of an epoch as one batch. By default, the batch has all images."""
        plan = self.sampler.epoch(epoch)
        main, *others = (samples.take(slice(size)) for samples in plan.roles)
        attr, obj = self.seen[self.pair].T
        partners = [Partner(self.take(p.images), attr[p.images], obj[p.images], p.found) for p in others]
        pair = self.pair[main.images]
        return Batch(
            self.take(main.images),
            attr[main.images],
            obj[main.images],
            pair,
            plan.keys[:size],
            same_attr=partners[0] if len(partners) == 2 else None,
            same_obj=partners[-1] if partners else None,
        )

    @torch.no_grad()
    def scores(self, model: Model, images: Tensor | slice = slice(None), pairs: Tensor | None = None) -> Tensor:
        """Returns the model's [B, P] scores in eval mode. The default is all images and all candidate pairs."""
        method = model.eval().method
        pairs = self.all_pairs if pairs is None else pairs
        method.start_scoring()
        return method.score(method.embed_images(model.features(self.take(images))), method.embed_pairs(pairs))
