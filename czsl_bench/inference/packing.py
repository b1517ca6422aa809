"""`pack`: a finished experiment as one file, which holds no path of this machine and no image."""

import json
import logging
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from czsl_bench.data.images import OTHER_FORMATS, SUFFIXES
from czsl_bench.errors import UserError, printable, some
from czsl_bench.files import replacing
from czsl_bench.plugins import registry
from czsl_bench.records import packs
from czsl_bench.records.consistency import require_consistent
from czsl_bench.records.formats import Record
from czsl_bench.records.kept_source import is_the_rows, side_file_places, source_of
from czsl_bench.records.layout import ORIGIN, Origin, StoredRow, file_name
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.version import __version__

log = logging.getLogger(__name__)
Content = Path | bytes
# From the root, the home folder or a drive, at the start of a word.
_ABSOLUTE_PATH = re.compile(r"(?:^|[\s=,;:'\"])(?:/[^/\s]+/|~\w*/|[A-Za-z]:(?:\\|/(?!/))|\\\\\w)|file://")


def write_pack(
    seeds: list[tuple[SeedFolder, Record]], method_file: str | None, output: Path, readme: str, choice: packs.Choice
) -> None:
    if output.suffix.lower() != ".zip":
        raise UserError(f"A pack is a zip file. End {output} with .zip.")
    first = seeds[0][1]
    _require_packable(seeds)
    row = StoredRow(first, seeds[0][0].path.parent)
    inside = f"{file_name(first.dataset)}/{file_name(first.method)}-{first.identity()}"
    origin = Origin(
        first.dataset, first.method, first.settings.protocol.backbone, (), Origin.of(first, row.folder).target
    )
    files: dict[str, Content] = {ORIGIN: json.dumps(asdict(origin), indent=1).encode()}
    for folder, record in seeds:
        own = [folder.result, *([] if first.marks.imported else [folder.model])]
        summaries = filter(Path.exists, map(folder.summary, ("val", "test")))
        files |= {f"seed-{record.seed}/{path.name}": path for path in [*own, *summaries]}
    if not first.marks.imported:
        files |= dict(_source_and_files(row, method_file))
    if images := [name for name in files if name.lower().endswith((*SUFFIXES, *OTHER_FORMATS))]:
        raise UserError(f"A pack holds no image, and the method has {some(images, 3)} among its files.")
    if undeclared := sorted({name for _, record in seeds for name in record.reads}):
        log.warning(f"The pack lacks {some(undeclared)}, which the method reads but does not declare.")
        readme += printable(f"The method also reads these files, which the pack lacks: {', '.join(undeclared)}.") + "\n"
    total = sum(each.stat().st_size if isinstance(each, Path) else len(each) for each in files.values())
    packs.require_size(output, len(files), total)
    manifest = {"pack": packs.PACK_FORMAT, "czsl-bench": __version__, "choices": {first.identity(): choice._asdict()}}
    with replacing(output) as scratch, zipfile.ZipFile(scratch, "w", strict_timestamps=False) as zipped:
        zipped.writestr(packs.MANIFEST, json.dumps(manifest))
        zipped.writestr("README.txt", readme)
        for name, content in files.items():
            if isinstance(content, Path):
                zipped.write(content, f"{inside}/{name}")
            else:
                zipped.writestr(f"{inside}/{name}", content)


def _require_packable(seeds: list[tuple[SeedFolder, Record]]) -> None:
    for folder, record in seeds:
        if not record.marks.imported and not folder.model.exists():
            raise UserError(
                f"Seed {record.seed} has no {folder.model.name} in {folder.path}, and a pack holds each seed's model. "
                "Copy it from where the seed was trained, or choose another --seed."
            )
        require_consistent(record, folder)
        for name, value in record.settings.method.items():
            if path := next(filter(_is_path, _texts(value)), None):
                raise UserError(
                    f"method.{name} holds a path of this machine ({path}), and a pack holds none. "
                    "Give the setting the type Path in the method's Config, so that the pack holds the file instead."
                )


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts([*value, *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)


def _is_path(text: str) -> bool:
    return bool(_ABSOLUTE_PATH.search(text)) or (len(text) > 1 and os.path.isabs(text) and os.path.exists(text))


def _source_and_files(row: StoredRow, method_file: str | None) -> Iterator[tuple[str, Content]]:
    """None of it is run."""
    plugin = source_of(row, method_file)
    if not is_the_rows(plugin, row):
        raise UserError(f"{plugin.home} is not the code that this run had. Give that to --method-file.")
    if not plugin.built_in:
        kept = plugin.kept_in(Path())
        for name, content in plugin.snapshot.contents.items():
            yield (kept / name if plugin.snapshot.is_folder else kept).as_posix(), content
        with suppress(UserError):
            if card := registry.method_card_file(registry.method_entries(Origin.of(row.run, row.folder).method)[-1]):
                yield card.name, card
    places, lost = side_file_places(row, plugin.snapshot.root)
    if lost:
        raise UserError(f"{row.run.method} needs {some(lost)} as the run had it. Put that in the working folder.")
    declared = {
        digest: (Path(places[name]).expanduser(), Path(name).name) for name, digest in row.run.content.files.items()
    }
    if (code := row.run.content.augment) and (transform := next((row.folder / packs.FILES / code).glob("*.py"), None)):
        declared[code] = transform, transform.name
    for digest, (path, name) in declared.items():
        for file in filter(Path.is_file, [path, *sorted(path.rglob("*"))]):
            yield Path(packs.FILES, digest, name, file.relative_to(path)).as_posix(), file
