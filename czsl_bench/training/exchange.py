"""Scores out of a run, and into a table from any other program."""

import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from czsl_bench.data import verify
from czsl_bench.data.split import Split
from czsl_bench.data.tables import tidy
from czsl_bench.errors import UserError, some
from czsl_bench.evaluation.scorefile import ScoreFile
from czsl_bench.evaluation.summary import Summary
from czsl_bench.files import require_disk
from czsl_bench.results.findings import write_result
from czsl_bench.results.layout import RunsFolder
from czsl_bench.results.records import FORMAT, Content, Marks, Record, Run, StoredProtocol, StoredSettings
from czsl_bench.training import scoring
from czsl_bench.training.feed import open_store
from czsl_bench.training.planner import BankProgress, Planner
from czsl_bench.training.restore import Finished


def export_scores(finished: Finished, part: str, output: Path, planner: Planner, show: BankProgress) -> None:
    with finished.judge(planner, show) as judge:
        split, method = judge.experiment.dataset.split, judge.learner.method
        rows, unseen = split.rows(part), split.unseen(finished.record.settings.protocol.world, part)
        codes = np.concatenate([split.seen, unseen])
        require_disk(output.parent, 2 * 4 * len(rows) * len(codes), "Writing the scores", "Choose another --output.")
        store = open_store(judge.experiment, part, judge.rank.device, judge.pool)
        images = scoring.embed_images(judge.learner, store, torch.arange(len(rows)))
        with tempfile.TemporaryFile(dir=output.parent) as scratch:  # an open world's matrix may not fit in memory
            scores = np.memmap(scratch, np.float32, "w+", shape=(len(rows), len(codes)))
            # In the blocks that the run used, so that the rounding is the same.
            for columns, side in ((scores[:, : len(split.seen)], split.seen), (scores[:, len(split.seen) :], unseen)):
                for block in scoring.score_blocks(method, images, torch.tensor(split.decode(side))):
                    columns[block.rows, block.columns] = scoring.under_option(
                        method, block, finished.record.option
                    ).cpu()
            order = np.argsort(codes)
            labels = order[np.searchsorted(codes, split.labels[rows], sorter=order)]
            seen, names = np.arange(len(codes)) < len(split.seen), split.images[rows].astype(str)
            ScoreFile(scores, np.array(split.names(codes)), seen, labels, names).save(output)


def _checked(path: Path, split: Split, part: str) -> tuple[Summary, str, bool]:
    """The file's summary, its world, and whether its rows could be put in the dataset's order."""
    file, rows = ScoreFile.load(path), split.rows(part)
    pairs = [(tidy(attr), tidy(obj)) for attr, obj in file.pairs.tolist()]
    if {pair for pair, seen in zip(pairs, file.seen, strict=True) if seen} != set(split.names(split.seen)):
        raise UserError(f"{path}: the pairs marked as seen are not this dataset's training pairs. Check the split.")
    unseen = sorted(pair for pair, seen in zip(pairs, file.seen, strict=True) if not seen)
    world = next((world for world in ("closed", "open") if unseen == split.names(split.unseen(world, part))), None)
    if world is None:
        raise UserError(
            f"{path}: the candidates are neither the training and {part} pairs, nor all pairs. Check the split."
        )
    given, wanted = [pairs[label] for label in file.labels], split.names(split.labels[rows])
    if wrong := (Counter(given) - Counter(wanted)) + (Counter(wanted) - Counter(given)):
        raise UserError(
            f"{path} has {len(given):,} images and the {part} split has {len(wanted):,}; their labels differ for "
            f"{some(' '.join(pair) for pair in sorted(wrong))}. Score exactly the {part} images."
        )
    summary = ScoreFile(file.scores, np.array(pairs), file.seen, file.labels).summary()
    attrs, objs = ({name: index for index, name in enumerate(names)} for names in (split.attrs, split.objs))
    summary.pairs[:] = [(attrs[attr], objs[obj]) for attr, obj in given]
    if file.images is None or file.images.shape != file.labels.shape:
        return summary, world, False
    theirs = list(zip(file.images.tolist(), given, strict=True))
    ours = list(zip(split.images[rows].tolist(), wanted, strict=True))
    if sorted(theirs) != sorted(ours):
        return summary, world, False
    place = {image: row for row, image in enumerate(theirs)}
    return Summary(*(array[[place[image] for image in ours]] for array in vars(summary).values())), world, True


def import_scores(
    name: str, wanted_dataset: str, files: Mapping[str, Path], seed: int, heldout_names: bool, planner: Planner
) -> Record:
    location, dataset = planner.dataset(wanted_dataset)
    (val, val_world, _), (test, world, same_rows) = (
        _checked(files[part], dataset.split, part) for part in ("val", "test")
    )
    if val_world != world:
        raise UserError(f"The val scores are of the {val_world} world, and the test scores of the {world}. Use one.")
    unknown = {"backbone": "", "backbone_precision": "", "words": [], "views": 0, "image_size": 0, "finetune": False}
    run = Run(
        format=FORMAT,
        method=name,
        dataset=dataset.name,
        seed=seed,
        seeds=1,
        method_version=0,
        built_in=False,
        settings=StoredSettings(
            protocol=StoredProtocol.model_validate({**unknown, "world": world}), train={}, method={}
        ),
        content=Content(split=dataset.fingerprint, backbone="", words="", source=""),
        k=dataset.k,
        published_split=verify.version(dataset, location.card) == "published",
        processes=0,
        marks=Marks(imported=True, heldout_names=heldout_names),
    )
    folder = RunsFolder(planner.paths.runs).seed(run, seed)
    with folder.lock():
        if folder.result.exists():
            raise UserError(f"{name} already has a seed {seed}, in {folder.path}. Give another --seed, or delete that.")
        return write_result(
            folder, run, {"val": val, "test": test}, (dataset.split.attrs, dataset.split.objs), same_rows
        )
