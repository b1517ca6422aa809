"""Checks that every reported number comes from the saved model, and that no score depends on other images or pairs.

Each check returns a message with the cause and the fix, or None if the rule holds.
"""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from czsl_bench.errors import UserError, list_names
from czsl_bench.evaluation.summary import Summary
from czsl_bench.features.backbones.pretrained import own_tensors
from czsl_bench.model.checkpoints import checksum
from czsl_bench.model.module import Model
from czsl_bench.scoring.rounding import FULL_PRECISION, HALF_PRECISION, Tolerance, uses_half_precision

IMAGES_SCORED_AGAIN = 8
_SHARE_OF_IMAGES_EXCUSED = 0.25  # rounding can change a discrete choice in a method, such as an argmax
Scorer = Callable[[Tensor, Tensor], Tensor]  # takes image positions and [P, 2] pairs, and returns their scores


class BrokenRule(UserError):
    """The error for a method that breaks one of these rules. All ranks raise it together."""


def changed_state(model: Model, before: Mapping[str, Tensor]) -> str | None:
    """Checks that scoring did not change the model. `before` is a snapshot from before any image was scored."""
    now = model.state_dict()
    changed = sorted(name for name in before.keys() | now.keys() if not _same(before.get(name), now.get(name)))
    if not changed:
        return None
    return (
        f"Scoring changed {_names(changed)}, so val and test images would become part of the model. Change it only "
        "while self.training is true, or in start_scoring; a cache is a buffer with persistent=False. Test-time "
        "adaptation is a protocol of its own: declare it with Needs(adapts=True), and write score_adapting."
    )


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None or (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    second = second.cpu()
    return torch.equal(first, second) or torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)


def frozen_checksums(model: Model) -> dict[str, str]:
    """Returns a checksum of each frozen tensor in the method's towers."""
    tensors = {
        f"{path}.{name}": tensor
        for path, module in model.named_modules()
        for name, tensor in own_tensors(module).items()
    }
    return {name: checksum({"": tensor}) for name, tensor in tensors.items() if name in model.frozen_keys}


def changed_towers(model: Model, at_first: Mapping[str, str]) -> str | None:
    """Checks that training did not change a frozen tensor. `at_first` is `frozen_checksums` from before training."""
    now = frozen_checksums(model)
    changed = [name for name in at_first if now.get(name) != at_first[name]]
    if not changed:
        return None
    return (
        f"Training changed {_names(changed)}, which is frozen, so no checkpoint would hold the change. Unfreeze it in "
        "__init__, or change a copy.deepcopy of the tower, which is saved whole."
    )


def dependent_scores(score: Scorer, summary: Summary) -> str | None:
    """Checks that a score depends only on its own image and pair.

    It scores a few images again, in another batch and another block, against their true and best competing pairs.
    """
    assert summary.best_seen_rival is not None and summary.best_unseen_rival is not None
    rows = np.arange(min(IMAGES_SCORED_AGAIN, (len(summary.true) + 1) // 2))[::-1].copy()
    named = np.stack([summary.pairs, summary.best_seen_rival, summary.best_unseen_rival], axis=1)[rows]
    first = np.stack([summary.true, summary.seen_rivals[:, 0], summary.unseen_rivals[:, 0]], axis=1)[rows]
    # Where there is no competing pair, use the true pair.
    named = np.where(np.isfinite(first)[..., None], named, named[:, :1])
    first = np.where(np.isfinite(first), first, first[:, :1])
    pairs, columns = np.unique(named.reshape(-1, 2), axis=0, return_inverse=True)

    def raw_scores(some_pairs: np.ndarray) -> Tensor:
        return score(torch.tensor(rows), torch.tensor(some_pairs))

    def scored(some_pairs: np.ndarray) -> np.ndarray:
        return raw_scores(some_pairs).double().cpu().numpy().copy()

    again = scored(pairs)
    second = np.take_along_axis(again, columns.reshape(-1, 3), axis=1)
    spread = np.ptp(np.quantile(again, [0.25, 0.75]))
    size = np.median(abs(again))

    def differ(one: np.ndarray, other: np.ndarray, tolerance: Tolerance) -> bool:
        allowed = tolerance.of_spread * spread + tolerance.of_size * (size + abs(one))
        return bool((abs(one - other) > allowed).any(axis=1).mean() > _SHARE_OF_IMAGES_EXCUSED)

    if not differ(first, second, FULL_PRECISION):
        return None
    tolerance = HALF_PRECISION if uses_half_precision(lambda: raw_scores(pairs)) else FULL_PRECISION
    if not differ(first, second, tolerance):
        return None
    if differ(again, scored(pairs), tolerance):
        return (
            "Two calls give different scores. Apply dropout and other randomness only while self.training is true, and "
            "let no score depend on the images that were scored before."
        )
    if differ(again[:, ::-2], scored(pairs[::-2].copy()), tolerance):
        return (
            "A pair's score depends on the other pairs of its block, and candidates are scored in blocks. Do not use a "
            "softmax or other statistics over the pairs. A score does not have to be a probability."
        )
    return (
        "An image's scores depend on the other images of its batch, or on those that were scored before. "
        "Do not use statistics over val or test images."
    )


def _names(keys: list[str]) -> str:
    return list_names((key.removeprefix("method.") for key in keys), 4)
