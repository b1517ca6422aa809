"""The contract between a method and the harness. docs/add-a-method.md is its guide."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn
from torch.optim import Optimizer

from czsl_bench import draws
from czsl_bench.markers import AddedLater, SpeedOnly
from czsl_bench.names import as_words

__all__ = [
    "Adapt",
    "AddedLater",
    "Batch",
    "Heatmap",
    "ImageTower",
    "Method",
    "Needs",
    "Partner",
    "Prompts",
    "Retrieval",
    "Sizes",
    "SpeedOnly",
    "Task",
    "TextEncoder",
    "TextTower",
    "Update",
    "as_words",
]

# adapt(block, sublayer, h, y) is added to a tower's stream h, beside the output y = sublayer(LayerNorm(h)).
# Sublayer 0 is attention and 1 is the MLP.
Adapt = Callable[[int, int, Tensor, Tensor], Tensor]


class Prompts(NamedTuple):
    """P prompts, each the prefix and then one name from each part. Text towers do what they share only once."""

    prefix: Tensor  # [tokens, width]
    parts: Sequence[tuple[Tensor, Tensor]]  # each is names [N, L, width], and how many of the L count [N]
    rows: Tensor  # [P, parts], each prompt's names
    chunk: int | None = None  # prompts encoded together; by default this follows the device's memory
    kept: int | None = None  # prompts whose activations wait for the backward pass, likewise; the rest are recomputed

    def slots(self) -> int:
        """The most tokens that a prompt can have."""
        return len(self.prefix) + sum(names.shape[1] for names, _ in self.parts)

    def padded(self) -> tuple[Tensor, Tensor]:
        """[P, slots, width] with each name padded in its place, and [P, slots] for the slots that count."""
        vectors = [self.prefix.expand(len(self.rows), -1, -1)]
        counted = [self.rows.new_ones((len(self.rows), len(self.prefix)), dtype=torch.bool)]
        for (names, lengths), rows in zip(self.parts, self.rows.unbind(1), strict=True):
            vectors.append(names.index_select(0, rows))
            counted.append(torch.arange(names.shape[1], device=rows.device) < lengths[rows, None])
        return torch.cat(vectors, dim=1), torch.cat(counted, dim=1)

    def packed(self) -> tuple[Tensor, Tensor]:
        """The arguments of TextEncoder.encode."""
        vectors, counted = self.padded()
        order = (~counted).byte().argsort(dim=1, stable=True)
        return vectors.take_along_dim(order[..., None], dim=1), counted.sum(1)


class TextEncoder(Protocol):
    """The frozen text side of the backbone. It is not a module, so it stays out of a method's checkpoints."""

    logit_scale: float

    def token_vectors(self, text: str) -> Tensor:
        """[tokens, width]: the input embeddings of some text, without start, end or padding tokens."""

    def encode(self, vectors: Tensor, lengths: Tensor) -> Tensor:
        """[P, L, width], of which the first `lengths` of each row count, to [P, feature_dim]. Gradients pass."""

    def encode_prompts(self, prompts: Prompts) -> Tensor:
        """[P, feature_dim]: as `encode`, in chunks, and without repeating what the prompts share."""
        return self.encode(*prompts.packed())


class _Tower(nn.Module):
    """A method's own copy of one side of the backbone. docs/adapt-the-backbone.md is the guide.

    It comes frozen: add modules to it in place, or unfreeze parameters, in the method's `__init__`. Its own layers stay
    in eval mode, and checkpoints hold only what was added or unfrozen.
    """

    network: Any  # the library's own module
    # CLIP and SigLIP alone have the rest.
    projection: Any  # the module that leads into the joint space; SigLIP's image side has an identity
    width: int
    depth: int  # in blocks
    activation: Callable[[Tensor], Tensor]

    def pool(self, states: Tensor) -> Tensor:
        """The last block's [B, N, width] states to [B, feature_dim]: the last LayerNorm and the tower's read-out."""
        raise NotImplementedError(_ONLY_TRANSFORMERS)


_ONLY_TRANSFORMERS = "Only CLIP and SigLIP can be run block by block. Ask for text, and other backbones are refused."


class ImageTower(_Tower):
    class_tokens: int  # 1 for CLIP, 0 for SigLIP
    checkpointing: bool  # train.gradient_checkpointing, for a method with large layers of its own

    def forward(self, pixels: Tensor, kinds: Collection[str] = ("pooled",)) -> dict[str, Tensor]:
        """uint8 [B, H, W, 3] to features, named and shaped as in Needs.inputs."""
        raise NotImplementedError

    def embed(self, pixels: Tensor) -> Tensor:
        """The first block's [B, N, width] input."""
        raise NotImplementedError(_ONLY_TRANSFORMERS)

    def run(self, states: Tensor, blocks: Iterable[int] | None = None, adapt: Adapt | None = None) -> Tensor:
        """Through these blocks, or all of them."""
        raise NotImplementedError(_ONLY_TRANSFORMERS)

    def project(self, states: Tensor) -> Tensor:
        """The last LayerNorm and the projection, on every token."""
        raise NotImplementedError(_ONLY_TRANSFORMERS)


class TextTower(_Tower):
    special_positions: int  # how many more positions `states` has than its prompts have slots
    tokens_at_once: int  # how many tokens suit the device's memory in one pass

    def forward(self, prompts: Prompts, adapt: Adapt | None = None) -> Tensor:
        """[P, feature_dim]. `adapt` gets some of the tokens at a time, so it must treat each by itself."""
        raise NotImplementedError

    def states(self, prompts: Prompts, adapt: Adapt | None = None) -> Tensor:
        """[P, L, width] after the last block: any start token, the slots, the end token, and SigLIP's last position."""
        raise NotImplementedError


@dataclass(frozen=True)
class Task:
    """All that a method may know. Its tensors are on the CPU: register as buffers those that you use later."""

    attrs: tuple[str, ...]
    objs: tuple[str, ...]
    attr_vectors: Tensor  # [attrs, word width]
    obj_vectors: Tensor  # [objs, word width]
    seen: Tensor  # [S, 2], the training pairs
    seen_counts: Tensor  # [S], their training images; a count can be 0
    world: Literal["closed", "open"]
    heldout: Tensor | None  # [H, 2] if needed: the unseen val and test pairs; in the open world, all unseen pairs
    feature_dim: int
    text: TextEncoder | None = None  # if needed
    input_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # of each of Needs.inputs, for one image
    image_tower: ImageTower | None = None  # if needed
    text_tower: TextTower | None = None  # if needed; `text` runs through it


@dataclass(frozen=True)
class Needs:
    maps: bool = False  # x is [B, feature_dim, H, W], not [B, feature_dim]
    partners: bool = False  # batches have `same_attr` and `same_obj`
    heldout: bool = False  # Task.heldout is given, and closed-world tables say so
    text: bool = False  # Task.text is given; the backbone must have a text side
    # With these, x is a dict of tensors by these names, and `maps` has no effect:
    #   "pooled" [B, C]; "maps" [B, C, H, W]; "tokens" [B, N, C], any class token first;
    #   "stage1" to "stage4" [B, C, H, W], after each quarter of the backbone, averaged down to 14 x 14 if larger;
    #   "pixels" uint8 [B, H, W, 3]; "id" int64 [B], as layers.image_id gives it.
    # "pooled_2" and so on are of a second view of the image. Val and test have only one view, so there they repeat it.
    inputs: tuple[str, ...] = ()
    rare_partner: bool = False  # batches have `same_obj` alone, drawn in proportion to 1 / (its pair's images)^2
    image_tower: bool = False  # the method owns the backbone's image side, and x is pixels unless `inputs` says more
    text_tower: bool = False  # the method owns the text side; this implies `text`

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", self.text or self.text_tower)


@dataclass(frozen=True)
class Sizes:
    """What a method's settings may have to follow."""

    feature_dim: int
    seen_pairs: int
    epochs: int  # of this run
    preset_epochs: int  # of the run that the settings were written for


class Partner(NamedTuple):
    """For each image of a batch, another training image. Where `found` is false, the image stands in for it."""

    x: Any  # a tensor or, with Needs.inputs, a dict of them
    attr: Tensor
    obj: Tensor
    found: Tensor


class Batch(NamedTuple):
    x: Any  # a tensor or, with Needs.inputs, a dict of them
    attr: Tensor
    obj: Tensor
    pair: Tensor  # a row of Task.seen
    key: Tensor  # stands for (seed, epoch, image)
    same_attr: Partner | None = None  # the same attribute and another object
    same_obj: Partner | None = None  # the same object and another attribute

    def uniform(self, role: str, count: int = 1) -> Tensor:
        """[B, count] draws from [0, 1), the same for an image whatever the batch size or the number of ranks."""
        return draws.uniform(draws.subkeys(self.key, "method", role), count)


class Heatmap(NamedTuple):
    """A picture for `czsl-bench inspect`: [B, H, W] weights, laid over each image or over one of its partners."""

    title: str
    over: Literal["image", "same_attr", "same_obj"]
    weights: Tensor


class Retrieval(NamedTuple):
    """A picture for `czsl-bench inspect`: the images whose embeddings are nearest to each query, by cosine."""

    title: str
    pairs: Tensor  # [B, 2], what each query stands for
    queries: Tensor  # shaped as the result of embed_images


class Update(Protocol):
    def __call__(self, losses: dict[str, Tensor], optimizer: str = "main") -> None:
        """One step of that optimiser on the sum of these losses. No other optimiser's parameters get a gradient."""


class Method(nn.Module):
    """A method supplies losses and scores. Write `forward`, `embed_images` and `embed_pairs`."""

    class Config(BaseModel):
        """Hyperparameters, set as `method.NAME`. Give each a default."""

        model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    needs: ClassVar[Needs] = Needs()
    version: ClassVar[int] = 1  # part of a run's identity: raise it when a change moves the figures
    seen: Tensor  # Task.seen, on the method's device
    image_tower: ImageTower  # with Needs.image_tower
    text_tower: TextTower  # with Needs.text_tower
    stops_backbone = False  # set it in `start_epoch`: a fine-tuned backbone then runs in eval mode, without gradient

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

    def embed_images(self, x: Any) -> Tensor:
        """[B, ...] features to [B, ...] embeddings."""
        raise NotImplementedError(f"{type(self).__name__} needs an embed_images(x).")

    def embed_pairs(self, pairs: Tensor) -> Tensor:
        """[P, 2] attribute and object indices to [P, ...] embeddings, for any pairs, seen or not."""
        raise NotImplementedError(f"{type(self).__name__} needs an embed_pairs(pairs).")

    def score(self, images: Tensor, pairs: Tensor) -> Tensor:
        """Embeddings to [B, P] scores; higher is likelier."""
        return images @ pairs.T

    @classmethod
    def needs_for(cls, config: Any) -> Needs:
        """Override this where the needs depend on the settings."""
        return cls.needs

    @classmethod
    def settings_for(cls, config: Any, sizes: Sizes) -> dict[str, Any]:
        """Settings that follow the run. They outweigh the preset's, but not the user's, and the record has them."""
        return {}

    @classmethod
    def version_for(cls, names: Sequence[str]) -> int:
        """Override this where a change moved the figures only of datasets with certain attribute or object names."""
        return cls.version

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
        raise NotImplementedError(f"{type(self).__name__} offers options, so it needs an apply_option.")

    def score_option(self, images: Tensor, pairs: Tensor, option: float) -> Tensor | None:
        """For an option that changes how embeddings are scored: as `score`. It then replaces `apply_option`."""
        return None

    def pictures(self, batch: Batch) -> Sequence[Heatmap | Retrieval]:
        """What `czsl-bench inspect` draws for a batch of training images."""
        return ()
