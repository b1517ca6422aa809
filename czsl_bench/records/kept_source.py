"""Finds the source and the side files of a stored run on this machine."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from czsl_bench.errors import UserError
from czsl_bench.plugins import registry
from czsl_bench.plugins.plugin import KEPT_SOURCE, Plugin
from czsl_bench.plugins.side_files import has_digest
from czsl_bench.plugins.trust import is_trusted, trust
from czsl_bench.records import migrations
from czsl_bench.records.layout import Origin, StoredExperiment
from czsl_bench.records.pack_files import FILES

Accepts = Callable[[Plugin], bool]  # returns whether the user agrees to run this source


def has_recorded_code(plugin: Plugin, stored: StoredExperiment) -> bool:
    """Returns whether the experiment was run with this code, ignoring comments and formatting.

    The result is always true for a built-in method, which is identified by its version.
    """
    return stored.run.built_in or migrations.has_code(stored.run, stored.folder, plugin)


def source_of(stored: StoredExperiment, method_file: str | None, skipped: Collection[Path] = ()) -> Plugin:
    """Returns the method's source for a stored experiment.

    It is the first that exists of: `method_file`; the current source, if it has the experiment's code; the experiment's
    own copy, if that has the code; and any other source of that name.
    """
    if method_file:
        return _named(stored, method_file, skipped)
    found = []
    for wanted in (stored.run.method, Origin.of(stored.run, stored.folder).method):
        with suppress(UserError):
            found.append(_named(stored, wanted, skipped))
    found = [plugin for plugin in found if plugin.built_in == stored.run.built_in]
    if own := next((plugin for plugin in found if has_recorded_code(plugin, stored)), None):
        return own
    kept = kept_copy(stored)
    if kept and has_recorded_code(kept, stored):
        return kept
    if plugin := next(iter(found), kept):
        return plugin
    raise UserError(
        f"The method {stored.run.method} is not here, and the run has no copy of it. Give it to --method-file."
    )


def require_trust(plugin: Plugin, accepts: Accepts) -> None:
    """Asks the user about source that they have not trusted yet. Raises UserError if they decline."""
    if not is_trusted(plugin):
        if not accepts(plugin):
            raise UserError(
                f"The run's source was not run. Read {plugin.copied_from or plugin.home}, and if you trust it give "
                "--trust-source, or in Python trust_source=True."
            )
        trust(plugin)


def kept_copy(stored: StoredExperiment) -> Plugin | None:
    """Returns the copy of the method's source in the experiment's folder, or None if there is none."""
    origin = Origin.of(stored.run, stored.folder)
    folder = stored.folder.resolve()
    if origin.target:
        stem = folder.joinpath(KEPT_SOURCE, *origin.target.partition(":")[0].split("."))
        paths = [stem / "__init__.py", stem.with_suffix(".py")]
    else:
        paths = [*folder.glob(f"{KEPT_SOURCE}/*/__init__.py"), folder / f"{stored.run.method}.py"]
    if stored.run.built_in or not (path := next(filter(Path.is_file, paths), None)):
        return None
    plugin = Plugin.read(registry.Entry(stored.run.method, path, KEPT_SOURCE if origin.target else None, origin.target))
    plugin = replace(plugin, copied_from=plugin.home)
    original = Path(origin.method)
    home = original.parent if plugin.snapshot.is_folder else original
    # The source can find the files that were beside it only if it runs as if at its original path.
    if original.is_absolute() and home.parent.is_dir():
        return plugin.as_if_at(original)
    return plugin


def _named(stored: StoredExperiment, wanted: str, skipped: Collection[Path]) -> Plugin:
    path = Path(wanted).resolve()
    folder = stored.folder.resolve()
    if path.exists() and path.is_relative_to(folder) and path != folder and (kept := kept_copy(stored)):
        return kept
    entries = registry.method_entries(wanted)
    alike = [entry for entry in entries if (entry.package == registry.BUILT_IN) == stored.run.built_in]
    return Plugin.read(registry.only((alike or entries)[-1:], "method"), skipped)


def side_file_places(stored: StoredExperiment, root: Path) -> tuple[dict[str, str], list[str]]:
    """Returns the current path of each side file by its name in the record, and the names of the lost files.

    A file is lost if no copy with the recorded digest is found.
    """
    places = dict(Origin.of(stored.run, stored.folder).files)
    lost = []
    for name, wanted in stored.run.content.files.items():
        candidates = [
            name,
            places.get(name, name),
            str(root / name),
            str(stored.folder / FILES / wanted / Path(name).name),
        ]
        if found := next((place for place in candidates if has_digest(Path(place), wanted)), None):
            places[name] = found
        else:
            lost.append(name)
    return places, lost
