"""Builds the tables of `table --by`: the test accuracy at the val bias, by attribute, object or attribute frequency."""

from typing import NamedTuple

import numpy as np

from czsl_bench.errors import UserError, printable
from czsl_bench.evaluation.metrics import right_at
from czsl_bench.evaluation.statistics import Seeds
from czsl_bench.evaluation.summary import Summary
from czsl_bench.records.result_set import ResultSet
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.records.split_names import SplitNames
from czsl_bench.reporting.layout.notes import Place, on_marks
from czsl_bench.reporting.leaderboard import Leaderboard, Ranking
from czsl_bench.reporting.marks import signs
from czsl_bench.reporting.tables import Block, Cell, Heading, Line, Style, Table

CORNERS = {"attr": "Attribute", "obj": "Object", "frequency": "Attributes"}
_THIRDS = ["head", "middle", "tail"]


class _Groups(NamedTuple):
    names: list[str]
    pair_column: int  # 0 groups the images by attribute, and 1 by object
    group_of_word: np.ndarray


def breakdowns(board: Leaderboard, by: str, style: Style) -> list[Table]:
    """Returns one breakdown table for each ranking that has a finished seed."""
    rankings = [ranking for ranking in board.rankings if any(result.records for result in ranking.results)]
    return [_table(board, ranking, by, style) for ranking in rankings]


def _groups(board: Leaderboard, ranking: Ranking, by: str) -> _Groups:
    """Groups the attributes or objects. Their names and counts come from any seed on the same split."""
    split = ranking.run.content.split
    results = [*ranking.results, *(result for result in board.scanned if result.run.content.split == split)]
    stored = (SplitNames.stored_in(SeedFolder(folder)) for result in results for folder in result.folders.values())
    if not (names := next(filter(None, stored), None)):
        if ranking.run.marks.imported:
            raise UserError(
                f"--by needs the attributes and objects of {ranking.dataset}, which scores imported before 0.3.0 do "
                f"not store. Import them again, or train one seed of any method on {ranking.dataset}."
            )
        raise UserError(
            f"--by needs the attributes and objects of {ranking.dataset}, and reads them from a model. "
            "Copy a seed's model.safetensors beside its record, or train one seed."
        )
    if by != "frequency":
        words = names.objs if by == "obj" else names.attrs
        return _Groups(words, int(by == "obj"), np.arange(len(words)))
    images = np.bincount([attr for attr, _ in names.seen], names.seen_counts, len(names.attrs))
    return _Groups(_THIRDS, 0, thirds(images))


def thirds(images: np.ndarray) -> np.ndarray:
    """Returns each attribute's third (0, 1 or 2) by its number of training images, with the most common in third 0.

    Equally common attributes stay together.
    """
    ordered = np.sort(-images)
    first, after_last = (np.searchsorted(ordered, -images, side) for side in ("left", "right"))
    middle_place = (first + after_last - 1) / 2
    return np.asarray(3 * middle_place // len(images), dtype=int)


def _accuracies(result: ResultSet, groups: _Groups) -> tuple[np.ndarray, np.ndarray]:
    """Returns the accuracies, [seeds, groups + 1], and each group's number of images. The last group is all images."""
    found = []
    for seed, folder in result.folders.items():
        record = result.records[seed]
        test = Summary.load(SeedFolder(folder).summary("test")).judged(record.filtered)
        group = groups.group_of_word[test.pairs[:, groups.pair_column]]
        correct = right_at(test, record.k, record.details.bias)
        images = np.append(np.bincount(group, minlength=len(groups.names)), len(group))
        hits = np.append(np.bincount(group, correct, len(groups.names)), correct.sum())
        found.append(100 * hits / images.clip(min=1))
    return np.array(found), images


def _table(board: Leaderboard, ranking: Ranking, by: str, style: Style) -> Table:
    groups = _groups(board, ranking, by)
    k = ranking.run.k
    names = {result: board.name(result) for result in ranking.results if result.records}
    accuracies, (images, *_) = zip(*(_accuracies(result, groups) for result in names), strict=True)
    lines = []
    for at, name in enumerate([*groups.names, "All"]):
        seeds = [Seeds(own[:, at].tolist()) for own in accuracies]
        cells = [Cell(f"{each.mean:.1f}", each.mean, each.std if style.std else None) for each in seeds]
        if images[at]:
            lines.append(Line(by, printable(name), "", [Cell(str(images[at]), int(images[at])), *cells]))
    headings = [Heading("images", "Images")]
    for result, name in names.items():
        headings.append(
            Heading(f"{name}/accuracy@{k}", printable(f"{board.display_name(result)} {signs([result])}".strip()))
        )
    notes = [f"Cells give the percent of test images whose pair is in the top {k}, at the bias that val chose."]
    if by == "frequency":
        notes.append("Head, middle and tail are thirds of the attributes, from the most training images to the fewest.")
    notes += on_marks(
        {result: Place(board.family(result), board.display_name(result), "", ranking.dataset) for result in names}
    )
    protocol = printable(ranking.description())
    body = [Block("", protocol, lines)]
    return Table(printable(ranking.dataset), protocol, headings, body, list(map(printable, notes)), CORNERS[by])
