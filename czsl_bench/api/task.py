"""What a method asks for, and what it is given."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor

from czsl_bench import draws
from czsl_bench.api.towers import ImageTower, TextEncoder, TextTower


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
    seed: int = 0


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
    # It changes only so many of the image tower's last blocks; a float is a share of them, rounded up.
    last_blocks: int | float | None = None
    adapts: bool = False  # it goes on learning from val's or test's images, through `score_adapting`

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", self.text or self.text_tower)


@dataclass(frozen=True)
class Sizes:
    """What a method's settings may have to follow."""

    feature_dim: int
    seen_pairs: int
    epochs: int  # of this run
    preset_epochs: int  # of the run that the settings were written for
    stretched: bool = False  # whether a borrowed preset was made longer, as the dataset is small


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


class TrainingSet(Protocol):
    """The N training images. Its tensors are [N], on the CPU."""

    attr: Tensor
    obj: Tensor
    pair: Tensor  # a row of Task.seen
    id: Tensor  # as layers.image_id gives it

    def batches(self, rows: Tensor | None = None, own_views: bool = False) -> Iterator[Batch]:
        """Yields batches of training images, without partners.

        Args:
            rows: [R] indices of the images, in the order that you want. By default, all N images.
            own_views: False gives each image in the view that this epoch trains on. True draws its view separately.
        """


class Update(Protocol):
    def __call__(self, losses: dict[str, Tensor], optimizer: str = "main") -> None:
        """One step of that optimiser on the sum of these losses. No other optimiser's parameters get a gradient."""


class Dropping(NamedTuple):
    """Under a threshold, each pair whose feasibility is lower gets `score`."""

    feasibility: Tensor  # [attrs, objs], as `layers.feasibility` gives it
    score: float
