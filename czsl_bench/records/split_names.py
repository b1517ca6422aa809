"""The names and training pairs of a seed's split, for the commands that do not load the dataset."""

import json

import numpy as np
import safetensors
from pydantic import NonNegativeInt, ValidationError

from czsl_bench.data.split import Split
from czsl_bench.errors import UserError
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.records.stored_metrics import Stored

SPLIT_NAMES = "split.json"  # in the folder of a seed that has no model


class SplitNames(Stored):
    """The vocabulary and the training pairs of a split."""

    attrs: list[str]
    objs: list[str]
    seen: list[tuple[NonNegativeInt, NonNegativeInt]]  # the attribute and object of each training pair
    seen_counts: list[NonNegativeInt]  # the number of training images of each training pair

    @classmethod
    def of(cls, split: Split) -> "SplitNames":
        counts = np.bincount(np.searchsorted(split.seen, split.labels[split.rows("train")]), minlength=len(split.seen))
        seen = split.decode(split.seen).tolist()
        return cls(attrs=list(split.attrs), objs=list(split.objs), seen=seen, seen_counts=counts.tolist())

    @classmethod
    def stored_in(cls, folder: SeedFolder) -> "SplitNames | None":
        """Reads them from split.json, or from the model's small arrays. Returns None if the seed has neither."""
        path = folder.model if folder.model.exists() else folder.path / SPLIT_NAMES
        if not path.exists():
            return None
        try:
            if path.name == SPLIT_NAMES:
                return cls.model_validate_json(path.read_bytes())
            with safetensors.safe_open(path, "np") as file:
                notes = json.loads(file.metadata()["notes"])
                arrays = {name: file.get_tensor(f"vocabulary/{name}").tolist() for name in ("seen", "seen_counts")}
            return cls(attrs=notes["attrs"], objs=notes["objs"], **arrays)
        except (safetensors.SafetensorError, ValidationError, KeyError, ValueError, TypeError):
            raise UserError(f"{path} is damaged.") from None
