"""Implements `czsl-bench pack`, which writes finished experiments into one file without images or local paths."""

import hashlib
import json
import logging
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from czsl_bench.data.images import OTHER_FORMATS, SUFFIXES
from czsl_bench.errors import UserError, list_names, printable
from czsl_bench.files import replacing
from czsl_bench.plugins import registry
from czsl_bench.records import pack_files
from czsl_bench.records.consistency import require_consistent
from czsl_bench.records.formats import Record
from czsl_bench.records.kept_source import has_recorded_code, side_file_places, source_of
from czsl_bench.records.layout import ORIGIN, Origin, StoredExperiment, file_name
from czsl_bench.records.result_set import ResultSet, title
from czsl_bench.records.run_argument import Selection
from czsl_bench.records.scanning import scan
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.records.split_names import SPLIT_NAMES, SplitNames
from czsl_bench.version import __version__

log = logging.getLogger(__name__)
Content = Path | bytes
# Matches a word that starts with the root folder, the home folder or a drive.
_ABSOLUTE_PATH = re.compile(r"(?:^|[\s=,;:'\"])(?:/[^/\s]+/|~\w*/|[A-Za-z]:(?:\\|/(?!/))|\\\\\w)|file://")


@dataclass(frozen=True)
class PackedExperiment:
    """An experiment to write into a pack."""

    results: list[ResultSet]  # the packed seeds as a table shows them: one result, unless some may not be averaged
    seeds: list[tuple[SeedFolder, Record]]
    finished: list[int]  # all its finished seeds, including those that are not packed
    is_parent: bool = False  # it is packed only because another experiment derives from it

    @classmethod
    def of(cls, selection: Selection, is_parent: bool = False) -> "PackedExperiment":
        seeds = [(SeedFolder(file.parent), record) for file, record in selection.finished()]
        results = selection.results()
        outdated = {seed for result in results if result.marks.outdated for seed in result.records}
        if stale := [record.seed for _, record in seeds if record.seed in outdated and not record.marks.outdated]:
            raise UserError(
                f"Seed {list_names(stale)} comes from weights that its parent no longer has. Run it again first."
            )
        return cls(results, seeds, sorted(selection.result.records), is_parent)

    @property
    def identity(self) -> str:
        return self.seeds[0][1].identity()


def with_parents(selections: Sequence[Selection]) -> list[PackedExperiment]:
    """Returns each selected experiment once, followed by the experiments that they derive from."""
    packed = {selection.result.identity: PackedExperiment.of(selection) for selection in selections}
    waiting = list(selections)
    while waiting:
        child = waiting.pop(0)
        if not child.result.run.is_derived:
            continue
        if (parent := find_parent(child.result, child.others)) is None:
            log.warning(f"The parent of {title(child.result.run)} is not here, so the pack lacks it.")
        elif parent.identity not in packed:
            others = [result for result in child.others if result.identity != parent.identity]
            waiting.append(Selection(parent, None, others=others))
            packed[parent.identity] = PackedExperiment.of(waiting[-1], is_parent=True)
    return list(packed.values())


def find_parent(child: ResultSet, others: Sequence[ResultSet]) -> ResultSet | None:
    """Returns the child's parent, from `others` or else from the folders beside the child's. None if it is absent."""
    for results in (others, scan(next(iter(child.folders.values())).parents[1]).experiments):
        # A record of an earlier format gets its parent's id only from a scan that includes both.
        runs = (result.run for result in (child, *results) if result.identity == child.identity)
        wanted = next((run.parent.id for run in runs if run.parent), None)
        if parent := next((result for result in results if result.identity == wanted and result.records), None):
            return parent
    return None


def write_pack(
    experiments: Sequence[PackedExperiment], method_file: str | None, output: Path, readme: str, weights: bool
) -> None:
    """Writes the experiments into the zip file `output`. Their models are included only if `weights` is true."""
    if output.suffix.lower() != ".zip":
        raise UserError(f"A pack is a zip file. End {output} with .zip.")
    files: dict[str, Content] = {}
    for experiment in experiments:
        first = experiment.seeds[0][1]
        inside = f"{file_name(first.dataset)}/{file_name(first.method)}-{experiment.identity}"
        own = _files_of(experiment.seeds, None if experiment.is_parent else method_file, weights)
        files |= {f"{inside}/{name}": content for name, content in own.items()}
    records = [record for experiment in experiments for _, record in experiment.seeds]
    if undeclared := sorted({name for record in records for name in record.reads}):
        log.warning(f"The pack lacks {list_names(undeclared)}, which the method reads but does not declare.")
        readme += printable(f"The method also reads these files, which the pack lacks: {', '.join(undeclared)}.") + "\n"
    files = {"README.txt": readme.encode(), **files}
    total = sum(each.stat().st_size if isinstance(each, Path) else len(each) for each in files.values())
    pack_files.require_size(output, len(files), total)
    manifest = {
        "pack": pack_files.PACK_FORMAT,
        "czsl-bench": __version__,
        "choices": {
            each.identity: {"val_rank": each.results[0].val_rank, "alternatives": each.results[0].alternatives}
            for each in experiments
        },
        "seeds": {each.identity: each.finished for each in experiments},
        "parents": [each.identity for each in experiments if each.is_parent],
        "weights": weights,
        "files": {name: _sha256(content) for name, content in files.items()},
    }
    compression = zipfile.ZIP_STORED if weights else zipfile.ZIP_DEFLATED  # weights hardly shrink
    with replacing(output) as scratch, zipfile.ZipFile(scratch, "w", compression, strict_timestamps=False) as zipped:
        zipped.writestr(pack_files.MANIFEST, json.dumps(manifest))
        for name, content in files.items():
            if isinstance(content, Path):
                zipped.write(content, name)
            else:
                zipped.writestr(name, content)


def _sha256(content: Content) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _files_of(seeds: list[tuple[SeedFolder, Record]], method_file: str | None, weights: bool) -> dict[str, Content]:
    """Returns one experiment's files, by their paths in its folder."""
    first = seeds[0][1]
    _require_packable(seeds, weights)
    stored = StoredExperiment(first, seeds[0][0].path.parent)
    origin = Origin(
        first.dataset, first.method, first.settings.protocol.backbone, (), Origin.of(first, stored.folder).target
    )
    files: dict[str, Content] = {ORIGIN: json.dumps(asdict(origin), indent=1).encode()}
    for folder, record in seeds:
        paths = [folder.result, folder.summary("val"), folder.summary("test")]
        if weights and not first.marks.imported:
            paths.append(folder.model)
        elif names := SplitNames.stored_in(folder):
            files[f"seed-{record.seed}/{SPLIT_NAMES}"] = names.model_dump_json().encode()
        files |= {f"seed-{record.seed}/{path.name}": path for path in paths if path.exists()}
    if not first.marks.imported:
        files |= dict(_source_and_files(stored, method_file, weights))
    if images := [name for name in files if name.lower().endswith((*SUFFIXES, *OTHER_FORMATS))]:
        raise UserError(f"A pack holds no image, and the method has {list_names(images, 3)} among its files.")
    return files


def _require_packable(seeds: list[tuple[SeedFolder, Record]], weights: bool) -> None:
    for folder, record in seeds:
        if weights and not record.marks.imported and not folder.model.exists():
            raise UserError(
                f"Seed {record.seed} has no {folder.model.name} in {folder.path}, and a pack holds each seed's model. "
                "Copy it from where the seed was trained, or give --no-weights."
            )
        require_consistent(record, folder)
        if path := next(filter(_is_path, record.declared.values()), None):
            raise UserError(f"{record.method} declares a path of this machine ({path}). Import it again without that.")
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


def _source_and_files(
    stored: StoredExperiment, method_file: str | None, weights: bool
) -> Iterator[tuple[str, Content]]:
    """Yields the method's source and side files, without running them.

    Side files may be large checkpoints, so they are included only with the weights.
    """
    plugin = source_of(stored, method_file)
    if not has_recorded_code(plugin, stored):
        raise UserError(f"{plugin.home} is not the code that this run had. Give the run's own source to --method-file.")
    if not plugin.built_in:
        kept = plugin.kept_in(Path())
        for name, content in plugin.snapshot.contents.items():
            yield (kept / name if plugin.snapshot.is_folder else kept).as_posix(), content
        with suppress(UserError):
            if card := registry.method_card_file(
                registry.method_entries(Origin.of(stored.run, stored.folder).method)[-1]
            ):
                yield card.name, card
    places, lost = side_file_places(stored, plugin.snapshot.root)
    if lost and weights:
        raise UserError(
            f"{stored.run.method} needs {list_names(lost)} as the run had it. Put the unchanged file in the "
            "working folder."
        )
    side_files = stored.run.content.files if weights else {}
    declared = {digest: (Path(places[name]).expanduser(), Path(name).name) for name, digest in side_files.items()}
    if (code := stored.run.content.augment) and (
        transform := next((stored.folder / pack_files.FILES / code).glob("*.py"), None)
    ):
        declared[code] = transform, transform.name
    for digest, (path, name) in declared.items():
        for file in filter(Path.is_file, [path, *sorted(path.rglob("*"), key=Path.as_posix)]):
            yield Path(pack_files.FILES, digest, name, file.relative_to(path)).as_posix(), file
