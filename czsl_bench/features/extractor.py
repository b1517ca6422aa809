"""Runs a frozen backbone over images to fill their bank: alone, on every device of this machine, or rank by rank."""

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
from czsl_bench.features.building import Build, Progress
from czsl_bench.features.image_probe import feature_probe, made_up_image, probes_agree, stored_probe
from czsl_bench.features.inputs import BLOCK, FEATURES, STAGES
from czsl_bench.features.viewing import Viewing
from czsl_bench.files import digest
from czsl_bench.probing import HALF_PRECISION_TOLERANCE, TOLERANCE
from czsl_bench.system import usable_cores

Gather = Callable[[Any], list[Any]]  # every rank gives an item, and gets those of all


class Extractor:
    def __init__(self, backbone: str, image_size: int, precision: str = "fp32", normalize: str = "backbone") -> None:
        self.name, self.image_size, self.precision, self.normalize = backbone, image_size, precision, normalize
        self.is_vision_language = self.backbone.is_vision_language
        self.weights, self.has_text = self.backbone.digest(), self.backbone.has_text
        try:
            kinds = [kind for kind in FEATURES if self.backbone.has_stages or kind not in STAGES]
            sample = self.backbone(torch.tensor(np.array(made_up_image(image_size, image_size)))[None], kinds)
        except (RuntimeError, AssertionError, ValueError) as error:
            raise UserError(
                f"{backbone} cannot take images of {image_size} pixels ({error}). Change protocol.image_size."
            ) from None
        self.shapes = {kind: tuple(features.shape[1:]) for kind, features in sample.items()}
        self.config, self.probe = self.backbone.config_digest(), feature_probe(sample["pooled"][0])
        self.depth = self.backbone.depth
        self.shapes |= {f"{BLOCK}{index}": self.shapes["tokens"] for index in range(self.depth + 1)}
        self._banks: WeakValueDictionary[Path, Bank] = WeakValueDictionary()  # so that each takes one open file

    @staticmethod
    def arguments(protocol: Protocol) -> tuple[str, int, str, str]:
        return protocol.backbone, protocol.image_size, protocol.backbone_precision, protocol.normalize

    @cached_property
    def backbone(self) -> Backbone:
        return load_backbone(self.name, self.precision, self.normalize)

    def unload(self) -> None:
        """Frees the weights until a bank next needs them."""
        vars(self).pop("backbone", None)

    def bank(self, cache: Path, images: ImageSet, viewing: Viewing) -> Bank:
        """While the result lives, `cache --remove` leaves the bank alone."""
        transform = self.name, self.weights, self.image_size, self.precision, viewing.count
        key = digest(FORMAT, images.keys.tobytes(), *transform, *viewing.key())
        key = digest(key, self.config) if self.config else key
        # Something that no key covers may have changed the features. The bank with that key then stays as it is.
        folders = (cache / "banks" / (digest(key, number) if number else key) for number in itertools.count())
        folder = next(folder for folder in folders if self._can_use(folder, viewing))
        bank = self._banks.setdefault(folder, Bank(folder, len(images.paths), max(int(viewing.count), 1), self.shapes))
        if folder.exists():
            bank.hold()
        return bank

    def _can_use(self, folder: Path, viewing: Viewing) -> bool:
        """Whether this folder is free, or holds features that this backbone and these views would give again."""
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
        """Builds what the bank lacks of these kinds, and says whether it lacked anything.

        With `share`, which is (index, count), it looks only at every count-th chunk, on this process's own threads,
        and another process holds the `build_lock`. It works `on` these devices, or else on the CPU.
        """
        bank.hold()
        if all(map(bank.is_finished, kinds)):
            self._require_usable(bank, viewing)
            return False
        chunks = bank.chunks[share[0] :: share[1]] if share else bank.chunks
        with build_lock(bank.folder, images.name, take=share is None):
            self._require_usable(bank, viewing)
            missing = {kind: bank.missing(kind, chunks) for kind in kinds}
            if lacked := any(missing.values()):
                if "pooled" not in missing:  # it comes free with any other
                    missing["pooled"] = bank.missing("pooled", chunks)
                about = {"dataset": images.name, "backbone": self.name, "image_size": self.image_size}
                bank.describe({**about, "views": viewing.count, "probe": self.probe | viewing.probe})
                Build(bank, images, viewing, missing, self.name, show).run(
                    self.backbone, on or [torch.device("cpu")], torch.get_num_threads() if share else usable_cores()
                )
            if share in (None, (0, 1)):
                for kind in missing:
                    bank.mark_finished(kind)
        return lacked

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
        """Every rank of a seed calls this. Those that see the same cache folder build its bank between them."""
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
    """Nodes can have one path for different disks, so each rank leaves a mark and looks for the others'."""
    folder.mkdir(parents=True, exist_ok=True)
    mark = folder / f".rank-{uuid.uuid4().hex}"
    mark.touch()
    try:
        seen = gather([(folder / name).exists() for name in gather(mark.name)])
    finally:
        mark.unlink()
    return [rank for rank, marks in enumerate(seen) if marks == seen[index]]
