"""All code that knows formats 1 to 3. Their records are migrated in memory, and their files stay unchanged."""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from czsl_bench.errors import UserError
from czsl_bench.evaluation.metrics import val_tolerance
from czsl_bench.files import digest, read_text, read_toml
from czsl_bench.names import as_words
from czsl_bench.plugins.snapshot import Snapshot
from czsl_bench.records.formats import AnyRun, IdRule, Record, Run

if TYPE_CHECKING:
    from czsl_bench.plugins.plugin import Plugin

_RULE_OF_FORMAT_1 = IdRule(omitted=("train.checkpoint_every", "train.workers"))
_PROMPTS = "zero-shot"  # the method that the other prompt methods extend


@functools.cache
def _facts() -> dict[str, Any]:
    return read_toml(Path(__file__).with_suffix(".toml"))


def migrated(run: AnyRun) -> AnyRun:
    """Returns the run as the current format would have it. Its format number and its id stay the same."""
    if run.format >= 3:
        was_corrected = run.built_in and _facts()["trained_wrongly"].get(run.method) == run.method_version
        return run.marked(outdated=True) if was_corrected else run
    rule = _RULE_OF_FORMAT_1 if run.format == 1 else run.id_rule
    run = run.model_copy(update={"id_rule": rule})
    changes: dict[str, Any] = {"former_choices": run.choices()}
    if not run.marks.imported:
        changes["marks"] = run.marks.model_copy(update=_marks(run))
        if run.settings.train.get("ema"):
            changes["settings"] = run.settings.model_copy(update={"train": run.settings.train | {"ema_warmup": False}})
            changes["id_rule"] = rule.model_copy(update={"omitted": (*rule.omitted, "train.ema_warmup")})
        if run.built_in and run.format == 2 and run.method in _facts()["versions"]:
            changes["method_version"] = _facts()["versions"][run.method]
    return run.model_copy(update=changes)


def _marks(run: Run) -> dict[str, Any]:
    corrected = run.built_in and run.method in _facts()["corrected"]
    corrected |= bool(re.fullmatch(_facts()["built_with_gelu"], run.settings.protocol.backbone))
    marks: dict[str, Any] = {"outdated": corrected or (isinstance(run, Record) and not _is_of_chosen_model(run))}
    if run.built_in:
        marks["reads_from_backbone"] = tuple(_facts()["reads_from_backbone"].get(run.method, ["pooled"]))
    if run.settings.protocol.finetune or not run.marks.adapted:
        marks["backbone_trained"] = float(run.settings.protocol.finetune)
    elif run.built_in:
        marks["backbone_trained"] = _facts()["backbone_trained"].get(run.method)
    return marks


def _is_of_chosen_model(record: Record) -> bool:
    """Returns whether the record's val AUC is that of its chosen epoch.

    Earlier releases scored the model that was in memory, whose unsaved state could be that of a later epoch.
    """
    chosen = next((entry.val_auc for entry in record.val_curve if entry.epoch == record.epoch), None)
    if chosen is None:
        return True
    gain = record.metrics.val[f"auc@{record.k}"] - chosen
    return abs(gain) <= val_tolerance(chosen) or (gain > 0 and record.option is not None)


def checkpoint_notes(notes: dict[str, Any]) -> dict[str, Any]:
    """Returns the notes of a checkpoint or a saved model, with defaults for the keys that earlier releases lack."""
    return {"input_shapes": {}, "optimizers": {}} | notes


def ledger_reads(folder: Path) -> dict[str, str] | None:
    """Reads reads.jsonl, in which format 2 listed the files that all seeds of an experiment read.

    A file's first digest counts, unless the method itself wrote the file. The result is None if there is no list.
    """
    if not (path := folder / "reads.jsonl").exists():
        return None
    entries: dict[str, str | None] = {}
    for line in path.read_bytes().splitlines():
        with suppress(ValueError, TypeError):  # a killed process may have left half a line
            name, found = json.loads(line)
            entries[name] = found and entries.get(name, found)
    return {name: found for name, found in entries.items() if found}


def has_code(run: Run, folder: Path, plugin: "Plugin") -> bool:
    """Returns whether the plugin has the code that the run was made with.

    Format 1 hashed the exact text, including comments. The experiment's plan or its copy of the source can still show
    that only comments and formatting have changed.
    """
    if run.content.code:
        return run.content.code in (plugin.snapshot.code, plugin.snapshot.exact_code)
    with suppress(OSError, ValueError, KeyError):
        if code := json.loads((folder / "plan.json").read_bytes())["content"]["code"]:
            return code in (plugin.snapshot.code, plugin.snapshot.exact_code)
    with suppress(UserError):
        if digest(read_text(kept := plugin.kept_in(folder))) == run.content.source:
            return Snapshot.of_file(kept).code == plugin.snapshot.code
    if plugin.snapshot.is_folder:
        return run.content.source == digest(*(path.read_bytes() for path in sorted(plugin.home.rglob("*.py"))))
    return run.content.source == digest(plugin.text)


def _had_wrong_prompts(run: Run, plugin: "Plugin", names: Sequence[str]) -> bool:
    """Returns whether the run's prompts differ from the current ones. Format 1 turned only dots into spaces."""
    reworded = (as_words(name).split() != name.lower().replace(".", " ").split() for name in names)
    return run.format == 1 and _PROMPTS in plugin.built_in_lineage() and any(reworded)


def computes_the_same(run: Run, folder: Path, plugin: "Plugin", names: Sequence[str]) -> bool:
    """Returns whether the method still computes what it did for a run of an earlier format.

    `names` are the dataset's attributes and objects.
    """
    if run.built_in != plugin.built_in or not (run.built_in or has_code(run, folder, plugin)):
        return False
    lineage = plugin.built_in_lineage()
    same_versions = all(version == _facts()["versions"].get(name, 1) for name, version in lineage.items())
    return same_versions and not _had_wrong_prompts(run, plugin, names)


def scoring_settings(run: Run, plugin: "Plugin", names: Sequence[str]) -> dict[str, Any] | None:
    """Returns the method's settings that score a stored model as its run did, or None if no settings do."""
    if run.format >= 3:
        return run.settings.method if (run.method_version, run.parent_version) in _scoring_alike(plugin) else None
    settings = dict(run.settings.method)
    for name, version in plugin.built_in_lineage().items():
        correction = _facts()["corrected"].get(name, {"version": _facts()["versions"].get(name, 1), "settings": {}})
        if version != correction["version"]:
            return None
        settings |= correction["settings"]
    return None if _had_wrong_prompts(run, plugin, names) else settings


def _scoring_alike(plugin: "Plugin") -> Iterator[tuple[int, int | None]]:
    """Yields each (version, version of the built-in base method) whose saved models the plugin can score."""
    version, parent_version = plugin.versions()
    yield version, parent_version
    if earlier := _facts()["trained_wrongly"].get(next(iter(plugin.built_in_lineage()), None)):
        yield (version, earlier) if parent_version else (earlier, None)


def for_the_other_world(run: Run, plugin: "Plugin") -> dict[str, Any]:
    """Returns the method's settings that must change to rescore an old run.

    Before format 3, a closed-world run recorded the default of nine thresholds, but never used them.
    """
    unused = run.format < 3 and run.settings.protocol.world == "closed"
    ours = plugin.built_in_lineage().keys() & _facts()["with_thresholds"]
    if unused and ours and run.settings.method.get("thresholds") == 9:
        return {"thresholds": plugin.load().Config.model_fields["thresholds"].default}
    return {}
