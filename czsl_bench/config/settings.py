"""The settings of a run, and the values that each may take.

A new setting needs AddedLater or SpeedOnly, or it would change the id of every stored experiment. The markers of
setting_markers.py say when it has an effect, and whether it scales with the epochs.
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
    data: Folder = Path("data")
    runs: Folder = Path("runs")
    cache: Folder = Field(default_factory=lambda: user_cache_path("czsl-bench"))


class Protocol(Strict):
    """What every method in one ranking has in common."""

    backbone: str = "torchvision:resnet18"
    backbone_precision: Annotated[Literal["fp32", "bf16"], _any_case] = "fp32"
    words: tuple[str, ...] = Field(default=("glove",), min_length=1)
    views: int | Literal["fresh"] = 16
    image_size: int = Field(default=224, ge=8, le=2048)
    world: Annotated[Literal["closed", "open"], _any_case] = "closed"
    finetune: bool = False
    # CLIP and SigLIP start from VISION_LANGUAGE_VIEWS instead.
    resize: Annotated[Literal["imagenet", "backbone"], _any_case, AddedLater()] = "imagenet"
    augment: Annotated[str, AddedLater(), HasEffectIf(lambda settings: settings.protocol.views)] = "crop"
    normalize: Annotated[Literal["backbone", "imagenet"], _any_case, AddedLater()] = "backbone"
    shots: Annotated[int | Literal["all"], AddedLater()] = "all"  # the most training images of a pair

    @field_validator("shots", mode="before")
    @classmethod
    def _count_or_all(cls, shots: Any) -> int | str:
        if (text := str(shots).strip().lower()) != "all" and not (text.isdecimal() and int(text)):
            raise ValueError("Give a whole number from 1, or 'all'")
        return text if text == "all" else int(text)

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
        if (openai := _OPENAI_CLIP.search(name.strip())) and (openai["file"] or not model):
            size, pixels = "base" if openai["size"].upper() == "B" else "large", "-336" if openai["pixels"] else ""
            raise ValueError(f"Those weights are hf:openai/clip-vit-{size}-patch{openai['patch']}{pixels}. Give that")
        if family == "tiny" and not model:
            return family
        if family in ("torchvision", "timm", "hf") and model:
            return f"{family}:{os.path.expanduser(model.removeprefix('local-dir:'))}"
        if not model and family[:3] != "tin":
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
    train = settings.train
    return tuple(sorted(epoch for epoch in train.lr_milestones if epoch < train.epochs and train.schedule == "step"))


def _at_most_the_epochs(name: str) -> EffectiveValue:
    return EffectiveValue(lambda settings: min(getattr(settings.train, name), settings.train.epochs))


class Train(Strict):
    epochs: NonNegativeInt = 30  # 0 scores the method as it is built, or as train.init_from leaves it
    batch_size: int = Field(default=128, ge=2)
    optimizer: Annotated[Literal["adam", "adamw", "sgd"], _any_case] = "adam"
    lr: PositiveFloat = 1e-3
    backbone_lr: Annotated[PositiveFloat, HasEffectIf(lambda settings: settings.protocol.finetune)] = 5e-6
    weight_decay: float = Field(default=5e-5, ge=0)
    momentum: Annotated[float, AddedLater()] = Field(default=0.0, ge=0, lt=1)
    schedule: Annotated[Literal["step", "cosine"], _any_case, AddedLater()] = "step"
    warmup_epochs: Annotated[float, AddedLater(), ScalesWithEpochs(whole_epochs=False)] = Field(default=0.0, ge=0)
    lr_milestones: Annotated[tuple[PositiveInt, ...], EffectiveValue(_reached_milestones), ScalesWithEpochs()] = ()
    lr_factor: Annotated[PositiveFloat, HasEffectIf(_reached_milestones)] = 0.1
    clip_norm: Annotated[float, AddedLater()] = Field(default=0.0, ge=0)
    ema: Annotated[float, AddedLater()] = Field(default=0.0, ge=0, lt=1)
    ema_warmup: Annotated[bool, InIdIf(lambda settings: settings.train.ema and settings.train.ema_warmup)] = True
    # These two are not SpeedOnly: they change what BatchNorm and dropout do.
    micro_batch: Annotated[int, AddedLater()] = Field(default=0, ge=0)
    compile: Annotated[bool, AddedLater()] = False
    compile_backend: Annotated[
        Literal["inductor", "cudagraphs", "aot_eager", "eager"],
        _any_case,
        AddedLater(),
        HasEffectIf(lambda settings: settings.train.compile),
    ] = "inductor"
    precision: Annotated[Literal["fp32", "tf32", "bf16", "fp16"], _any_case] = "fp32"
    gradient_checkpointing: Annotated[bool, SpeedOnly()] = False  # in the towers that a method owns
    text_chunk: Annotated[int, SpeedOnly()] = Field(default=0, ge=0)  # tokens at once; 0: by the device
    bank_blocks: Annotated[bool, AddedLater()] = False  # not SpeedOnly, as a bank rounds to float16
    init_from: Annotated[str, AddedLater()] = ""
    eval_every: Annotated[PositiveInt, _at_most_the_epochs("eval_every"), ScalesWithEpochs()] = 1
    # The first epoch with an evaluation on val; 0 means eval_every.
    eval_from: Annotated[int, AddedLater(), _at_most_the_epochs("eval_from"), ScalesWithEpochs()] = Field(
        default=0, ge=0
    )
    checkpoint_every: Annotated[int, SpeedOnly()] = Field(default=0, ge=0)  # 0: saving takes up to 5% of the time
    workers: Annotated[int, SpeedOnly()] = Field(default=0, ge=0, le=256)  # 0: one for each of the rank's cores

    def validates(self, epoch: int) -> bool:
        """Epochs count from 1."""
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
    preset: str | None = None
    protocol: Protocol = Protocol()
    train: Train = Train()
    method: dict[str, Any] = Field(default_factory=dict)

    def updated(self, values: Mapping[str, Any]) -> "Settings":
        """Returns these settings with other values for some dotted keys of `protocol` and `train`, validated."""
        return validated(type(self), nest({**self.model_dump(), **values}), "Settings")


class Range(Strict):
    """One dimension of a search space."""

    log: tuple[PositiveFloat, PositiveFloat] | None = None
    uniform: tuple[float, float] | None = None
    choice: list[Any] | None = Field(default=None, min_length=1)

    @model_validator(mode="after")
    def _one_kind(self) -> "Range":
        if sum(kind is not None for kind in (self.log, self.uniform, self.choice)) != 1:
            raise ValueError("Give one of log = [low, high], uniform = [low, high] and choice = [...]")
        if (ends := self.log or self.uniform) and ends[0] >= ends[1]:
            raise ValueError("Put the low end first")
        return self

    def draw(self, generator: random.Random) -> Any:
        if self.choice:
            return generator.choice(self.choice)
        low, high = self.extremes()
        return math.exp(generator.uniform(math.log(low), math.log(high))) if self.log else generator.uniform(low, high)

    def extremes(self) -> list[Any]:
        return list(self.log or self.uniform or self.choice or ())


class Space(Strict):
    train: dict[str, Range] = Field(default_factory=dict)
    method: dict[str, Range] = Field(default_factory=dict)

    def ranges(self) -> dict[str, Range]:
        return {f"{table}.{key}": value for table in ("train", "method") for key, value in getattr(self, table).items()}
