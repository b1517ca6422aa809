"""Checks during training that a model's saved weights are enough to give its scores again."""

import copy
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from czsl_bench.errors import list_names
from czsl_bench.evaluation.metrics import val_tolerance
from czsl_bench.evaluation.summary import Summary
from czsl_bench.model.module import Model
from czsl_bench.scoring import blockwise
from czsl_bench.scoring.evaluator import Evaluator
from czsl_bench.scoring.rules import BrokenRule
from czsl_bench.training.method_state import MethodState

_IMAGES = 8
_PAIRS = 8
_SHARE_OF_IMAGES_EXCUSED = 0.25  # rounding can change the order of pairs with nearly equal scores
_USE_A_BUFFER = (
    "Keep every number that the scores depend on in a parameter or a buffer. Create it in __init__, in its final "
    "shape, with self.register_buffer(NAME, tensor), and change it in place."
)


class RebuildCheck:
    """Compares the trained model's scores with those that its saved weights would give.

    Create it before training. Every rank must call `require` at the same time.
    """

    def __init__(self, evaluator: Evaluator, state: MethodState) -> None:
        self._evaluator = evaluator
        self._state = state
        self._shapes = _shapes(evaluator.model.state_dict())

    def require(self, weights: Mapping[str, Tensor], trained: Summary, is_first: bool) -> None:
        """Raises BrokenRule if a new method with these weights would give other results on val.

        Args:
            weights: The model's present state_dict.
            trained: The val summary that the model has just given.
            is_first: Whether this is the seed's first evaluation. The method is then built again, unless it holds a
                backbone, of which two copies may not fit in memory.
        """
        evaluator = self._evaluator
        model_spec = evaluator.experiment.model_spec
        changed = self._state.changes().names
        rebuilds = is_first and (not model_spec.loads_backbone or _shapes(weights) != self._shapes)
        if not any(evaluator.rank.gather(rebuilds or bool(changed))):
            return
        trained_scores = self._sample_scores(evaluator.model)
        again = copy.copy(evaluator)
        with self._state.as_built():
            fault = None
            is_same = True
            try:
                if rebuilds:
                    again.model = rebuilt(evaluator, weights)
                is_same = torch.allclose(trained_scores, self._sample_scores(again.model), rtol=1e-5, atol=0)
            except BrokenRule as error:
                fault = str(error)
            except Exception as error:
                fault = f"A new method with the saved weights cannot score ({error!r}). {_cause(changed)}"
            evaluator.raise_if_any_rank_failed(fault)
            if not all(evaluator.rank.gather(is_same)):
                saved = again.summaries("val")[0]
                fault = other_val_auc(evaluator.auc(trained), evaluator.auc(saved), changed)
                evaluator.raise_if_any_rank_failed(fault or _other_answers(trained, saved, changed))

    def _sample_scores(self, model: Model) -> Tensor:
        split = self._evaluator.experiment.dataset.split
        rows = torch.arange(min(_IMAGES, len(split.rows("val"))))
        labels = split.labels[split.rows("val")]
        pairs = torch.tensor(split.decode(labels[:: max(len(labels) // _PAIRS, 1)]))
        blockwise.start(model)
        images = blockwise.embed_images(model, self._evaluator.reader("val"), rows)
        return blockwise.all_scores(model.method, images, pairs, None)


def rebuilt(evaluator: Evaluator, weights: Mapping[str, Tensor], seed: int | None = None) -> Model:
    """Builds the method again, and loads these weights into it."""
    seed = evaluator.model.method.task.seed if seed is None else seed
    model = evaluator.experiment.model_spec.build(seed, evaluator.rank.device)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise BrokenRule(f"The saved weights do not fit a new method: {error}\n{_USE_A_BUFFER}") from None
    return model


def other_val_auc(trained: float, saved: float, changed: list[str]) -> str | None:
    """Returns an error message if the trained model and its saved weights have different val AUCs, or else None.

    `changed` names the method's variables that are not in the saved model.
    """
    if abs(saved - trained) <= val_tolerance(trained):
        return None
    return f"The model had val AUC {trained:.2f}, but its saved weights give {saved:.2f}. {_cause(changed)}"


def _other_answers(trained: Summary, saved: Summary, changed: list[str]) -> str | None:
    """Returns an error message if the two models rank the pairs differently.

    The AUC alone is not enough: after the first epoch, two different models can have the same AUC, such as 0.
    """
    share = np.mean(np.any(np.asarray(trained.best_seen_rival) != saved.best_seen_rival, axis=1))
    if share <= _SHARE_OF_IMAGES_EXCUSED:
        return None
    return f"The saved weights rank the pairs differently for {share:.0%} of the val images. {_cause(changed)}"


def _cause(changed: list[str]) -> str:
    examples = f", such as {list_names((name.removeprefix('self.') for name in changed), 4)}" if changed else ""
    return f"The scores depend on something that is not saved{examples}. {_USE_A_BUFFER}"


def _shapes(state: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in state.items()}
