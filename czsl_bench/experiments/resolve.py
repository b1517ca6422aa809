"""`resolve` constructs an experiment. Every command calls it, so the same settings always give the same experiment."""

from collections.abc import Mapping
from typing import Any

from czsl_bench.config.precedence import checked_settings
from czsl_bench.config.settings import OTHER_WORLD
from czsl_bench.errors import UserError
from czsl_bench.experiments.spec import ExperimentSpec, InputSource
from czsl_bench.model.building import ModelSpec
from czsl_bench.plugins.plugin import Plugin
from czsl_bench.plugins.side_files import side_files
from czsl_bench.records.formats import Run


def resolve(
    plugin: Plugin,
    source: InputSource,
    values: Mapping[str, Any],
    processes: int = 1,
    parent: Run | None = None,
    rescored: bool = False,
) -> ExperimentSpec:
    """Validates the settings, asks the method what it needs, and finds its inputs. It writes nothing.

    Args:
        plugin: The method's code.
        source: Where the inputs come from: a dataset, a saved model, or the made-up task of `check`.
        values: All settings, as nested dicts or by dotted keys. No card or preset is applied to them.
        processes: The number of ranks that train one seed.
        parent: The header of the experiment whose weights this one starts from, or rescores.
        rescored: Whether this experiment only scores its parent's models, in the other world.
    """
    method = plugin.load()
    settings = checked_settings(values, plugin.name, method.Config)
    config = method.Config.model_validate(settings.method)
    needs = method.needs_for(config)
    if needs.last_blocks is None:
        settings = settings.updated({"train.bank_blocks": False})
    if parent and rescored:
        settings = settings.updated({"protocol.world": OTHER_WORLD[parent.settings.protocol.world]})
    elif parent:
        settings = settings.updated({"train.init_from": parent.identity()})
    if settings.train.batch_size < 2 * processes:
        raise UserError(
            f"train.batch_size is the total over all {processes} processes, and each of them needs two images. "
            f"Set it to at least {2 * processes}."
        )
    inputs = source(plugin, settings, needs)
    model_spec = ModelSpec(plugin, settings, inputs.vocabulary, side_files(config), inputs.banked_block)
    experiment = ExperimentSpec(model_spec, inputs, processes, parent, rescored)
    if parent and not rescored:
        _require_fair_parent(experiment.run, parent)
    return experiment


def _require_fair_parent(child: Run, parent: Run) -> None:
    """Raises a UserError if the parent has no model, or was trained on images that the child must not use."""
    subject = f"train.init_from = {parent.identity()}"
    if parent.marks.imported:
        raise UserError(f"{subject} was imported as scores, so it has no model.")
    if parent.content.split != child.content.split:
        raise UserError(f"{subject} was trained on another split, whose training images may be test images here.")
    parent_shots, child_shots = (run.conditions().get("shots") for run in (parent, child))
    if child_shots and (parent_shots is None or parent_shots > child_shots):
        raise UserError(f"{subject} was trained on more images than protocol.shots = {child_shots} allows.")
