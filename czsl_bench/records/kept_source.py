"""The source and the side files of a stored run, as this machine has them."""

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
from czsl_bench.records.layout import Origin, StoredRow
from czsl_bench.records.packs import FILES

Accepts = Callable[[Plugin], bool]  # whether the user will run this source


def is_the_rows(plugin: Plugin, row: StoredRow) -> bool:
    """Whether the row was made by this code, but for comments and formatting. A built-in method goes by its version."""
    return row.run.built_in or migrations.has_code(row.run, row.folder, plugin)


def source_of(row: StoredRow, method_file: str | None, skipped: Collection[Path] = ()) -> Plugin:
    """The one named; else the present one if it is the row's; else the row's copy; else the present one."""
    if method_file:
        return _named(row, method_file, skipped)
    found = []
    for wanted in (row.run.method, Origin.of(row.run, row.folder).method):
        with suppress(UserError):
            found.append(_named(row, wanted, skipped))
    found = [plugin for plugin in found if plugin.built_in == row.run.built_in]
    if own := next((plugin for plugin in found if is_the_rows(plugin, row)), None):
        return own
    kept = kept_copy(row)
    if plugin := kept if kept and is_the_rows(kept, row) else next(iter(found), kept):
        return plugin
    raise UserError(
        f"The method {row.run.method} is not here, and the run has no copy of it. Give it to --method-file."
    )


def require_trust(plugin: Plugin, accepts: Accepts) -> None:
    if not is_trusted(plugin):
        if not accepts(plugin):
            raise UserError(
                f"The run's source was not run. Read {plugin.copied_from or plugin.home}, and if you trust it give "
                "--trust-source, or in Python trust_source=True."
            )
        trust(plugin)


def kept_copy(row: StoredRow) -> Plugin | None:
    origin, folder = Origin.of(row.run, row.folder), row.folder.resolve()
    if origin.target:
        stem = folder.joinpath(KEPT_SOURCE, *origin.target.partition(":")[0].split("."))
        paths = [stem / "__init__.py", stem.with_suffix(".py")]
    else:
        paths = [*folder.glob(f"{KEPT_SOURCE}/*/__init__.py"), folder / f"{row.run.method}.py"]
    if row.run.built_in or not (path := next(filter(Path.is_file, paths), None)):
        return None
    plugin = Plugin.read(registry.Entry(row.run.method, path, KEPT_SOURCE if origin.target else None, origin.target))
    plugin, original = replace(plugin, copied_from=plugin.home), Path(origin.method)
    home = original.parent if plugin.snapshot.is_folder else original
    if original.is_absolute() and home.parent.is_dir():  # it finds what lay beside it only from where it was
        return plugin.as_if_at(original)
    return plugin


def _named(row: StoredRow, wanted: str, skipped: Collection[Path]) -> Plugin:
    path, folder = Path(wanted).resolve(), row.folder.resolve()
    if path.exists() and path.is_relative_to(folder) and path != folder and (kept := kept_copy(row)):
        return kept
    entries = registry.method_entries(wanted)
    alike = [entry for entry in entries if (entry.package == registry.BUILT_IN) == row.run.built_in]
    return Plugin.read(registry.only((alike or entries)[-1:], "method"), skipped)


def side_file_places(row: StoredRow, root: Path) -> tuple[dict[str, str], list[str]]:
    """Where each side file is now, by its name in the record; and the names of those that are nowhere as they were."""
    places, lost = dict(Origin.of(row.run, row.folder).files), []
    for name, wanted in row.run.content.files.items():
        candidates = [
            name,
            places.get(name, name),
            str(root / name),
            str(row.folder / FILES / wanted / Path(name).name),
        ]
        if found := next((place for place in candidates if has_digest(Path(place), wanted)), None):
            places[name] = found
        else:
            lost.append(name)
    return places, lost
