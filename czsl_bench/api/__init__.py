"""The interface between a method and the harness. See docs/get-started.md for a guide."""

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
    """The base class of all methods. A method computes losses and scores, and the harness does the rest.

    A subclass must implement `forward`, `embed_images` and `embed_pairs`. All other hooks are optional. In tensor
    shapes, B is the number of images and P is the number of pairs.

    Args:
        task: The vocabulary, the word vectors and the size of the features. It is kept as `self.task`.
        config: An instance of the method's `Config` class. It is kept as `self.config`.
    """

    class Config(BaseModel):
        """The method's hyperparameters. Users set them as `method.NAME`. Give each field a default."""

        model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    needs: ClassVar[Needs] = Needs()
    """The inputs that the method needs. By default, it gets one pooled feature vector for each image."""
    version: ClassVar[int] = 1
    """The version is part of an experiment's id. Increase it when a change to the code changes the results."""
    closed_vocabulary: ClassVar[bool] = False
    """Set this to True if the method learns a classifier or an operator for each name from its training images.

    Tables then mark the method on datasets whose val or test split has new words.
    """
    seen: Tensor
    """The [S, 2] training pairs. This is a copy of `Task.seen` on the method's device."""
    image_tower: ImageTower
    """The backbone's image encoder. The attribute exists only with `Needs(image_tower=True)`."""
    text_tower: TextTower
    """The backbone's text encoder. The attribute exists only with `Needs(text_tower=True)`."""
    stops_backbone = False
    """Set this to True in `start_epoch` to run a fine-tuned backbone in eval mode and without gradients."""
    adapting_batch = 64
    """The number of images in one call of `score_adapting`."""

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
        """Returns the training losses of one batch. The harness minimises their sum.

        Args:
            batch: The features and labels of B training images.

        Returns:
            A scalar tensor for each loss name. Each loss is a mean over the batch, already multiplied by its weight.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a forward(batch) that returns its losses.")

    def embed_images(self, x: Any) -> Any:
        """Embeds images for scoring.

        Args:
            x: The [B, ...] features of the images, in the form that `needs` asks for.

        Returns:
            The [B, ...] embeddings: a tensor, or a tuple or dict of tensors.
        """
        raise NotImplementedError(f"{type(self).__name__} needs an embed_images(x).")

    def embed_pairs(self, pairs: Tensor) -> Any:
        """Embeds attribute-object pairs for scoring. It must work for both seen and unseen pairs.

        Args:
            pairs: The [P, 2] attribute and object indices.

        Returns:
            The [P, ...] embeddings: a tensor, or a tuple or dict of tensors.
        """
        raise NotImplementedError(f"{type(self).__name__} needs an embed_pairs(pairs).")

    # The hooks below are optional.

    def score(self, images: Any, pairs: Any) -> Tensor:
        """Scores each image against each pair. The default is the dot product of their embeddings.

        Args:
            images: The result of `embed_images` for B images.
            pairs: The result of `embed_pairs` for P pairs.

        Returns:
            The [B, P] scores. A higher score means that the pair is more likely.
        """
        if not (isinstance(images, Tensor) and isinstance(pairs, Tensor)):
            raise NotImplementedError("Embeddings that are tuples or dicts need a score(images, pairs).")
        return images @ pairs.T

    @classmethod
    def needs_for(cls, config: Any) -> Needs:
        """Returns the method's needs for this `Config`. Override it if the needs depend on the settings."""
        return cls.needs

    @classmethod
    def settings_for(cls, config: Any, sizes: Sizes) -> dict[str, Any]:
        """Returns values for settings that depend on the experiment, such as on the size of the features.

        These values override the preset, but not what the user has set. They are stored in the record.

        Args:
            config: The method's `Config`, before these values are applied.
            sizes: The sizes of the features, the dataset and the training schedule.

        Returns:
            The new values, by the names of the `Config` fields.
        """
        return {}

    def param_groups(self, lr: float) -> list[dict[str, Any]]:
        """Returns the optimiser's parameter groups. Override it to give some parameters another learning rate.

        Args:
            lr: The value of `train.lr`. The schedule later scales the learning rate of each group.
        """
        return [{"params": list(self.parameters()), "lr": lr}]

    def start_epoch(self, epoch: int) -> None:
        """Is called before each epoch, for example to update a schedule.

        If the scores depend on a value that you set here, keep it in a buffer, so that it is saved with the model.

        Args:
            epoch: The number of epochs that are complete, which is 0 before the first epoch.
        """

    def after_step(self) -> None:
        """Is called without gradients after each optimiser step, for example to clamp a weight or update a teacher."""

    def own_step(self, batch: Batch, update: Update) -> None:
        """Runs one training step. Override it, in place of `forward`, to make several updates on one batch.

        Args:
            batch: The features and labels of B training images.
            update: Call this once for each optimiser step. Every rank must make the same calls in the same order.
        """
        update(self(batch))

    def own_optimizers(self, lr: float) -> dict[str, Optimizer]:
        """Returns additional optimisers for `own_step`, by name.

        Their parameters are removed from the main optimiser. The schedule scales the learning rates of all optimisers.

        Args:
            lr: The value of `train.lr`.
        """
        return {}

    def log(self, name: str, value: Tensor | float) -> None:
        """Logs a value that is not a loss. Records and trackers get its mean over the images of the epoch."""
        self._logged[name] = value.detach().float().mean() if isinstance(value, Tensor) else float(value)

    def start_scoring(self) -> None:
        """Is called in eval mode and without gradients before images are scored.

        Scores are computed in blocks of images and pairs. Use this hook to recompute what all blocks share.
        """

    def options(self) -> Sequence[float]:
        """Returns the test-time options to try, such as thresholds. By default there are none.

        The harness calls this on the selected checkpoint, before any call of `apply_option`. It then selects the option
        with the best val AUC, or no option if none is better than the plain scores.
        """
        return ()

    def apply_option(self, scores: Tensor, pairs: Tensor, option: float) -> Tensor:
        """Returns new [B, P] scores under one test-time option.

        Args:
            scores: The plain [B, P] scores. Do not modify this tensor in place.
            pairs: The [P, 2] attribute and object indices of the columns.
            option: One of the values from `options`.
        """
        if (rule := self.dropping()) is None:
            raise NotImplementedError(f"{type(self).__name__} offers options, so it needs an apply_option.")
        return scores.masked_fill(rule.feasibility[pairs[:, 0], pairs[:, 1]] < option, rule.score)

    def dropping(self) -> Dropping | None:
        """Returns a `Dropping` rule if the options are feasibility thresholds, and otherwise None.

        The rule replaces `apply_option`, and lets the harness evaluate all thresholds in one pass over the scores.
        """
        return None

    def score_option(self, images: Any, pairs: Any, option: float) -> Tensor | None:
        """Returns the [B, P] scores under an option that changes how embeddings are compared.

        Override this in place of `apply_option`. The default returns None, which means that `apply_option` is used.

        Args:
            images: The result of `embed_images` for B images.
            pairs: The result of `embed_pairs` for P pairs.
            option: One of the values from `options`.
        """
        return None

    # The next four hooks let a method look at more than one batch. See docs/reference/hooks.md.

    def study(self, training: TrainingSet, epoch: int) -> None:
        """Is called before each epoch, in eval mode and without gradients, with access to the whole training set.

        If the scores depend on a value that you compute here, keep it in a buffer, so that it is saved with the model.

        Args:
            training: The N training images.
            epoch: The number of epochs that are complete.
        """

    def sample_weights(self, training: TrainingSet, epoch: int) -> Tensor | None:
        """Returns [N] sampling weights for the training images, or None to use each image once.

        This hook is called after `study`, with the same arguments and in the same mode. The epoch then draws N images
        with probabilities that are proportional to the weights.
        """
        return None

    def start_adapting(self, pairs: Tensor) -> None:
        """Prepares test-time adaptation. It is called only with `Needs(adapts=True)`, on a new copy of the saved model.

        Args:
            pairs: The [P, 2] indices of all candidate pairs of the closed or open world.
        """

    def score_adapting(self, x: Any) -> Tensor:
        """Scores the next images of val or test, and adapts to them. It is called only with `Needs(adapts=True)`.

        This hook may change any parameter or other state of the method.

        Args:
            x: The [B, ...] features of the images, without labels.

        Returns:
            The [B, P] scores for the pairs that `start_adapting` was given.
        """
        raise NotImplementedError(f"{type(self).__name__} has Needs(adapts=True), so it needs a score_adapting(x).")

    def pictures(self, batch: Batch) -> Sequence[Heatmap | Retrieval]:
        """Returns the pictures that `czsl-bench inspect` draws for a batch of training images."""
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
