"""Implements `czsl-bench import`, which stores another program's scores as an experiment."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from czsl_bench.data import verify
from czsl_bench.data.duplicates import shared_with_train
from czsl_bench.data.split import NamedPair, Split
from czsl_bench.errors import UserError
from czsl_bench.evaluation.matching import MatchedScores, world_of
from czsl_bench.evaluation.metrics import metrics, top_pairs
from czsl_bench.evaluation.scorefile import ScoreFile
from czsl_bench.evaluation.summary import Summary
from czsl_bench.experiments.workspace import Workspace
from czsl_bench.files import write_atomically
from czsl_bench.records.formats import FORMAT, Content, Marks, Record, Run, StoredProtocol, StoredSettings
from czsl_bench.records.io import read_run
from czsl_bench.records.layout import RunsFolder
from czsl_bench.records.result_writer import write_result
from czsl_bench.records.scanning import scan
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.records.split_names import SPLIT_NAMES, SplitNames


def _refuse_repeat(run: Run, test: Summary, path: Path, runs: Path) -> None:
    """Refuses scores that another seed already has, because the repeat would make the error bar too small."""
    values = metrics(test)
    scores = np.sort(test.true)
    for result in scan(runs).experiments:
        if result.identity != run.identity():
            continue
        for seed, folder in result.folders.items():
            stored = result.records[seed].metrics.test
            kept = SeedFolder(folder).summary("test")
            if seed == run.seed or any(stored[key] != values[key] for key in stored.keys() & values.keys()):
                continue
            if not kept.exists() or np.array_equal(np.sort(Summary.load(kept).true), scores):
                raise UserError(
                    f"{path} has the scores of {run.method}'s seed {seed}. Give each seed a run of its own."
                )


def import_scores(
    name: str,
    wanted_dataset: str,
    files: Mapping[str, Path],
    seed: int,
    heldout_names: bool,
    workspace: Workspace,
    world: str | None = None,
    declared: Mapping[str, str] | None = None,
) -> Record:
    """Checks the val and test score `files` against the dataset, and stores them as one seed of the method `name`."""
    location, dataset = workspace.dataset(wanted_dataset)
    loaded = {split_name: ScoreFile.load(files[split_name]) for split_name in ("val", "test")}
    matched = {
        split_name: MatchedScores(str(files[split_name]), own.labelling, dataset.split, split_name)
        for split_name, own in loaded.items()
    }
    orders = {split_name: own.order() for split_name, own in matched.items()}
    world = world or world_of(matched.values(), if_in_doubt="open")
    summaries = {
        split_name: own.summary([loaded[split_name].scores], world, own.others(dataset, orders[split_name]))
        for split_name, own in matched.items()
    }
    summaries |= {
        split_name: summaries[split_name].take(order) for split_name, order in orders.items() if order is not None
    }
    unknown = {"backbone": "", "backbone_precision": "", "words": [], "views": 0, "image_size": 0, "finetune": False}
    shared = None
    with suppress(UserError):  # scores can be evaluated even if an image cannot be read
        shared = shared_with_train(dataset, workspace.paths.cache)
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
        filtered=dataset.filtered,
        published_split=verify.version(dataset, location.card) == "published",
        processes=0,
        marks=Marks(imported=True, heldout_names=heldout_names, shared_images=shared),
        declared=dict(declared or {}),
    )
    _refuse_repeat(run, summaries["test"], files["test"], workspace.paths.runs)
    folder = RunsFolder(workspace.paths.runs).seed(run, seed)
    with folder.lock():
        if folder.result.exists():
            raise UserError(f"{name} already has a seed {seed}, in {folder.path}. Give another --seed, or delete that.")
        write_atomically(folder.path / SPLIT_NAMES, SplitNames.of(dataset.split).model_dump_json())
        names = dataset.split.attrs, dataset.split.objs
        return write_result(folder, run, summaries, names, orders["test"] is not None, dataset.split)


def imported_predictions(folder: Path, split: Split) -> dict[int, NamedPair]:
    """Returns an imported seed's best pair at the val bias, for each test image by its index in `split.images`."""
    seed = SeedFolder(folder)
    record = read_run(Record, seed.result)
    best = top_pairs(Summary.load(seed.summary("test")), record.details.bias)
    if best is None or not record.details.same_rows:
        raise UserError(
            f"The scores of {record.method} were imported without their images' names, so no image can be shown. "
            "Import them again, with the array 'images'."
        )
    return {
        row: (split.attrs[attr], split.objs[obj])
        for row, (attr, obj) in zip(split.rows("test").tolist(), best.tolist(), strict=True)
    }
