"""Which settings enter a run's id, and which stored row has that id."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from czsl_bench.config.precedence import checked_settings
from czsl_bench.config.settings import Protocol, Settings, Train
from czsl_bench.config.values import renamed
from czsl_bench.errors import UserError
from czsl_bench.features.inputs import input_marks
from czsl_bench.markers import AddedLater, OpenWorldOnly, SpeedOnly
from czsl_bench.plugins import reads
from czsl_bench.plugins.side_files import SideFile, side_files
from czsl_bench.records import migrations
from czsl_bench.records.formats import FORMAT, Content, IdRule, Run, StoredSettings
from czsl_bench.records.layout import StoredRow

if TYPE_CHECKING:
    from czsl_bench.api import Needs
    from czsl_bench.plugins.plugin import Plugin


def _as_it_acts(train: Train, finetune: bool) -> Train:
    """With its default in place of each setting that has no effect."""
    acting = [epoch for epoch in train.lr_milestones if epoch < train.epochs and train.schedule == "step"]
    idle = {"backbone_lr": not finetune, "lr_factor": not acting, "compile_backend": not train.compile}
    defaults = {name: getattr(Train(), name) for name in idle if idle[name]}
    acts = {"lr_milestones": tuple(sorted(acting)), "eval_every": min(train.eval_every, train.epochs)}
    return train.model_copy(update=defaults | acts | {"eval_from": min(train.eval_from, train.epochs)})


def id_rule(settings: Settings, config: BaseModel) -> IdRule:
    """From the markers on the settings' fields, and from which settings act."""
    train = _as_it_acts(settings.train, settings.protocol.finetune)
    omitted = [] if train.ema and train.ema_warmup else ["train.ema_warmup"]
    protocol = settings.protocol
    if not protocol.views:
        protocol = protocol.model_copy(update={"augment": Protocol().augment})
    idle = {SpeedOnly, OpenWorldOnly} if protocol.world == "closed" else {SpeedOnly}
    for table, values in {"protocol": protocol, "train": train, "method": config}.items():
        for name, setting in type(values).model_fields.items():
            markers = set(map(type, setting.metadata))
            if idle & markers or (
                AddedLater in markers and getattr(values, name) == setting.get_default(call_default_factory=True)
            ):
                omitted.append(f"{table}.{setting.serialization_alias or name}")
    given, acting = settings.train.model_dump(mode="json"), train.model_dump(mode="json")
    return IdRule(
        omitted=tuple(omitted),
        counted_as={f"train.{name}": acting[name] for name in given if given[name] != acting[name]},
    )


def stored(settings: Settings, files: Iterable[SideFile] = ()) -> StoredSettings:
    """The settings with files by their names alone: a record holds no absolute path."""
    values = settings.model_dump(mode="json")
    family, _, model = settings.protocol.backbone.partition(":")
    values["protocol"]["words"] = [Path(source).name for source in settings.protocol.words]
    values["protocol"]["augment"] = Path(settings.protocol.augment).name
    values["method"] = renamed(values["method"], {file.given: file.name for file in files})
    if family in ("hf", "timm") and Path(model, "config.json").is_file():
        values["protocol"]["backbone"] = f"{family}:{Path(model).resolve().name}"
    return StoredSettings.model_validate(values)


def declared(settings: Settings, plugin: "Plugin", content: Content) -> dict[str, Any]:
    """The fields of a Run that follow from its settings and its method."""
    config = plugin.load().Config.model_validate(settings.method)
    files, (version, parent_version) = side_files(config), plugin.versions()
    digests = {file.name: file.digest for file in files if file.digest}
    code = "" if plugin.built_in else plugin.source
    return {
        "settings": stored(settings, files),
        "content": content.model_copy(update={"source": plugin.source, "code": code, "files": digests}),
        "id_rule": id_rule(settings, config),
        "method_version": version,
        "parent_version": parent_version,
    }


def open_world_settings(config: type[BaseModel]) -> list[str]:
    fields = config.model_fields.items()
    return [setting.alias or name for name, setting in fields if OpenWorldOnly in map(type, setting.metadata)]


def rescored(trained: Run, settings: Settings, plugin: "Plugin", needs: "Needs") -> Run:
    """The header for a trained run's figures under `settings`, which are its own but for the world."""
    fields = declared(settings, plugin, trained.content)
    fields["content"] = trained.content.model_copy(update={"code": fields["content"].code})
    protocol = fields["settings"].protocol.model_copy(update={"backbone": trained.settings.protocol.backbone})
    fields["settings"] = fields["settings"].model_copy(update={"protocol": protocol})
    former, own = trained.former_choices, open_world_settings(plugin.load().Config)
    if former and any(former.get(f"method.{name}") != settings.method[name] for name in own):
        former = None  # an earlier format's id would not tell them apart
    run = Run.model_validate(trained.header() | fields | {"format": FORMAT, "former_choices": former})
    heldout = trained.marks.heldout_names or (settings.protocol.world == "closed" and needs.heldout)
    return run.marked(rescored=True, heldout_names=heldout, **input_marks(needs))


def todays_id(row: StoredRow, plugin: "Plugin", names: Sequence[str]) -> str | None:
    """That of what the row declared. None if an earlier format's row cannot be trained today."""
    run = row.run
    if run.format >= 3:
        return run.declared_id()
    if not migrations.computes_the_same(run, row.folder, plugin, names):
        return None
    try:
        settings = checked_settings(run.settings.model_dump(), run.method, plugin.load().Config)
    except UserError:
        return None
    # A declared file counts as it is now, so it must be as the row read it.
    files = side_files(plugin.load().Config.model_validate(settings.method))
    for name in reads.changed(row.reads(), plugin.snapshot.root):
        if any(file.holds(name, plugin.snapshot.root) for file in files):
            return None
    return run.model_copy(update=declared(settings, plugin, run.content)).declared_id()


def in_its_row(run: Run, rows: Sequence[StoredRow], plugin: "Plugin", names: Sequence[str]) -> Run:
    """`run` under the id that its row shows, if an earlier format started that row.

    Of several, those go first whose undeclared reads are unchanged, and then the one with more finished seeds.
    """
    conditions, wanted = run.conditions(), run.declared_id()
    if not any(row.run.former_choices is not None for row in rows):
        return run
    own = [row for row in rows if row.run.conditions() == conditions and todays_id(row, plugin, names) == wanted]
    if len(own) > 1:
        root = plugin.snapshot.root
        own.sort(key=lambda row: (bool(reads.changed(row.reads(), root)), -len(row.finished), row.run.identity()))
    if not own or own[0].run.identity() == run.declared_id():
        return run
    return run.model_copy(update={"former_choices": own[0].run.former_choices})
