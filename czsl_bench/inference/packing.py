"""`pack`: a finished row as one file, which holds no path of this machine and no image."""

import json
import logging
import shlex
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from czsl_bench.data.images import OTHER_FORMATS, SUFFIXES
from czsl_bench.errors import UserError, some
from czsl_bench.evaluation.statistics import Seeds
from czsl_bench.files import replacing
from czsl_bench.plugins import registry
from czsl_bench.records import packs
from czsl_bench.records.formats import Record
from czsl_bench.records.kept_source import is_the_rows, side_file_places, source_of
from czsl_bench.records.layout import ORIGIN, Origin, StoredRow, file_name
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.version import __version__

log = logging.getLogger(__name__)
Content = Path | bytes


def write_pack(seeds: list[tuple[SeedFolder, Record]], method_file: str | None, output: Path) -> None:
    if output.suffix.lower() != ".zip":
        raise UserError(f"A pack is a zip file. End {output} with .zip.")
    first = seeds[0][1]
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
    total = sum(each.stat().st_size if isinstance(each, Path) else len(each) for each in files.values())
    packs.require_size(output, len(files), total)
    with replacing(output) as scratch, zipfile.ZipFile(scratch, "w", strict_timestamps=False) as zipped:
        zipped.writestr(packs.MANIFEST, json.dumps({"pack": packs.PACK_FORMAT, "czsl-bench": __version__}))
        zipped.writestr("README.txt", _readme([record for _, record in seeds], output.name, undeclared))
        for name, content in files.items():
            if isinstance(content, Path):
                zipped.write(content, f"{inside}/{name}")
            else:
                zipped.writestr(f"{inside}/{name}", content)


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


def _readme(records: list[Record], name: str, undeclared: list[str]) -> str:
    first, pack, protocol = records[0], shlex.quote(name), records[0].settings.protocol
    lines = [f"{first.method} on {first.dataset}, {protocol.world} world, row {first.identity()}", ""]
    lines.append(
        f"Test figures in percent at k = {first.k}, over seeds {', '.join(str(each.seed) for each in records)}:"
    )
    for metric in ("auc", "hm", "seen", "unseen"):
        seeds = Seeds([record.metrics.test[f"{metric}@{first.k}"] for record in records])
        lines.append(f"  {metric:7}{seeds.mean:5.1f}" + ("" if seeds.std is None else f" ± {seeds.std:.1f}"))
    lines += [
        "",
        f"With czsl-bench {__version__} or later:",
        f"  czsl-bench table {pack}",
        f"  czsl-bench predict {pack} PHOTO.jpg",
        f"  czsl-bench reproduce {pack} --data DATASET",
        f"  czsl_bench.load({name!r}, dataset='DATASET').scores('test')",
        "",
        f"You also need the backbone {protocol.backbone}.",
        f"To train again takes the dataset, and the word vectors {' + '.join(protocol.words)}.",
        *([f"The method also reads: {', '.join(undeclared)}."] if undeclared else []),
        "The commands ask before they run source from this pack.",
    ]
    return "\n".join(lines) + "\n"
