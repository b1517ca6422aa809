"""Runs a frozen backbone over images to fill their bank, in one process or across the ranks of a seed."""

import itertools
import uuid
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from czsl_bench.config.settings import Protocol
from czsl_bench.data.dataset import ImageSet
from czsl_bench.errors import UserError
from czsl_bench.features.backbones import load_backbone
from czsl_bench.features.backbones.base import Backbone
from czsl_bench.features.bank import ABOUT, FORMAT, Bank, build_lock
from czsl_bench.features.bank_builder import Build, Progress
from czsl_bench.features.image_probe import feature_probe, made_up_image, probes_agree, stored_probe
from czsl_bench.features.inputs import BLOCK, FEATURES, STAGES
from czsl_bench.features.viewing import Viewing
from czsl_bench.files import digest
from czsl_bench.probing import HALF_PRECISION_TOLERANCE, TOLERANCE
from czsl_bench.system import usable_cores

Gather = Callable[[Any], list[Any]]  # each rank gives one item, and gets the items of all ranks


class Extractor:
    """A frozen backbone with its digests and feature shapes. It finds and fills the backbone's banks."""

    def __init__(self, backbone: str, image_size: int, precision: str = "fp32", normalize: str = "backbone") -> None:
        self.name = backbone
        self.image_size = image_size
        self.precision = precision
        self.normalize = normalize
        self.is_vision_language = self.backbone.is_vision_language
        self.weights = self.backbone.digest()
        self.has_text = self.backbone.has_text
        try:
            kinds = [kind for kind in FEATURES if self.backbone.has_stages or kind not in STAGES]
            sample = self.backbone(torch.tensor(np.array(made_up_image(image_size, image_size)))[None], kinds)
        except (RuntimeError, AssertionError, ValueError) as error:
            raise UserError(
                f"{backbone} cannot take images of {image_size} pixels ({error}). Change protocol.image_size."
            ) from None
        self.shapes = {kind: tuple(features.shape[1:]) for kind, features in sample.items()}
        self.config = self.backbone.config_digest()
        self.probe = feature_probe(sample["pooled"][0])
        self.depth = self.backbone.depth
        self.shapes |= {f"{BLOCK}{index}": self.shapes["tokens"] for index in range(self.depth + 1)}
        self._banks: WeakValueDictionary[Path, Bank] = WeakValueDictionary()  # so each bank is locked only once

    @staticmethod
    def arguments(protocol: Protocol) -> tuple[str, int, str, str]:
        """Returns the constructor's arguments for a protocol."""
        return protocol.backbone, protocol.image_size, protocol.backbone_precision, protocol.normalize

    @cached_property
    def backbone(self) -> Backbone:
        return load_backbone(self.name, self.precision, self.normalize)

    def unload(self) -> None:
        """Frees the weights until a bank next needs them."""
        vars(self).pop("backbone", None)

    def bank(self, cache: Path, images: ImageSet, viewing: Viewing) -> Bank:
        """Returns the bank for these images and views. While it exists, `cache --remove` does not remove it."""
        transform = self.name, self.weights, self.image_size, self.precision, viewing.count
        key = digest(FORMAT, images.keys.tobytes(), *transform, *viewing.key())
        key = digest(key, self.config) if self.config else key
        # The features may have changed for a reason that the key does not cover. We then use a new folder.
        folders = (cache / "banks" / (digest(key, number) if number else key) for number in itertools.count())
        folder = next(folder for folder in folders if self._can_use(folder, viewing))
        bank = self._banks.setdefault(folder, Bank(folder, len(images.paths), max(int(viewing.count), 1), self.shapes))
        if folder.exists():
            bank.hold()
        return bank

    def _can_use(self, folder: Path, viewing: Viewing) -> bool:
        """Returns whether this folder is free, or holds the features that this backbone and these views give."""
        stored = stored_probe(folder / ABOUT)
        if stored is None:  # an earlier release's bank is trusted, unless a transform file made its views
            return not (viewing.code and (folder / ABOUT).exists())
        tolerance = TOLERANCE if self.precision == "fp32" else HALF_PRECISION_TOLERANCE
        return probes_agree(stored, self.probe, tolerance) and probes_agree(stored, viewing.probe, TOLERANCE)

    def _require_usable(self, bank: Bank, viewing: Viewing) -> None:
        if not self._can_use(bank.folder, viewing):
            raise UserError(f"Another command has just built {bank.folder} with other views. Run this one again.")

    def fill(
        self,
        bank: Bank,
        images: ImageSet,
        viewing: Viewing,
        kinds: Collection[str],
        show: Progress,
        share: tuple[int, int] | None = None,
        on: Sequence[torch.device] = (),
    ) -> bool:
        """Builds the missing chunks of these kinds, and returns whether there were any.

        With `share`, which is (index, count), it builds only every count-th chunk, with this process's own threads, and
        another process must hold the `build_lock`. It runs on the devices `on`, or else on the CPU.
        """
        bank.hold()
        if all(map(bank.is_finished, kinds)):
            self._require_usable(bank, viewing)
            return False
        chunks = bank.chunks[share[0] :: share[1]] if share else bank.chunks
        with build_lock(bank.folder, images.name, take=share is None):
            self._require_usable(bank, viewing)
            missing = {kind: bank.missing(kind, chunks) for kind in kinds}
            if was_incomplete := any(missing.values()):
                if "pooled" not in missing:  # the backbone computes it anyway
                    missing["pooled"] = bank.missing("pooled", chunks)
                about = {"dataset": images.name, "backbone": self.name, "image_size": self.image_size}
                bank.describe({**about, "views": viewing.count, "probe": self.probe | viewing.probe})
                Build(bank, images, viewing, missing, self.name, show).run(
                    self.backbone, on or [torch.device("cpu")], torch.get_num_threads() if share else usable_cores()
                )
            if share in (None, (0, 1)):
                for kind in missing:
                    bank.mark_finished(kind)
        return was_incomplete

    def fill_together(
        self,
        bank: Bank,
        images: ImageSet,
        viewing: Viewing,
        kinds: Collection[str],
        show: Progress,
        index: int,
        gather: Gather,
        device: torch.device,
    ) -> None:
        """Fills a bank with all ranks of a seed, which must all call this. Ranks that share a cache divide the work."""
        bank.hold()
        if all(gather(all(map(bank.is_finished, kinds)))):
            return
        team = _ranks_that_see(bank.folder.parent, index, gather)
        arguments = bank, images, viewing, kinds, show
        with build_lock(bank.folder, images.name, take=index == team[0]):
            gather(None)
            self.fill(*arguments, (team.index(index), len(team)), [device])
            gather(None)
            if index == team[0] and len(team) > 1:
                self.fill(*arguments, (0, 1), [device])  # a network disk can lose writes that share a page
            gather(None)


def _ranks_that_see(folder: Path, index: int, gather: Gather) -> list[int]:
    """Returns the ranks that share this folder with this rank.

    The same path may be on different disks on different nodes, so each rank writes a file and looks for the others'.
    """
    folder.mkdir(parents=True, exist_ok=True)
    mark = folder / f".rank-{uuid.uuid4().hex}"
    mark.touch()
    try:
        seen = gather([(folder / name).exists() for name in gather(mark.name)])
    finally:
        mark.unlink()
    return [rank for rank, marks in enumerate(seen) if marks == seen[index]]
