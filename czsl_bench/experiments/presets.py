"""Fits a preset to the run at hand. What the user has set, the `given` keys, stays as it is."""

import math
from collections.abc import Collection

from czsl_bench.api import Method, Sizes
from czsl_bench.config.cards import MethodCard, Preset
from czsl_bench.config.precedence import checked_settings
from czsl_bench.config.settings import Settings, Train

LEAST_BORROWED_STEPS = 1000


def stretched(settings: Settings, given: Collection[str], images: int) -> Settings:
    """For another dataset's preset, whose epochs may be a few steps here. Its whole schedule is stretched."""
    train = settings.train
    steps_in_an_epoch = max(math.ceil((images - 1) / train.batch_size), 1)  # a last single image joins the batch before
    epochs = math.ceil(LEAST_BORROWED_STEPS / steps_in_an_epoch)
    if "train.epochs" in given or epochs <= train.epochs:
        return settings
    factor = epochs / train.epochs
    longer = {
        "epochs": epochs,
        "lr_milestones": tuple(round(milestone * factor) for milestone in train.lr_milestones),
        "warmup_epochs": train.warmup_epochs * factor,
        "eval_every": round(train.eval_every * factor),
        "eval_from": round(train.eval_from * factor),
    }
    longer = {name: value for name, value in longer.items() if f"train.{name}" not in given}
    return settings.model_copy(update={"train": train.model_copy(update=longer)})


def with_own_settings(
    settings: Settings,
    given: Collection[str],
    name: str,
    method: type[Method],
    card: MethodCard,
    feature_dim: int,
    seen_pairs: int,
) -> Settings:
    """With those of `Method.settings_for`, whose config tells by `model_fields_set` what is not a mere default."""
    preset = card.presets.get(settings.preset or "", Preset())
    users = {key.split(".")[1] for key in given if key.startswith("method.")}
    config = method.Config.model_validate({k: v for k, v in settings.method.items() if k in {*users, *preset.method}})
    epochs, preset_epochs = settings.train.epochs, int(preset.train.get("epochs", Train().epochs))
    sizes = Sizes(
        feature_dim, seen_pairs, epochs, preset_epochs, epochs != preset_epochs and "train.epochs" not in given
    )
    own = {f"method.{key}": value for key, value in method.settings_for(config, sizes).items() if key not in users}
    return checked_settings({**settings.model_dump(), **own}, name, method.Config) if own else settings
