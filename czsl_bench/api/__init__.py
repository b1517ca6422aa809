"""The contract between a method and the harness. docs/add-a-method.md is its guide."""

from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn
from torch.optim import Optimizer

from czsl_bench.api.pictures import Heatmap, Retrieval
from czsl_bench.api.task import Batch, Dropping, Needs, Partner, Sizes, Task, TrainingSet, Update
from czsl_bench.api.towers import Adapt, ImageTower, Prompts, TextEncoder, TextTower
from czsl_bench.markers import AddedLater, OpenWorldOnly, SpeedOnly
from czsl_bench.names import as_words


class Method(nn.Module):
    """A method supplies losses and scores. Write `forward`, `embed_images` and `embed_pairs`."""

    class Config(BaseModel):
        """Hyperparameters, set as `method.NAME`. Give each a default."""

        model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    needs: ClassVar[Needs] = Needs()
    version: ClassVar[int] = 1  # part of a run's identity: raise it when a change moves the figures
    closed_vocabulary: ClassVar[bool] = False  # it learns a classifier or an operator for each name, from its images
    seen: Tensor  # Task.seen, on the method's device
    image_tower: ImageTower  # with Needs.image_tower
    text_tower: TextTower  # with Needs.text_tower
    stops_backbone = False  # set it in `start_epoch`: a fine-tuned backbone then runs in eval mode, without gradient
    adapting_batch = 64  # the images in one call of `score_adapting`

    def __init__(self, task: Task, config: Any) -> None:
        super().__init__()
        self.task = task
        self.config = config
        self._logged: dict[str, Tensor | float] = {}
        self.register_buffer("seen", task.seen, persistent=False)
        if task.image_tower is not None:
            self.image_tower = task.image_tower
        if task.text_tower is not None:
            self.text_tower = task.text_tower

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Named, weighted losses, each a mean over the batch. Their sum is minimised."""
        raise NotImplementedError(f"{type(self).__name__} needs a forward(batch) that returns its losses.")

    def embed_images(self, x: Any) -> Any:
        """[B, ...] features to [B, ...] embeddings: a tensor, or a tuple or dict of them."""
        raise NotImplementedError(f"{type(self).__name__} needs an embed_images(x).")

    def embed_pairs(self, pairs: Tensor) -> Any:
        """[P, 2] attribute and object indices to [P, ...] embeddings, likewise, for any pairs, seen or not."""
        raise NotImplementedError(f"{type(self).__name__} needs an embed_pairs(pairs).")

    # All the rest is optional.

    def score(self, images: Any, pairs: Any) -> Tensor:
        """Embeddings to [B, P] scores; higher is likelier."""
        if not (isinstance(images, Tensor) and isinstance(pairs, Tensor)):
            raise NotImplementedError("Embeddings that are tuples or dicts need a score(images, pairs).")
        return images @ pairs.T

    @classmethod
    def needs_for(cls, config: Any) -> Needs:
        """Override this where the needs depend on the settings."""
        return cls.needs

    @classmethod
    def settings_for(cls, config: Any, sizes: Sizes) -> dict[str, Any]:
        """Settings that follow the run. They outweigh the preset's, but not the user's, and the record has them."""
        return {}

    def param_groups(self, lr: float) -> list[dict[str, Any]]:
        """The optimiser's groups. The schedule scales each group's own rate."""
        return [{"params": list(self.parameters()), "lr": lr}]

    def start_epoch(self, epoch: int) -> None:
        """Called before each epoch, with the number of epochs completed. Keep in buffers what scores depend on."""

    def after_step(self) -> None:
        """Called without gradient after each step, as to clamp a weight or to move a teacher."""

    def own_step(self, batch: Batch, update: Update) -> None:
        """In place of `forward`, for several updates on one batch. Call `update` alike on every rank."""
        update(self(batch))

    def own_optimizers(self, lr: float) -> dict[str, Optimizer]:
        """More optimisers for `own_step`, by name. Their parameters leave the main one; the schedule scales all."""
        return {}

    def log(self, name: str, value: Tensor | float) -> None:
        """Reports what is not a loss. Records and trackers get its mean over the epoch's images."""
        self._logged[name] = value.detach().float().mean() if isinstance(value, Tensor) else float(value)

    def start_scoring(self) -> None:
        """Called in eval mode and without gradient before images are scored, to renew what all blocks share."""

    def options(self) -> Sequence[float]:
        """Test-time options, such as thresholds. Asked of the chosen checkpoint, before any `apply_option`.

        The harness takes the one with the best val AUC, or none if none beats the plain scores.
        """
        return ()

    def apply_option(self, scores: Tensor, pairs: Tensor, option: float) -> Tensor:
        """New [B, P] scores under one option. `pairs` is [P, 2] indices. Leave `scores` itself as it is."""
        if (rule := self.dropping()) is None:
            raise NotImplementedError(f"{type(self).__name__} offers options, so it needs an apply_option.")
        return scores.masked_fill(rule.feasibility[pairs[:, 0], pairs[:, 1]] < option, rule.score)

    def dropping(self) -> Dropping | None:
        """For options that are thresholds on a table, in place of `apply_option`. One pass then serves them all."""
        return None

    def score_option(self, images: Any, pairs: Any, option: float) -> Tensor | None:
        """For an option that changes how embeddings are scored: as `score`. It then replaces `apply_option`."""
        return None

    # Beyond the basic contract: docs/beyond-the-batch.md.

    def study(self, training: TrainingSet, epoch: int) -> None:
        """Called before each epoch, in eval mode and without gradient. Keep in buffers what scores depend on."""

    def sample_weights(self, training: TrainingSet, epoch: int) -> Tensor | None:
        """Called after `study`, likewise. The epoch draws its N images in proportion to these [N] weights."""
        return None

    def start_adapting(self, pairs: Tensor) -> None:
        """With Needs.adapts: called on a fresh copy of the saved model, with all [P, 2] candidates of its world."""

    def score_adapting(self, x: Any) -> Tensor:
        """With Needs.adapts: [B, P] scores for the next images of val or test. It may change anything."""
        raise NotImplementedError(f"{type(self).__name__} has Needs(adapts=True), so it needs a score_adapting(x).")

    def pictures(self, batch: Batch) -> Sequence[Heatmap | Retrieval]:
        """What `czsl-bench inspect` draws for a batch of training images."""
        return ()


__all__ = [
    "Adapt",
    "AddedLater",
    "Batch",
    "Dropping",
    "Heatmap",
    "ImageTower",
    "Method",
    "Needs",
    "OpenWorldOnly",
    "Partner",
    "Prompts",
    "Retrieval",
    "Sizes",
    "SpeedOnly",
    "Task",
    "TextEncoder",
    "TextTower",
    "TrainingSet",
    "Update",
    "as_words",
]
