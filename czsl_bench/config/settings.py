"""The settings of an experiment, and the values that each setting can take.

Mark a new setting with AddedLater or SpeedOnly. Otherwise it changes the id of every stored experiment. The markers in
setting_markers.py say when a setting has an effect, and whether it scales with the number of epochs.
"""

import math
import os
import random
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from platformdirs import user_cache_path
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from czsl_bench.config.setting_markers import EffectiveValue, HasEffectIf, InIdIf, ScalesWithEpochs
from czsl_bench.config.validation import Strict, nest, validated
from czsl_bench.errors import suggestion
from czsl_bench.markers import AddedLater, SpeedOnly

MAX_VIEWS = 1024
Folder = Annotated[Path, BeforeValidator(str), AfterValidator(Path.expanduser)]
_any_case = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


OTHER_WORLD = {"closed": "open", "open": "closed"}
AUGMENTATIONS = ("crop", "flip", "mild", "randaugment")
VISION_LANGUAGE_VIEWS = {"resize": "backbone", "augment": "mild"}
_OPENAI_CLIP = re.compile(r"ViT-(?P<size>[BL])[-/](?P<patch>\d+)(?P<pixels>[-@]336px)?(?P<file>\.pt)?$", re.IGNORECASE)


class Paths(Strict):
    """The folders that czsl-bench uses. Relative paths start at the working folder."""

    data: Folder = Path("data")
    """The folder that holds the datasets and the word vectors."""
    runs: Folder = Path("runs")
    """The folder in which experiments store their records, checkpoints and models. It must support file locks."""
    cache: Folder = Field(default_factory=lambda: user_cache_path("czsl-bench"))
    """The folder for the feature banks; by default, the user's cache folder (`~/.cache/czsl-bench` on Linux).

    Choose a large, fast disk that supports file locks.
    """


class Protocol(Strict):
    """The conditions that all methods in one ranking share."""

    backbone: str = "torchvision:resnet18"
    """The pretrained image encoder: `"torchvision:NAME"`, `"timm:NAME"`, `"hf:NAME"`, or `"tiny"` for tests.

    After `timm:` and `hf:`, you can give a local folder in place of the name.
    """
    backbone_precision: Annotated[Literal["fp32", "bf16"], _any_case] = "fp32"
    """The precision in which the backbone computes features.

    `"bf16"` can be faster, but it changes the features, so such experiments are ranked separately.
    """
    words: tuple[str, ...] = Field(default=("glove",), min_length=1)
    """The word vectors of the attributes and objects.

    Give `"glove"`, `"fasttext"`, `"word2vec"`, `"random"`, `"backbone"` (its text encoder), the path of a vectors file,
    or a list of these, whose vectors are concatenated.
    """
    views: int | Literal["fresh"] = 16
    """The number of augmented views of each training image that the feature bank stores, up to 1024.

    `0` trains on the centre view without augmentation, and `"fresh"` computes a new view each time an image is used.
    """
    image_size: int = Field(default=224, ge=8, le=2048)
    """The side length, in pixels, of the square image that the backbone gets."""
    world: Annotated[Literal["closed", "open"], _any_case] = "closed"
    """The candidate pairs for val and test.

    `"closed"` uses the seen pairs and the unseen pairs of the split, and `"open"` uses every attribute with every
    object.
    """
    finetune: bool = False
    """If true, the backbone is trained too, with the learning rate `train.backbone_lr`.

    No feature bank is used, and `protocol.views` defaults to `"fresh"`.
    """
    # For CLIP and SigLIP, the defaults of `resize` and `augment` are in VISION_LANGUAGE_VIEWS.
    resize: Annotated[Literal["imagenet", "backbone"], _any_case, AddedLater()] = "imagenet"
    """How the centre view of an image is made.

    `"imagenet"` scales the short side to 256/224 of `protocol.image_size` and crops the centre. `"backbone"`, the
    default for CLIP and SigLIP, uses the model's own evaluation transform.
    """
    augment: Annotated[str, AddedLater(), HasEffectIf(lambda settings: settings.protocol.views)] = "crop"
    """The augmentation of the training images.

    Give `"crop"` (a random resized crop and a flip), `"flip"`, `"mild"` (a flip, a perspective change and a small
    rotation; the default for CLIP and SigLIP), `"randaugment"`, or the path of a `.py` file that defines `transform`.
    """
    normalize: Annotated[Literal["backbone", "imagenet"], _any_case, AddedLater()] = "backbone"
    """The mean and standard deviation with which pixels are normalised: the backbone's own, or ImageNet's."""
    shots: Annotated[int | Literal["all"], AddedLater()] = "all"
    """The largest number of training images of each pair, for few-shot experiments. `"all"` uses every image."""

    @field_validator("shots", mode="before")
    @classmethod
    def _count_or_all(cls, shots: Any) -> int | str:
        text = str(shots).strip().lower()
        if text == "all":
            return text
        if text.isdecimal() and int(text) >= 1:
            return int(text)
        raise ValueError("Give a whole number from 1, or 'all'")

    @field_validator("augment")
    @classmethod
    def _named_or_a_file(cls, augment: str) -> str:
        if (name := augment.strip().lower()) in AUGMENTATIONS:
            return name
        if name.endswith(".py"):
            return augment.strip()
        raise ValueError(f"Give {', '.join(AUGMENTATIONS)}, or the path of a .py file that defines `transform`")

    @field_validator("backbone")
    @classmethod
    def _known_family(cls, name: str) -> str:
        family, _, model = name.strip().partition(":")
        family = family.lower()
        openai = _OPENAI_CLIP.search(name.strip())
        if openai and (openai["file"] or not model):
            size = "base" if openai["size"].upper() == "B" else "large"
            pixels = "-336" if openai["pixels"] else ""
            hub_name = f"hf:openai/clip-vit-{size}-patch{openai['patch']}{pixels}"
            raise ValueError(f"Those weights are {hub_name}. Give that name instead")
        if family == "tiny" and not model:
            return family
        if family in ("torchvision", "timm", "hf") and model:
            return f"{family}:{os.path.expanduser(model.removeprefix('local-dir:'))}"
        if not model and not family.startswith("tin"):  # a misspelt "tiny" gets the suggestion below
            raise ValueError(f"Name its library too: torchvision:{family}, timm:{family} or hf:{family}")
        raise ValueError(suggestion(name, ["tiny", f"torchvision:{model}", f"timm:{model}", f"hf:{model}"]))

    @field_validator("words", mode="before")
    @classmethod
    def _one_or_several(cls, words: Any) -> Any:
        return (words,) if isinstance(words, str) else words

    @field_validator("views", mode="before")
    @classmethod
    def _count_or_fresh(cls, views: Any) -> int | str:
        text = str(views).strip().lower()
        if text == "fresh":
            return text
        if text.isdecimal() and int(text) <= MAX_VIEWS:
            return int(text)
        raise ValueError(f"Give a whole number from 0 to {MAX_VIEWS}, or 'fresh'")

    @model_validator(mode="after")
    def _no_bank_when_finetuning(self) -> "Protocol":
        if self.finetune and self.views not in ("fresh", 0):
            raise ValueError("a backbone that is fine-tuned has no bank. Set protocol.views to 'fresh' or 0")
        return self


def _reached_milestones(settings: "Settings") -> tuple[int, ...]:
    """Returns the milestones that change the learning rate before training ends."""
    train = settings.train
    return tuple(sorted(epoch for epoch in train.lr_milestones if epoch < train.epochs and train.schedule == "step"))


def _at_most_the_epochs(name: str) -> EffectiveValue:
    return EffectiveValue(lambda settings: min(getattr(settings.train, name), settings.train.epochs))


class Train(Strict):
    """How a method is trained. A method's preset overrides these defaults."""

    epochs: NonNegativeInt = 30
    """The number of passes over the training images.

    `0` scores the method without training, as it is initialised or as `train.init_from` loads it.
    """
    batch_size: int = Field(default=128, ge=2)
    """The number of images in one optimiser step, summed over all processes."""
    optimizer: Annotated[Literal["adam", "adamw", "sgd"], _any_case] = "adam"
    """The optimiser, as torch.optim implements it."""
    lr: PositiveFloat = 1e-3
    """The learning rate of the method's parameters."""
    backbone_lr: Annotated[PositiveFloat, HasEffectIf(lambda settings: settings.protocol.finetune)] = 5e-6
    """The learning rate of the backbone. It is used only with `protocol.finetune = true`."""
    weight_decay: float = Field(default=5e-5, ge=0)
    """The optimiser's weight decay. It applies to every parameter, unless the method's `param_groups` sets another."""
    momentum: Annotated[float, AddedLater()] = Field(default=0.0, ge=0, lt=1)
    """The momentum of SGD. A value other than 0 is refused with another optimiser."""
    schedule: Annotated[Literal["step", "cosine"], _any_case, AddedLater()] = "step"
    """The learning rate schedule.

    `"step"` multiplies the rate by `train.lr_factor` after each of `train.lr_milestones`. `"cosine"` lowers it to 0
    between the end of the warm-up and the last epoch, and ignores the milestones.
    """
    warmup_epochs: Annotated[float, AddedLater(), ScalesWithEpochs(whole_epochs=False)] = Field(default=0.0, ge=0)
    """The number of epochs over which the learning rate rises linearly from 0. A fraction is allowed."""
    lr_milestones: Annotated[tuple[PositiveInt, ...], EffectiveValue(_reached_milestones), ScalesWithEpochs()] = ()
    """The epochs after which the `"step"` schedule multiplies every learning rate by `train.lr_factor`."""
    lr_factor: Annotated[PositiveFloat, HasEffectIf(_reached_milestones)] = 0.1
    """The factor by which the learning rates are multiplied at each milestone."""
    clip_norm: Annotated[float, AddedLater()] = Field(default=0.0, ge=0)
    """The largest norm of the whole gradient; a larger gradient is scaled down. `0` turns clipping off."""
    ema: Annotated[float, AddedLater()] = Field(default=0.0, ge=0, lt=1)
    """The decay of an exponential moving average of the weights, which val, test and the saved model then use.

    `0` turns the average off.
    """
    ema_warmup: Annotated[bool, InIdIf(lambda settings: settings.train.ema and settings.train.ema_warmup)] = True
    """If true, the average's decay is at most (1 + t) / (10 + t) after t steps, so early weights fade quickly.
    """
    # micro_batch and compile are not SpeedOnly, because they change what BatchNorm and dropout compute.
    micro_batch: Annotated[int, AddedLater()] = Field(default=0, ge=0)
    """The largest number of images in one forward pass of one process; the passes' gradients are accumulated.

    `0` processes the batch in one pass. Another value saves memory and creates a new experiment.
    """
    compile: Annotated[bool, AddedLater()] = False
    """If true, the training step is compiled with `torch.compile`, and uses CUDA graphs on a GPU.

    This creates a new experiment, because compiled code rounds and draws dropout differently.
    """
    compile_backend: Annotated[
        Literal["inductor", "cudagraphs", "aot_eager", "eager"],
        _any_case,
        AddedLater(),
        HasEffectIf(lambda settings: settings.train.compile),
    ] = "inductor"
    """The backend of `torch.compile`. It is used only with `train.compile = true`."""
    precision: Annotated[Literal["fp32", "tf32", "bf16", "fp16"], _any_case] = "fp32"
    """The precision of the training steps; `"tf32"` and `"fp16"` need a GPU. It does not apply to scoring."""
    gradient_checkpointing: Annotated[bool, SpeedOnly()] = False
    """If true, the towers that a method adapts recompute their activations, which saves memory and takes more time."""
    text_chunk: Annotated[int, SpeedOnly()] = Field(default=0, ge=0)
    """The number of tokens that the text encoder processes at once. `0` chooses it from the device's memory."""
    bank_blocks: Annotated[bool, AddedLater()] = False
    """If true, the feature bank stores the input of the first backbone block that the method changes.

    This skips the frozen blocks in training, but takes much disk space. It creates a new experiment, because the bank
    rounds to float16.
    """
    init_from: Annotated[str, AddedLater()] = ""
    """The name or id of a finished experiment whose weights this one starts from: seed N starts from its seed N.

    The empty default starts from a new model.
    """
    eval_every: Annotated[PositiveInt, _at_most_the_epochs("eval_every"), ScalesWithEpochs()] = 1
    """The number of epochs between two evaluations on val. Val is always evaluated after the last epoch too."""
    eval_from: Annotated[int, AddedLater(), _at_most_the_epochs("eval_from"), ScalesWithEpochs()] = Field(
        default=0, ge=0
    )
    """The first epoch after which val is evaluated. `0` means the value of `train.eval_every`."""
    checkpoint_every: Annotated[int, SpeedOnly()] = Field(default=0, ge=0)
    """The number of epochs between two checkpoints for resuming.

    `0` saves after every epoch, or less often if saving would take more than 5% of the time.
    """
    workers: Annotated[int, SpeedOnly()] = Field(default=0, ge=0, le=256)
    """The number of threads that decode images for fresh views. `0` uses one for each CPU core of the process."""

    def validates(self, epoch: int) -> bool:
        """Returns whether val is evaluated after this epoch. The first epoch is number 1."""
        since = epoch - (self.eval_from or self.eval_every)
        return epoch == self.epochs or (since >= 0 and since % self.eval_every == 0)

    @model_validator(mode="after")
    def _each_has_an_effect(self) -> "Train":
        if self.momentum and self.optimizer != "sgd":
            raise ValueError(f"train.momentum is for SGD, not {self.optimizer}. Set train.optimizer to 'sgd'")
        if self.epochs and self.warmup_epochs > self.epochs:
            raise ValueError("train.warmup_epochs is more than train.epochs. Lower it")
        if self.micro_batch == 1:
            raise ValueError("train.micro_batch must be 0, for whole batches, or at least 2")
        return self


class Settings(Strict):
    """All settings of one experiment. `method` holds the values of the method's `Config`."""

    preset: str | None = None
    protocol: Protocol = Protocol()
    train: Train = Train()
    method: dict[str, Any] = Field(default_factory=dict)

    def updated(self, values: Mapping[str, Any]) -> "Settings":
        """Returns a validated copy with new values for some dotted keys of `protocol` and `train`."""
        return validated(type(self), nest({**self.model_dump(), **values}), "Settings")


class Range(Strict):
    """The values that `tune` may try for one setting: a log-uniform range, a uniform range, or a list of choices."""

    log: tuple[PositiveFloat, PositiveFloat] | None = None
    uniform: tuple[float, float] | None = None
    choice: list[Any] | None = Field(default=None, min_length=1)

    @model_validator(mode="after")
    def _one_kind(self) -> "Range":
        if sum(kind is not None for kind in (self.log, self.uniform, self.choice)) != 1:
            raise ValueError("Give one of log = [low, high], uniform = [low, high] and choice = [...]")
        ends = self.log or self.uniform
        if ends and ends[0] >= ends[1]:
            raise ValueError("Put the low end first")
        return self

    def draw(self, generator: random.Random) -> Any:
        """Returns a random value from the range."""
        if self.choice:
            return generator.choice(self.choice)
        low, high = self.extremes()
        if self.log:
            return math.exp(generator.uniform(math.log(low), math.log(high)))
        return generator.uniform(low, high)

    def extremes(self) -> list[Any]:
        """Returns the two ends of the range, or all the choices."""
        return list(self.log or self.uniform or self.choice or ())


class Space(Strict):
    """The search space of `tune`: a range for each setting that is searched."""

    train: dict[str, Range] = Field(default_factory=dict)
    method: dict[str, Range] = Field(default_factory=dict)

    def ranges(self) -> dict[str, Range]:
        """Returns the ranges by dotted keys, such as `train.lr`."""
        return {f"{table}.{key}": value for table in ("train", "method") for key, value in getattr(self, table).items()}
