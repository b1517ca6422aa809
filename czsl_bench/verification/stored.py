"""The checks that need only the stored files. None of them runs a method's code.

Each check returns a sentence that says what it has shown, or raises Failed or NotChecked.
"""

import hashlib
import zipfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from czsl_bench.data.split import group_of
from czsl_bench.errors import list_names, pluralize
from czsl_bench.evaluation import metrics
from czsl_bench.evaluation.summary import Summary
from czsl_bench.model import checkpoints
from czsl_bench.plugins.side_files import has_digest
from czsl_bench.records import pack_files
from czsl_bench.records.consistency import ROUNDING, EditedRecord, require_consistent
from czsl_bench.records.formats import Record
from czsl_bench.records.kept_source import has_recorded_code, kept_copy, side_file_places
from czsl_bench.records.layout import StoredExperiment, file_name
from czsl_bench.records.result_set import ResultSet
from czsl_bench.records.scanning import unequal_copies
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.records.split_names import SplitNames
from czsl_bench.verification.outcomes import Failed, NotChecked

SPLITS = ("val", "test")


@dataclass(frozen=True)
class Claim:
    """An experiment to verify, with the unchanged record of each seed."""

    result: ResultSet
    seeds: list[tuple[SeedFolder, Record]]

    @property
    def record(self) -> Record:
        return self.seeds[0][1]

    @property
    def experiment(self) -> StoredExperiment:
        return StoredExperiment(self.record, self.seeds[0][0].path.parent)


def stored_summaries(folder: SeedFolder) -> dict[str, Summary]:
    """Returns the score summaries that a seed's folder has, by split."""
    return {split: Summary.load(folder.summary(split)) for split in SPLITS if folder.summary(split).exists()}


def checksums(pack: Path, manifest: pack_files.Manifest) -> str:
    """Checks that the pack's files are exactly those that its manifest lists."""
    if not manifest.files:
        raise NotChecked("The pack lacks a list of its files' checksums, as all packs from before 0.3.0 do.")
    found = {}
    with zipfile.ZipFile(pack) as zipped:
        for entry in zipped.infolist():
            if not entry.is_dir() and entry.filename != pack_files.MANIFEST:
                with zipped.open(entry) as file:
                    found[entry.filename] = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
    differences = {
        "removed": manifest.files.keys() - found.keys(),
        "added": found.keys() - manifest.files.keys(),
        "changed": {name for name in found.keys() & manifest.files.keys() if found[name] != manifest.files[name]},
    }
    if said := [f"{kind}: {list_names(sorted(names), 3)}" for kind, names in differences.items() if names]:
        raise Failed(f"The files differ from those that were packed ({'; '.join(said)}).")
    return f"All {len(found):,} files are as they were packed."


def readable(problems: list[str], claims: list[Claim], expected: Collection[str]) -> str:
    """Checks that the scan had no `problems`, and that it found the `expected` ids, which the pack lists."""
    if problems:
        raise Failed(problems[0].removesuffix(" It is left out."))
    if absent := set(expected) - {claim.result.identity for claim in claims}:
        raise Failed(f"The pack lists the experiment {list_names(sorted(absent))}, but no record has that id.")
    if not claims:
        raise Failed("There is no finished seed.")
    return f"The records of {pluralize(len(claims), 'experiment')} can be read."


def identity(claim: Claim) -> str:
    """Checks that each record gives the id in its folder's name."""
    expected = f"{file_name(claim.record.method)}-{claim.result.identity}"
    for folder, record in claim.seeds:
        if folder.path.parent.name != expected:
            raise Failed(
                f"The record of seed {record.seed} gives {expected}, but it is stored as {folder.path.parent.name}."
            )
    return "The id follows from the settings and digests in each record."


def seeds(claim: Claim, finished: Collection[int]) -> str:
    """Checks that no seed was left out. `finished` are the seeds that the pack lists as finished."""
    result = claim.result
    for folder, record in claim.seeds:
        if folder.path.name != f"seed-{record.seed}":
            raise Failed(f"The folder {folder.path.name} holds the record of seed {record.seed}.")
    if repeated := next(unequal_copies([result]), None):
        raise Failed(repeated.removesuffix(" It is left out."))
    if absent := sorted({*result.missing, *result.failed, *finished} - result.records.keys()):
        raise Failed(f"These seeds were run or asked for, but have no result here: {list_names(absent)}.")
    return f"All seeds that were asked for are here: {list_names(result.records)}."


def metrics_follow(claim: Claim) -> str:
    """Checks that every stated metric follows from the stored per-image scores."""
    unsupported: dict[str, None] = {}
    for folder, record in claim.seeds:
        summaries = stored_summaries(folder)
        if absent := sorted({"test", *record.scores} - summaries.keys()):
            raise Failed(f"Seed {record.seed} lacks its per-image {absent[0]} scores, so nothing supports its metrics.")
        try:
            require_consistent(record, folder)
        except EditedRecord as error:
            raise Failed(error.finding[0].upper() + error.finding[1:]) from None
        for split, summary in summaries.items():
            if record.scores.get(split, summary.digest()) != summary.digest():
                raise Failed(f"The {split} scores of seed {record.seed} are not those that its record was made from.")
        unsupported |= dict.fromkeys(_other_numbers(folder, record, summaries))
    if unsupported:
        raise NotChecked(
            f"The metrics agree with the scores that are here. These are lacking: {list_names(unsupported)}."
        )
    if claim.record.without_adaptation:
        return "Every metric with adaptation follows from the stored scores. Those without it are checked by --data."
    return "Every metric follows from the stored per-image scores."


def _other_numbers(folder: SeedFolder, record: Record, summaries: dict[str, Summary]) -> Iterator[str]:
    """Checks the numbers that `require_consistent` skips, and yields the name of each missing input."""
    judged = {split: summary.judged(record.filtered) for split, summary in summaries.items()}
    curve = metrics.Thresholds.of(judged["test"], record.k).curve()
    points = np.stack([curve.unseen, curve.seen], axis=1)
    if len(points) != len(record.details.curve) or abs(points - record.details.curve).max() > ROUNDING:
        raise Failed(f"The test curve of seed {record.seed} does not follow from its scores.")
    if "val" not in summaries:
        yield "the val scores"
    elif not np.isclose(metrics.balancing_bias(judged["val"], record.k), record.details.bias, rtol=1e-9, atol=0):
        raise Failed(f"The bias of seed {record.seed} is not the one that its val scores choose.")
    for split, summary in summaries.items():
        stated = getattr(record.metrics, split)
        computed = metrics.metrics(summary)
        if stated.keys() & metrics.GROUP_METRICS.keys():
            if names := SplitNames.stored_in(folder):
                # An image whose pair is no candidate has no score for it, and belongs to no group.
                groups = np.where(np.isfinite(summary.true), group_of(summary.pairs, np.array(names.seen)), -1)
                computed |= metrics.group_accuracies(judged[split], groups)
            else:
                yield "the training pairs, which the accuracies on new words need"
                stated = {key: value for key, value in stated.items() if key not in metrics.GROUP_METRICS}
        for key, value in stated.items():
            if key not in computed or abs(value - computed[key]) > ROUNDING:
                raise Failed(f"The {split} {key} of seed {record.seed} does not follow from its scores.")


def epoch(claim: Claim) -> str:
    """Checks that each seed reports its best epoch on val."""
    if claim.record.marks.imported or claim.record.marks.trained_elsewhere:
        raise NotChecked("The model was trained by another program, so nothing shows how its checkpoint was chosen.")
    if claim.record.marks.rescored:
        return "The experiment scores the checkpoints that its parent chose."
    if not claim.record.marks.trained or claim.record.settings.train.get("epochs") == 0:
        if any(record.parameters and record.settings.train.get("epochs") for _, record in claim.seeds):
            raise Failed("The record says that nothing was trained, but it has trained parameters and epochs.")
        return "Nothing was trained, so there was no epoch to choose."
    for _, record in claim.seeds:
        _require_best_epoch(record)
    return "Each seed's checkpoint is that of its best epoch on val."


def _require_best_epoch(record: Record) -> None:
    epochs = 1 if record.parameters == 0 else record.settings.train.get("epochs")
    aucs = {entry.epoch: entry.val_auc for entry in record.val_curve if entry.val_auc is not None}
    is_in_order = [entry.epoch for entry in record.val_curve] == list(range(1, len(record.val_curve) + 1))
    if not is_in_order or len(record.val_curve) != epochs or epochs not in aucs:
        raise Failed(f"The val curve of seed {record.seed} does not cover its {epochs} epochs.")
    best = max(aucs, key=aucs.__getitem__)
    if record.epoch != best:
        raise Failed(f"Seed {record.seed} reports epoch {record.epoch}, but epoch {best} was best on val.")
    reported = record.metrics.val.get(record.auc_key, 0)
    # A test-time option is chosen on val after training, so it can only raise the AUC. Adaptation can also lower it.
    plain = record.without_adaptation.get("val", {}).get(record.auc_key, reported)
    may_gain = record.option is not None or bool(record.without_adaptation)
    if abs(plain - aucs[best]) > metrics.val_tolerance(aucs[best]) and not (may_gain and plain > aucs[best]):
        raise Failed(f"Seed {record.seed} has a val AUC of {plain:.2f}, but its epoch {best} had {aucs[best]:.2f}.")


def weights(claim: Claim) -> str:
    """Checks that each seed's weights have the digest that its record names."""
    if claim.record.marks.imported:
        raise NotChecked("The scores were imported, so there are no weights.")
    present = [(folder, record) for folder, record in claim.seeds if folder.model.exists()]
    for folder, record in present:
        groups, _ = checkpoints.load(folder.model)
        if record.weights and checkpoints.weights_digest(groups.get("weights", {})) != record.weights:
            raise Failed(f"The weights of seed {record.seed} are not those that its record names.")
    if len(present) < len(claim.seeds):
        absent = [record.seed for folder, record in claim.seeds if not folder.model.exists()]
        raise NotChecked(f"The weights of these seeds are not here: {list_names(absent)}.")
    if not all(record.weights for _, record in present):
        raise NotChecked("The weights are undamaged, but records from before 0.3.0 lack their digest.")
    return "Each seed's weights have the digest that its record names."


def source(claim: Claim) -> str:
    """Checks that the method's source and side files have the digests that the records name."""
    record = claim.record
    experiment = claim.experiment
    if record.marks.imported:
        raise NotChecked("The scores were imported, so there is no source.")
    for name, wanted in record.content.files.items():
        packed = experiment.folder / pack_files.FILES / wanted / Path(name).name
        if packed.exists() and not has_digest(packed, wanted):
            raise Failed(f"The side file {name} is not the one that the record names.")
    root = experiment.folder
    if not record.built_in:
        if (plugin := kept_copy(experiment)) is None:
            raise NotChecked("There is no copy of the method's source.")
        root = plugin.snapshot.root
        for _, own in claim.seeds:
            # The id holds `source`. Only an id from an earlier format may hold another digest than `code`.
            is_in_id = own.former_choices is not None or own.marks.rescored or own.content.source == own.content.code
            if not is_in_id or not has_recorded_code(plugin, StoredExperiment(own, experiment.folder)):
                raise Failed(f"The source is not the code that the record of seed {own.seed} names.")
    if lost := side_file_places(experiment, root)[1]:
        raise NotChecked(f"The code is as recorded, but these side files are not here: {list_names(lost)}.")
    if undeclared := sorted({name for _, own in claim.seeds for name in own.reads}):
        raise NotChecked(
            f"The code is as recorded, but it also read files that it did not declare: {list_names(undeclared)}."
        )
    if record.built_in:
        return f"The method is the built-in method {record.method}, version {record.method_version}."
    return "The source has the digest that the id holds."


def parent(claim: Claim, found: ResultSet | None) -> str:
    """Checks that a derived experiment used the weights of its parent, which is `found`."""
    if found is None:
        raise NotChecked("The experiment whose weights it used is not here.")
    compared = True
    for _, record in claim.seeds:
        # A parent that has nothing to train has one seed, from which all seeds start.
        own = found.records.get(record.seed if found.marks.trained else 0)
        if own is None:
            raise NotChecked(f"The parent {found.identity} has no seed {record.seed} here.")
        if record.marks.rescored and record.epoch != own.epoch:
            raise Failed(f"Seed {record.seed} reports epoch {record.epoch}, but its parent chose epoch {own.epoch}.")
        used = {record.parent_weights}
        if record.marks.rescored:
            used.add(record.weights)
        if not (record.parent_weights and own.weights):
            compared = False
        elif used != {own.weights}:
            raise Failed(f"Seed {record.seed} used other weights than its parent {found.identity} has.")
    if not compared:
        raise NotChecked(
            f"The parent {found.identity} is here, but records from before 0.3.0 lack the weights' digest."
        )
    return f"Each seed used the weights of its parent {found.identity}."
