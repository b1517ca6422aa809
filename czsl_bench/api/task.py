"""The inputs that a method can ask for, and the objects that the harness gives to it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor

from czsl_bench import draws
from czsl_bench.api.towers import ImageTower, TextEncoder, TextTower


@dataclass(frozen=True)
class Task:
    """Everything that a method may know about the dataset and the backbone.

    The tensors are on the CPU. If you use one after `__init__`, register it as a buffer, so that it moves to the
    method's device.
    """

    attrs: tuple[str, ...]
    """The names of the attributes. An attribute's index is its position here."""
    objs: tuple[str, ...]
    """The names of the objects. An object's index is its position here."""
    attr_vectors: Tensor
    """The [attributes, word width] word vectors of the attributes."""
    obj_vectors: Tensor
    """The [objects, word width] word vectors of the objects."""
    seen: Tensor
    """The [S, 2] attribute and object indices of the seen pairs, which are the training pairs."""
    seen_counts: Tensor
    """The [S] numbers of training images of the seen pairs. A number can be 0."""
    world: Literal["closed", "open"]
    """The value of `protocol.world`."""
    heldout: Tensor | None
    """The [H, 2] indices of the unseen pairs, with `Needs(heldout=True)`, and otherwise None.

    In the closed world these are the unseen pairs of val and test. In the open world they are all unseen pairs.
    """
    feature_dim: int
    """The number of channels of the backbone's features."""
    text: TextEncoder | None = None
    """The frozen text encoder, with `Needs(text=True)`."""
    input_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The shape of each input in `Needs.inputs`, for one image."""
    image_tower: ImageTower | None = None
    """The backbone's image encoder, with `Needs(image_tower=True)`."""
    text_tower: TextTower | None = None
    """The backbone's text encoder, with `Needs(text_tower=True)`. `text` then runs through this tower."""
    seed: int = 0
    """The seed that is being trained."""


@dataclass(frozen=True)
class Needs:
    """The inputs that a method needs. By default, `x` is one pooled [B, feature_dim] vector for each image."""

    maps: bool = False
    """If true, `x` is a [B, feature_dim, H, W] feature map in place of the pooled vector."""
    partners: bool = False
    """If true, each training batch has the partner images `same_attr` and `same_obj`."""
    heldout: bool = False
    """If true, the method gets the unseen pairs as `Task.heldout`. Closed-world tables mark such a method."""
    text: bool = False
    """If true, the method gets `Task.text`. The backbone must then have a text encoder."""
    inputs: tuple[str, ...] = ()
    """The names of several inputs. If any are given, `x` is a dict of tensors by these names, and `maps` has no effect.

    - `"pooled"`: the [B, C] pooled feature.
    - `"maps"`: the [B, C, H, W] feature map.
    - `"tokens"`: the [B, N, C] tokens. If there is a class token, it comes first.
    - `"stage1"` to `"stage4"`: the [B, C, H, W] map after each quarter of the backbone. A larger map is averaged down
      to 14 x 14.
    - `"pixels"`: the uint8 [B, H, W, 3] image.
    - `"id"`: the int64 [B] image ids, as `layers.image_id` computes them.

    A name that ends in `_2`, such as `"pooled_2"`, gives the same input for a second view of the image. Val and test
    images have only one view, so there the second view is the same as the first.
    """
    rare_partner: bool = False
    """If true, each training batch has only the partner `same_obj`, and rare pairs are preferred.

    An image is drawn with a probability proportional to 1 / n^2, where n is the number of images of its pair.
    """
    image_tower: bool = False
    """If true, the method owns the backbone's image encoder. `x` is then the pixels, unless `inputs` asks for more."""
    text_tower: bool = False
    """If true, the method owns the backbone's text encoder. This implies `text`."""
    last_blocks: int | float | None = None
    """How many of the image tower's last blocks the method changes. A float is a fraction of the blocks, rounded up."""
    adapts: bool = False
    """If true, the method continues to learn from the images of val or test, in `Method.score_adapting`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", self.text or self.text_tower)


@dataclass(frozen=True)
class Sizes:
    """The sizes of an experiment, from which `Method.settings_for` can compute settings."""

    feature_dim: int
    """The number of channels of the backbone's features."""
    seen_pairs: int
    """The number of training pairs."""
    epochs: int
    """The number of epochs of this experiment."""
    preset_epochs: int
    """The number of epochs that the preset was written for."""
    stretched: bool = False
    """True if the preset is from another dataset, and its epochs were scaled up because this dataset is small."""


class Partner(NamedTuple):
    """A second training image for each image of a batch, with the same attribute or the same object."""

    x: Any
    """The [B, ...] features of the partners: a tensor or, with `Needs.inputs`, a dict of tensors."""
    attr: Tensor
    """The [B] attribute indices of the partners."""
    obj: Tensor
    """The [B] object indices of the partners."""
    found: Tensor
    """The [B] mask of the images that have a partner. Where it is false, the image itself is used as its partner."""


class Batch(NamedTuple):
    """The features and labels of B training images."""

    x: Any
    """The [B, ...] features: a tensor or, with `Needs.inputs`, a dict of tensors."""
    attr: Tensor
    """The [B] attribute indices."""
    obj: Tensor
    """The [B] object indices."""
    pair: Tensor
    """The [B] indices of the images' pairs in `Task.seen`."""
    key: Tensor
    """The [B] keys for random draws. Each key is computed from the seed, the epoch and the image."""
    same_attr: Partner | None = None
    """Images with the same attribute and another object, with `Needs(partners=True)`."""
    same_obj: Partner | None = None
    """Images with the same object and another attribute, with `Needs(partners=True)` or `Needs(rare_partner=True)`."""

    def uniform(self, role: str, count: int = 1) -> Tensor:
        """Returns [B, count] random numbers in [0, 1).

        An image gets the same numbers for any batch size and any number of ranks.

        Args:
            role: A name for the purpose of the numbers. Different names give independent numbers.
            count: How many numbers to draw for each image.
        """
        return draws.uniform(draws.subkeys(self.key, "method", role), count)


class TrainingSet(Protocol):
    """The N training images, as `Method.study` and `Method.sample_weights` get them. The tensors are on the CPU."""

    attr: Tensor
    """The [N] attribute indices."""
    obj: Tensor
    """The [N] object indices."""
    pair: Tensor
    """The [N] indices of the images' pairs in `Task.seen`."""
    id: Tensor
    """The [N] image ids, as `layers.image_id` computes them."""

    def batches(self, rows: Tensor | None = None, own_views: bool = False) -> Iterator[Batch]:
        """Yields batches of training images, without partners.

        Args:
            rows: [R] indices of the images, in the order that you want. By default, all N images.
            own_views: False gives each image in the view that this epoch trains on. True draws its view separately.
        """


class Update(Protocol):
    """The function that `Method.own_step` calls to update parameters."""

    def __call__(self, losses: dict[str, Tensor], optimizer: str = "main") -> None:
        """Makes one step of one optimiser. The parameters of the other optimisers get no gradient.

        Args:
            losses: The named losses, whose sum is minimised.
            optimizer: `"main"`, or a name from `Method.own_optimizers`.
        """


class Dropping(NamedTuple):
    """A rule that drops infeasible pairs: each pair whose feasibility is below the threshold gets a fixed score."""

    feasibility: Tensor
    """The [attributes, objects] feasibility of each pair, such as `layers.feasibility` computes."""
    score: float
    """The score that a dropped pair gets."""
