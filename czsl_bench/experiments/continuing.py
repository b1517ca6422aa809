"""Finds the stored experiment that a new command continues, when an earlier release gave it a different id."""

from collections.abc import Sequence
from contextlib import suppress

from czsl_bench.config.precedence import checked_settings
from czsl_bench.errors import UserError
from czsl_bench.experiments.sources import backbone_config
from czsl_bench.experiments.spec import ExperimentSpec
from czsl_bench.experiments.workspace import Workspace
from czsl_bench.plugins import opened_files
from czsl_bench.plugins.side_files import path_digest, side_files
from czsl_bench.records import migrations
from czsl_bench.records.formats import Run
from czsl_bench.records.identity import declared
from czsl_bench.records.layout import Origin, StoredExperiment


def continuing(experiment: ExperimentSpec, stored: Sequence[StoredExperiment], workspace: Workspace) -> ExperimentSpec:
    """Returns the experiment with the id of a stored one that has the same inputs, or unchanged if there is none.

    If several match, it prefers those whose opened files are unchanged, and then the one with the most finished seeds.
    """
    root = experiment.model_spec.plugin.snapshot.root
    matches = [(candidate, run) for candidate in stored if (run := _header_if_same(experiment, candidate, workspace))]
    if len(matches) > 1:
        matches.sort(
            key=lambda match: (
                bool(opened_files.changed(match[0].reads(), root)),
                -len(match[0].finished),
                match[1].identity(),
            )
        )
    if not matches or matches[0][1].identity() == experiment.run.identity():
        return experiment
    return experiment.annotated(continues=matches[0][1])


def _header_if_same(experiment: ExperimentSpec, candidate: StoredExperiment, workspace: Workspace) -> Run | None:
    """Returns the stored header in the current format if it describes the same experiment, and otherwise None."""
    run = experiment.run
    stored = candidate.run
    lacks_config = run.content.backbone_config and not stored.content.backbone_config
    if lacks_config:
        stored = stored.with_backbone_config(run.content.backbone_config)
    if stored.conditions() != run.conditions():
        return None
    if not _has_same_choices(experiment, _with_present_digests(experiment, stored), candidate):
        return None
    if lacks_config and not _had_this_backbone(experiment, candidate, workspace):
        return None
    return stored


def _with_present_digests(experiment: ExperimentSpec, stored: Run) -> Run:
    """Format 3 hashed a method's text files with their line endings. Gives the same files the digests they have now."""
    if stored.format != 3:
        return stored
    plugin, content = experiment.model_spec.plugin, stored.content
    source = plugin.source if content.source == plugin.snapshot.exact_code else content.source
    present = {
        path_digest(file.path, exact=True): file.digest for file in experiment.model_spec.side_files if file.digest
    }
    files = {name: present.get(recorded, recorded) for name, recorded in content.files.items()}
    return stored.model_copy(update={"content": content.model_copy(update={"source": source, "files": files})})


def _has_same_choices(experiment: ExperimentSpec, stored: Run, candidate: StoredExperiment) -> bool:
    """Returns whether the stored experiment has the same method code and settings, whatever its record format."""
    run = experiment.run
    plugin = experiment.model_spec.plugin
    if stored.format == 3 and stored.marks.rescored:  # its id may lack an open-world setting that was used in training
        under_stored_rule = run.model_copy(update={"id_rule": stored.id_rule})
        under_present_rule = stored.model_copy(update={"id_rule": run.id_rule})
        return under_stored_rule.choices() == stored.choices() and under_present_rule.choices() == run.choices()
    if stored.format >= 3:
        return stored.choices() == run.choices()
    vocabulary = experiment.model_spec.vocabulary
    if not migrations.computes_the_same(stored, candidate.folder, plugin, [*vocabulary.attrs, *vocabulary.objs]):
        return False
    try:
        settings = checked_settings(stored.settings.model_dump(), stored.method, plugin.load().Config)
    except UserError:
        return False
    # A declared file is hashed with its current content, so it must not have changed since the seeds read it.
    files = side_files(plugin.load().Config.model_validate(settings.method))
    root = plugin.snapshot.root
    if any(file.holds(name, root) for name in opened_files.changed(candidate.reads(), root) for file in files):
        return False
    return stored.model_copy(update=declared(settings, plugin, stored.content)).choices() == run.choices()


def _had_this_backbone(experiment: ExperimentSpec, candidate: StoredExperiment, workspace: Workspace) -> bool:
    """Returns whether the stored experiment used this backbone.

    Before format 4, a record had only a digest of the towers' weights, which two different models can share.
    """
    if candidate.run.settings.protocol.backbone == experiment.run.settings.protocol.backbone:
        return True
    with suppress(UserError):  # the earlier backbone may no longer be available
        earlier = experiment.settings.updated(
            {"protocol.backbone": Origin.of(candidate.run, candidate.folder).backbone}
        )
        return backbone_config(workspace, earlier.protocol) == experiment.run.content.backbone_config
    return False
