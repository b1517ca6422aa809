"""`table --by`: test accuracy at the val bias, for each attribute, each object, or by how common the attribute is."""

import json
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import safetensors

from czsl_bench.errors import UserError, printable
from czsl_bench.evaluation.metrics import right_at
from czsl_bench.evaluation.statistics import Seeds
from czsl_bench.evaluation.summary import Summary
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.reporting.layout.notes import Place, on_rows, signs
from czsl_bench.reporting.leaderboard import Leaderboard, Ranking
from czsl_bench.reporting.rows import Row
from czsl_bench.reporting.tables import Block, Cell, Heading, Line, Style, Table

CORNERS = {"attr": "Attribute", "obj": "Object", "frequency": "Attributes"}
_THIRDS = ["head", "middle", "tail"]


class _Groups(NamedTuple):
    names: list[str]
    side: int  # of a pair
    of_word: np.ndarray


def breakdowns(board: Leaderboard, by: str, style: Style) -> list[Table]:
    return [_table(ranking, _groups(board, ranking, by), by, style) for ranking in board.rankings if _finished(ranking)]


def _finished(ranking: Ranking) -> list[Row]:
    return [row for row in ranking.rows if row.records]


def _groups(board: Leaderboard, ranking: Ranking, by: str) -> _Groups:
    """From any model of the same split. Only its small arrays are read."""
    rows = [*ranking.rows, *(row for row in board.rows if row.run.content.split == ranking.run.content.split)]
    models = (SeedFolder(folder).model for row in rows for folder in row.folders.values())
    if not (path := next((model for model in models if model.exists()), None)):
        raise UserError(f"No run on {ranking.dataset} has its model here, which holds the names. Train or copy one.")
    try:
        with safetensors.safe_open(path, "np") as file:
            notes = json.loads(file.metadata()["notes"])
            seen, counts = file.get_tensor("vocabulary/seen"), file.get_tensor("vocabulary/seen_counts")
    except (safetensors.SafetensorError, KeyError, ValueError):
        raise UserError(f"{path} is damaged.") from None
    if by != "frequency":
        return _Groups(names := notes[f"{by}s"], int(by == "obj"), np.arange(len(names)))
    images = np.bincount(seen[:, 0], counts, len(notes["attrs"]))
    return _Groups(_THIRDS, 0, 3 * np.argsort(np.argsort(-images, kind="stable")) // len(images))


def _accuracies(row: Row, groups: _Groups) -> tuple[np.ndarray, np.ndarray]:
    """[seeds, groups + 1] and the images of each; the last is all of them."""
    found = []
    for seed, record in row.records.items():
        test = Summary.load(SeedFolder(row.folders[seed]).summary("test")).judged(record.filtered)
        group, right = groups.of_word[test.pairs[:, groups.side]], right_at(test, record.k, record.details.bias)
        images = np.append(np.bincount(group, minlength=len(groups.names)), len(group))
        found.append(100 * np.append(np.bincount(group, right, len(groups.names)), right.sum()) / images.clip(min=1))
    return np.array(found), images


def _table(ranking: Ranking, groups: _Groups, by: str, style: Style) -> Table:
    rows, k = _finished(ranking), ranking.run.k
    accuracies, (images, *_) = zip(*(_accuracies(row, groups) for row in rows), strict=True)
    lines = []
    for at, name in enumerate([*groups.names, "All"]):
        seeds = [Seeds(own[:, at].tolist()) for own in accuracies]
        cells = [Cell(f"{each.mean:.1f}", each.mean, each.std if style.std else None) for each in seeds]
        lines += [Line(by, printable(name), "", [Cell(str(images[at]), int(images[at])), *cells])] if images[at] else []
    headings = [Heading(f"{row.name}/accuracy@{k}", printable(f"{row.name} {signs([row])}".strip())) for row in rows]
    notes = [f"Percent of test images whose pair is in the top {k}, under the bias that had the best HM on val."]
    if by == "frequency":
        notes.append("Head, middle and tail: thirds of the attributes, from the most training images to the fewest.")
    places = {row: Place(printable(row.name), "", ranking.dataset) for row in rows}
    notes += on_rows(places, replace(style, highlight="none"))
    protocol = printable(ranking.protocol())
    return Table(
        printable(ranking.dataset),
        protocol,
        [Heading("images", "Images"), *headings],
        [Block("", protocol, lines)],
        notes,
        CORNERS[by],
    )
