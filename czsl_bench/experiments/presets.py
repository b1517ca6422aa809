"""Computes an experiment's settings from the cards' presets, the size of the dataset, and the user's own values."""

import math
from collections.abc import Collection

from czsl_bench.api import Method, Sizes
from czsl_bench.config.cards import MethodCard, Preset
from czsl_bench.config.precedence import Source, UserSettings, checked_settings
from czsl_bench.config.setting_markers import ScalesWithEpochs, marked_fields
from czsl_bench.config.settings import VISION_LANGUAGE_VIEWS, Protocol, Settings, Train
from czsl_bench.experiments.workspace import Workspace
from czsl_bench.features.backbones.timm import with_quick_gelu_if_needed
from czsl_bench.plugins import registry
from czsl_bench.plugins.inheritance import starting_card
from czsl_bench.plugins.plugin import Plugin

MIN_PRESET_STEPS = 1000


def chosen_settings(
    workspace: Workspace, entry: registry.Entry, plugin: Plugin, wanted_dataset: str, config: UserSettings
) -> Settings:
    """Returns the settings of one method on one dataset, from its card, the dataset's card and the user."""
    location, dataset = workspace.dataset(wanted_dataset)
    method = plugin.load()
    card = starting_card(entry, method)
    settings = config.resolve(entry.name, card, method.Config, location.name, location.card, registry.datasets())
    given = config.user_values(entry.name, location.name)
    settings = _fitted_to_backbone(workspace, settings)
    extractor = workspace.extractor(settings.protocol)
    if settings.preset not in (None, location.name):
        settings = with_scaled_epochs(settings, given, len(dataset.shots(settings.protocol.shots, 0)))
    return with_own_settings(settings, given, plugin, card, extractor.shapes["pooled"][-1], len(dataset.split.seen))


def chosen_protocol(workspace: Workspace, wanted_dataset: str, config: UserSettings) -> Protocol:
    """Returns the protocol that every method gets on this dataset."""
    location = workspace.dataset(wanted_dataset)[0]
    shared = [
        Source(source.name, {key: value for key, value in source.values.items() if key.startswith("protocol.")})
        for source in config.sources
    ]
    settings = UserSettings(tuple(shared)).resolve("", MethodCard(), Method.Config, location.name, location.card)
    return _fitted_to_backbone(workspace, settings).protocol


def _fitted_to_backbone(workspace: Workspace, settings: Settings) -> Settings:
    """Gives CLIP and SigLIP their own resizing and augmentation, unless a card or the user has set these."""
    given = settings.protocol.model_fields_set
    if not settings.protocol.backbone.startswith(("hf:", "timm:")):
        return settings
    settings = settings.updated({"protocol.backbone": with_quick_gelu_if_needed(settings.protocol.backbone)})
    if not workspace.extractor(settings.protocol).is_vision_language:
        return settings
    views = {f"protocol.{key}": value for key, value in VISION_LANGUAGE_VIEWS.items() if key not in given}
    return settings.updated(views)


def with_scaled_epochs(settings: Settings, given: Collection[str], images: int) -> Settings:
    """Scales up the epochs and the schedule of a preset from another dataset, if it would have too few steps here.

    Args:
        settings: The settings from the preset and the user.
        given: The keys that the user has set. Their values are not scaled.
        images: The number of training images.
    """
    train = settings.train
    # A last batch of one image is joined to the batch before it.
    steps_in_an_epoch = max(math.ceil((images - 1) / train.batch_size), 1)
    epochs = math.ceil(MIN_PRESET_STEPS / steps_in_an_epoch)
    if "train.epochs" in given or not 0 < train.epochs < epochs:
        return settings
    scaled = {
        f"train.{name}": marker.scaled(getattr(train, name), epochs / train.epochs)
        for name, marker in marked_fields(Train, ScalesWithEpochs)
        if f"train.{name}" not in given
    }
    return settings.updated({"train.epochs": epochs, **scaled})


def with_own_settings(
    settings: Settings, given: Collection[str], plugin: Plugin, card: MethodCard, feature_dim: int, seen_pairs: int
) -> Settings:
    """Applies the values from `Method.settings_for`. They override the preset, but not the user's values."""
    method = plugin.load()
    preset = card.presets.get(settings.preset or "", Preset())
    user_names = {key.split(".")[1] for key in given if key.startswith("method.")}
    # Only explicit values are passed, so that `model_fields_set` tells the method which settings are not defaults.
    chosen = {name: value for name, value in settings.method.items() if name in user_names or name in preset.method}
    epochs = settings.train.epochs
    preset_epochs = int(preset.train.get("epochs", Train().epochs))
    is_scaled = epochs != preset_epochs and "train.epochs" not in given
    sizes = Sizes(feature_dim, seen_pairs, epochs, preset_epochs, is_scaled)
    own = method.settings_for(method.Config.model_validate(chosen), sizes)
    values = {f"method.{name}": value for name, value in own.items() if name not in user_names}
    return checked_settings({**settings.model_dump(), **values}, plugin.name, method.Config) if values else settings
