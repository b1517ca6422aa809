"""The datasets, backbones and word vectors of one command. Each is loaded once."""

import functools
import logging

import numpy as np
import torch

from czsl_bench.api import TextEncoder
from czsl_bench.config.settings import Paths, Protocol
from czsl_bench.data import locations, verify
from czsl_bench.data.dataset import Dataset
from czsl_bench.data.word_vectors import name_vectors
from czsl_bench.errors import UserError
from czsl_bench.features.backbones import load_text_encoder
from czsl_bench.features.backbones.hf import load_tokenizer
from czsl_bench.features.extractor import Extractor
from czsl_bench.features.viewing import Viewing

log = logging.getLogger(__name__)


class Workspace:
    """Loads datasets, backbones and word vectors when they are first needed, and keeps them for later calls."""

    def __init__(self, paths: Paths) -> None:
        self.paths = paths
        self.dataset = functools.cache(self._dataset)
        self.tokenizer = functools.cache(load_tokenizer)
        self._extractor = functools.cache(Extractor)
        self._vectors: dict[object, np.ndarray] = {}
        self._viewings: dict[str, Viewing] = {}
        self._tried: set[tuple[str, int]] = set()

    def _dataset(self, wanted: str) -> tuple[locations.Location, Dataset]:
        location, dataset = locations.load_dataset(locations.locate(wanted, self.paths))
        for warning in verify.checks(dataset, location.card):
            log.warning(f"{dataset.name}: {warning}")
        return location, dataset

    def extractor(self, protocol: Protocol) -> Extractor:
        """Returns the feature extractor of the protocol's backbone."""
        return self._extractor(*Extractor.arguments(protocol))

    def viewing(self, protocol: Protocol, dataset: Dataset | None = None) -> Viewing:
        """Returns how the protocol makes views of images. A transform file is read only once.

        If a dataset is given, the transform is also tested on some of its training images.
        """
        key = protocol.model_dump_json(include={"backbone", "image_size", "resize", "views", "augment"})
        if key not in self._viewings:
            self._viewings[key] = Viewing.of(protocol)
        if dataset and (key, id(dataset)) not in self._tried:
            self._viewings[key].try_on(dataset.images("train"))
            self._tried.add((key, id(dataset)))
        return self._viewings[key]

    def vectors(self, dataset: Dataset, protocol: Protocol) -> np.ndarray:
        """Returns the word vectors of the dataset's attributes, followed by those of its objects."""

        def text_encoder() -> TextEncoder:
            if not self.extractor(protocol).has_text:
                raise UserError(f"protocol.words = 'backbone' {needs_a_text_side(protocol)}")
            return load_text_encoder(protocol.backbone, torch.device("cpu"))

        key = (id(dataset), protocol.words, protocol.backbone)
        if key not in self._vectors:
            names = [*dataset.split.attrs, *dataset.split.objs]
            self._vectors[key] = name_vectors(protocol.words, names, dataset.aliases, self.paths.data, text_encoder)
        return self._vectors[key]


def needs_a_text_side(protocol: Protocol) -> str:
    """Returns the end of the error message for a backbone that has no text encoder."""
    return (
        f"needs a backbone with a text side, and {protocol.backbone} has none. "
        "Set protocol.backbone to a CLIP or SigLIP model, such as hf:google/siglip-base-patch16-224."
    )
