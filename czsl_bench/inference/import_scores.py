"""`import`: another program's scores, as a row of the table."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from czsl_bench.data import verify
from czsl_bench.data.csv_files import tidy
from czsl_bench.data.dataset import Dataset
from czsl_bench.data.split import NamedPair, Split
from czsl_bench.data.twins import shared_with_train
from czsl_bench.errors import UserError, some
from czsl_bench.evaluation.metrics import metrics
from czsl_bench.evaluation.scorefile import ScoreFile, never_first
from czsl_bench.evaluation.summary import Summary
from czsl_bench.experiments.workspace import Workspace
from czsl_bench.records.formats import FORMAT, RESULT, Content, Marks, Record, Run, StoredProtocol, StoredSettings
from czsl_bench.records.io import read_run
from czsl_bench.records.layout import RunsFolder
from czsl_bench.records.results import write_result
from czsl_bench.records.row_files import rows_under
from czsl_bench.records.seed_folder import SeedFolder

log = logging.getLogger(__name__)


class _Scores:
    """A score file, as the scores of one part of a dataset."""

    def __init__(self, path: Path, split: Split, part: str) -> None:
        self.path, self.split, self.part, self.file = path, split, part, ScoreFile.load(path)
        pairs = [(tidy(attr), tidy(obj)) for attr, obj in self.file.pairs.tolist()]
        self.columns = {pair: column for column, pair in enumerate(pairs)}
        if twice := [pair for column, pair in enumerate(pairs) if self.columns[pair] != column]:
            raise UserError(f"{path} lists {_named(twice)} in two spellings. Give each candidate one column.")
        if {pair for pair, seen in zip(pairs, self.file.seen, strict=True) if seen} != set(split.names(split.seen)):
            raise UserError(f"{path}: the pairs marked as seen are not this dataset's training pairs. Check the split.")
        self.given, self.wanted = (
            [pairs[label] for label in self.file.labels],
            split.names(split.labels[split.rows(part)]),
        )
        given, wanted = Counter(self.given), Counter(self.wanted)
        if wrong := (given - wanted) + (wanted - given):
            raise UserError(
                f"{path} has {len(self.given):,} images and the {part} split has {len(self.wanted):,}; their labels "
                f"differ for {_named(wrong)}. Score exactly the {part} images."
            )

    def lacks(self, world: str) -> list[NamedPair]:
        return [pair for pair in self.split.names(self.split.unseen(world, self.part)) if pair not in self.columns]

    def summary(self, world: str, others: np.ndarray | None) -> Summary:
        """Over the candidates of this world. The file's other columns play no part. `others` is for its rows."""
        if absent := self.lacks(world):
            raise UserError(
                f"{self.path} has no scores for {_named(absent)}, which the {world} world has among the {self.part} "
                "candidates. Score those pairs too."
            )
        file, split = self.file, self.split
        candidates = np.concatenate([split.seen, split.unseen(world, self.part)])
        codes = np.union1d(candidates, split.labels[split.rows(self.part)])
        columns = np.array([self.columns[pair] for pair in split.names(codes)])
        codes, columns = codes[columns.argsort()], np.sort(columns)
        scores = file.scores[:, columns] if len(columns) < len(file.pairs) else file.scores
        if len(codes) > len(candidates):  # some true pairs are no candidates
            scores = np.where(np.isin(codes, candidates), scores, never_first(scores))
        labels = np.searchsorted(columns, file.labels)
        return ScoreFile(scores, file.pairs[columns], file.seen[columns], labels).summary(split.decode(codes), others)

    def others(self, dataset: Dataset, order: np.ndarray | None) -> np.ndarray | None:
        """The other true pairs of the file's rows. They are the dataset's, which the file must tell or agree with."""
        if not dataset.has_other_pairs:
            return None
        ours = dataset.other_indices(self.part)
        if order is not None:
            return ours[np.argsort(order)]
        if self.file.also is None and (ours >= 0).any():
            if not dataset.filtered:
                return None
            raise UserError(
                f"Images of {dataset.name} have several true attributes, so {self.path} needs 'images' or 'also'."
            )
        attrs, objs = ({name: at for at, name in enumerate(names)} for names in (self.split.attrs, self.split.objs))
        indices = np.array([[attrs.get(attr, -1), objs.get(obj, -1)] for attr, obj in self.columns] + [[-1, -1]])
        columns = self.file.other_columns() if self.file.also is not None else None
        theirs = ours if columns is None else indices[columns]

        listed = set(map(tuple, indices.tolist()))

        def described(pairs: list[NamedPair], others: np.ndarray) -> Counter[object]:
            return Counter(
                (pair, frozenset(listed.intersection(map(tuple, own))) - {(-1, -1)})
                for pair, own in zip(pairs, others.tolist(), strict=True)
            )

        if described(self.given, theirs) != described(self.wanted, ours):
            raise UserError(
                f"{self.path}: 'also' does not give the other true pairs that {dataset.name} has. Correct it."
            )
        return np.where((theirs < 0).any(2, keepdims=True), -1, theirs)

    def order(self) -> np.ndarray | None:
        """The file's row for each image of the part. None if it does not name the dataset's images."""
        if self.file.images is None:
            return None
        if self.file.images.shape != self.file.labels.shape:
            raise UserError(f"{self.path}: 'images' does not have one name for each label. Correct it or leave it out.")
        theirs, every = _paths(self.file.images), _paths(self.split.images)
        ours = [every[row] for row in self.split.rows(self.part)]
        # Programs give the names from other folders than ours, so they are compared by as much as they share.
        for depth in range(min(max(map(len, theirs)), max(map(len, ours))), 0, -1):
            if {path[-depth:] for path in every}.isdisjoint(path[-depth:] for path in theirs):
                continue
            given = [(path[-depth:], pair) for path, pair in zip(theirs, self.given, strict=True)]
            wanted = [(path[-depth:], pair) for path, pair in zip(ours, self.wanted, strict=True)]
            if wrong := Counter(given) - Counter(wanted):
                examples = some((f"{'/'.join(path)} as {' '.join(pair)}" for path, pair in wrong), 3)
                raise UserError(
                    f"{self.path}: 'labels' and 'images' contradict the {self.part} split, which does not have "
                    f"{examples}. Check that scores, labels and images are in one order."
                )
            order = np.empty(len(ours), dtype=int)
            order[sorted(range(len(ours)), key=wanted.__getitem__)] = sorted(range(len(ours)), key=given.__getitem__)
            return order
        log.warning(f"{self.path}: 'images' names none of the dataset's files, so it cannot be checked or paired.")
        return None


def _named(pairs: Iterable[NamedPair]) -> str:
    return some(" ".join(pair) for pair in sorted(pairs))


def _paths(names: np.ndarray) -> list[tuple[str, ...]]:
    return [tuple(name.replace("\\", "/").split("/")) for name in names.tolist()]


def _world(val: _Scores, test: _Scores) -> str:
    if val.lacks("open") or test.lacks("open"):
        return "closed"
    log.info("The files score every pair, so they are judged in the open world. --world closed gives the other.")
    return "open"


def _refuse_repeat(run: Run, test: Summary, path: Path, runs: Path) -> None:
    """Seeds that are one run would give an error bar of nothing."""
    figures, scores = metrics(test), np.sort(test.true)
    for row in rows_under(runs, []):
        for seed, file in row.seed_files(RESULT).items() if row.identity == run.identity() else ():
            kept = SeedFolder(file.parent).summary("test")
            if seed == run.seed or not figures.items() <= read_run(Record, file).metrics.test.items():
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
) -> Record:
    location, dataset = workspace.dataset(wanted_dataset)
    scores = {part: _Scores(files[part], dataset.split, part) for part in ("val", "test")}
    orders, world = {part: each.order() for part, each in scores.items()}, world or _world(**scores)
    summaries = {part: each.summary(world, each.others(dataset, orders[part])) for part, each in scores.items()}
    summaries |= {part: summaries[part].take(order) for part, order in orders.items() if order is not None}
    unknown = {"backbone": "", "backbone_precision": "", "words": [], "views": 0, "image_size": 0, "finetune": False}
    shared = None
    with suppress(UserError):  # scores can be judged although an image cannot be read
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
    )
    _refuse_repeat(run, summaries["test"], files["test"], workspace.paths.runs)
    folder = RunsFolder(workspace.paths.runs).seed(run, seed)
    with folder.lock():
        if folder.result.exists():
            raise UserError(f"{name} already has a seed {seed}, in {folder.path}. Give another --seed, or delete that.")
        names = dataset.split.attrs, dataset.split.objs
        return write_result(folder, run, summaries, names, orders["test"] is not None, dataset.split)
