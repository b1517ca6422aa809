"""Which settings are part of an experiment's id, and the fields of a record that follow from them."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from czsl_bench.config.setting_markers import EffectiveValue, HasEffectIf, InIdIf, marked_fields
from czsl_bench.config.settings import Settings
from czsl_bench.config.values import renamed
from czsl_bench.features.inputs import input_marks
from czsl_bench.markers import AddedLater, OpenWorldOnly, SpeedOnly
from czsl_bench.plugins.side_files import SideFile, side_files
from czsl_bench.records.formats import FORMAT, Content, IdRule, Run, StoredSettings

if TYPE_CHECKING:
    from czsl_bench.api import Needs
    from czsl_bench.plugins.plugin import Plugin


def id_rule(settings: Settings, config: BaseModel, trained_in_open_world: bool = False) -> IdRule:
    """Reads from the settings' markers which of them the id leaves out, and which it hashes with another value."""
    omitted = []
    counted_as = {}
    for table, values in {"protocol": settings.protocol, "train": settings.train, "method": config}.items():
        for name, field in type(values).model_fields.items():
            key = f"{table}.{field.serialization_alias or name}"
            value = getattr(values, name)
            effective = _effective_value(field, value, settings)
            if not _is_in_id(field, effective, settings, trained_in_open_world):
                omitted.append(key)
            if effective is not value and effective != value:
                counted_as[key] = to_jsonable_python(effective)
    return IdRule(omitted=tuple(omitted), counted_as=counted_as)


def _effective_value(field: FieldInfo, value: Any, settings: Settings) -> Any:
    for marker in field.metadata:
        if isinstance(marker, HasEffectIf) and not marker.condition(settings):
            return field.default
        if isinstance(marker, EffectiveValue):
            return marker.value(settings)
    return value


def _is_in_id(field: FieldInfo, value: Any, settings: Settings, trained_in_open_world: bool) -> bool:
    def has_default() -> bool:
        return bool(value == field.get_default(call_default_factory=True))

    for marker in field.metadata:
        if isinstance(marker, SpeedOnly):
            return False
        if isinstance(marker, AddedLater) and has_default():
            return False
        if isinstance(marker, InIdIf) and not marker.condition(settings):
            return False
        if isinstance(marker, OpenWorldOnly) and settings.protocol.world == "closed":
            # A model that is rescored in the closed world was trained with the setting.
            return trained_in_open_world and not has_default()
    return True


def stored(settings: Settings, files: Iterable[SideFile] = ()) -> StoredSettings:
    """Returns the settings as a record stores them. Paths become file names, as a record holds no absolute path."""
    values = settings.model_dump(mode="json")
    family, _, model = settings.protocol.backbone.partition(":")
    values["protocol"]["words"] = [Path(source).name for source in settings.protocol.words]
    values["protocol"]["augment"] = Path(settings.protocol.augment).name
    values["method"] = renamed(values["method"], {file.given: file.name for file in files})
    if family in ("hf", "timm") and Path(model, "config.json").is_file():
        values["protocol"]["backbone"] = f"{family}:{Path(model).resolve().name}"
    return StoredSettings.model_validate(values)


def declared(
    settings: Settings, plugin: "Plugin", content: Content, trained_in_open_world: bool = False
) -> dict[str, Any]:
    """Returns the fields of a Run that follow from its settings and its method."""
    config = plugin.load().Config.model_validate(settings.method)
    files = side_files(config)
    version, parent_version = plugin.versions()
    digests = {file.name: file.digest for file in files if file.digest}
    code = "" if plugin.built_in else plugin.source
    return {
        "settings": stored(settings, files),
        "content": content.model_copy(update={"source": plugin.source, "code": code, "files": digests}),
        "id_rule": id_rule(settings, config, trained_in_open_world),
        "method_version": version,
        "parent_version": parent_version,
    }


def open_world_settings(config: type[BaseModel]) -> list[str]:
    """Returns the names of the method's settings that have an effect only in the open world."""
    return [config.model_fields[name].alias or name for name, _ in marked_fields(config, OpenWorldOnly)]


def rescored(trained: Run, settings: Settings, plugin: "Plugin", needs: "Needs") -> Run:
    """Returns the header for the results of a trained experiment under `settings`, which have the other world."""
    fields = declared(settings, plugin, trained.content, trained.settings.protocol.world == "open")
    fields["content"] = trained.content.model_copy(update={"code": fields["content"].code})
    protocol = fields["settings"].protocol.model_copy(update={"backbone": trained.settings.protocol.backbone})
    fields["settings"] = fields["settings"].model_copy(update={"protocol": protocol})
    former = trained.former_choices
    own = open_world_settings(plugin.load().Config)
    if former and any(former.get(f"method.{name}") != settings.method[name] for name in own):
        former = None  # an id of an earlier format would not tell the two values apart
    run = Run.model_validate(trained.header() | fields | {"format": FORMAT, "former_choices": former})
    if trained.keeps_id_without_backbone_config:
        run = run.with_backbone_config(trained.content.backbone_config)
    heldout_names = settings.protocol.world == "closed" and needs.heldout
    return run.marked(rescored=True, heldout_names=heldout_names, **input_marks(needs)).inheriting(trained.marks)


def under_stored_id(run: Run, earlier: Run) -> Run:
    """Returns `run` with the id of `earlier`, a stored experiment of an earlier format with the same inputs."""
    if earlier.keeps_id_without_backbone_config and not run.keeps_id_without_backbone_config:
        run = run.with_backbone_config(run.content.backbone_config)
    if run.identity() == earlier.identity():
        return run
    return run.model_copy(update={"former_choices": earlier.former_choices or earlier.choices()})
