"""Draws the figures of `inspect` and of a paper: those of one model, or several models' answers side by side."""

import itertools
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from czsl_bench.data.split import Split
from czsl_bench.errors import UserError, printable
from czsl_bench.experiments.workspace import Workspace
from czsl_bench.inference import example_figures
from czsl_bench.inference.import_scores import imported_predictions
from czsl_bench.inference.method_pictures import draw_pictures
from czsl_bench.inference.restore import RestoreOptions, TrainedRun
from czsl_bench.records.formats import Record
from czsl_bench.records.layout import Origin
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.sweeps.progress import ProgressDisplay

NamedSeed = tuple[str, Path, Record]  # the name to show, the record's file and the record
Pair = tuple[str, str]
_PHOTOS_IN_A_LINE = 6
_PHOTO_INCHES = 1.1
_TEXT_LINE_INCHES = 0.125
_LETTER_INCHES = 0.06
_LETTERS_UNDER_A_PHOTO = 20


class _Answers(NamedTuple):
    name: str
    pairs: list[Pair]  # the top pair for each photo


def inspected(
    seeds: Sequence[NamedSeed], show: str, count: int, draw: int, options: RestoreOptions, workspace: Workspace
) -> Figure:
    """Returns the figure that `show` names. Call this within `czsl_bench.plotting.plain_text`."""
    _, file, record = seeds[0]
    if show == "predictions" and (len(seeds) > 1 or record.marks.imported):
        return _compared(seeds, count, draw, options, workspace)
    if len(seeds) > 1:
        raise UserError(f"Only 'predictions' shows several experiments. For '{show}', name just one.")
    trained = TrainedRun(SeedFolder(file.parent), record, options, workspace)
    with ProgressDisplay() as display, trained.evaluator(display.bank) as evaluator:
        if show == "pictures":
            return draw_pictures(evaluator, count, draw)
        figure: Figure = getattr(example_figures.Figures(trained, evaluator, count, draw), show)()
        return figure


def _compared(
    seeds: Sequence[NamedSeed], count: int, draw: int, options: RestoreOptions, workspace: Workspace
) -> Figure:
    if len({(record.content.split, record.settings.protocol.world) for _, _, record in seeds}) > 1:
        raise UserError("These experiments differ in their split or their world, so their answers cannot be compared.")
    _, file, record = min(seeds, key=lambda seed: seed[2].marks.imported)
    dataset = workspace.dataset(options.data or Origin.of(record, file.parent.parent).dataset)[1]
    if dataset.fingerprint != record.content.split:
        raise UserError(f"{dataset.name} is not the split that {record.method} had. Give that one to --data.")
    split = dataset.split
    places = _photos(split, count, draw)
    answers = []
    for name, file, record in seeds:
        if record.marks.imported:
            best = imported_predictions(file.parent, split)
            answers.append(_Answers(name, [best[row] for row in split.rows("test")[places].tolist()]))
            continue
        trained = TrainedRun(SeedFolder(file.parent), record, options, workspace)
        with ProgressDisplay() as display, trained.evaluator(display.bank) as evaluator:
            found = example_figures.Figures(trained, evaluator, count, draw).top_pairs_of(places)
        answers.append(_Answers(name, [(pairs[0].attr, pairs[0].obj) for pairs in found]))
    return _drawn(split, places, answers)


def _photos(split: Split, count: int, draw: int) -> list[int]:
    """Returns the indices of test images, of unseen and seen pairs in turn. The choice uses no model's answer."""
    labels = split.labels[split.rows("test")].tolist()
    seen = set(split.seen.tolist())
    shuffled = example_figures.shuffled(len(labels), draw).tolist()
    kinds = [[place for place in shuffled if (labels[place] in seen) == is_seen] for is_seen in (False, True)]
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(*kinds))
    return [place for place in in_turn if place is not None][:count]


def _drawn(split: Split, places: Sequence[int], answers: Sequence[_Answers]) -> Figure:
    """Draws the photos with their answers. Positions are in inches, so answers line up for photos of any shape."""
    rows = split.rows("test")[list(places)]
    seen = set(split.names(split.seen))
    truths = split.names(split.labels[rows])
    captions = [
        [
            textwrap.fill(printable(example_figures.pair_text(pair, pair in seen)), _LETTERS_UNDER_A_PHOTO)
            for pair in pairs
        ]
        for pairs in (truths, *(each.pairs for each in answers))
    ]
    heights = [_TEXT_LINE_INCHES * max(text.count("\n") + 1 for text in line) + 0.03 for line in captions]
    names = ["Label", *(printable(each.name) for each in answers)]
    columns = min(len(rows), _PHOTOS_IN_A_LINE)
    margin = _LETTER_INCHES * max(12, *map(len, names))
    band = _PHOTO_INCHES + sum(heights) + 0.15  # the height of one row of photos with their captions
    width = margin + columns * _PHOTO_INCHES
    height = band * math.ceil(len(rows) / columns) + _TEXT_LINE_INCHES
    figure = Figure((width, height))

    def write(x: float, y: float, text: str, align: str, colour: str = "black") -> None:
        figure.text(x / width, y / height, text, ha=align, va="top", fontsize=7, color=colour)

    for at, row in enumerate(rows):
        left = margin + at % columns * _PHOTO_INCHES
        bottom = height - at // columns * band - _PHOTO_INCHES
        side = _PHOTO_INCHES - 0.06
        axes = figure.add_axes(((left + 0.03) / width, (bottom + 0.04) / height, side / width, side / height))
        example_figures.show_photo(axes, split, row)
        axes.set_axis_off()
        for line, (name, texts) in enumerate(zip(names, captions, strict=True)):
            top = bottom - sum(heights[:line])
            sign, colour = example_figures.verdict(answers[line - 1].pairs[at] == truths[at]) if line else ("", "black")
            write(left + _PHOTO_INCHES / 2, top, f"{sign} {texts[at]}".strip(), "center", colour)
            if at % columns == 0:
                write(0.02, top, name, "left")
    write(width - 0.02, _TEXT_LINE_INCHES + 0.05, example_figures.UNSEEN_NOTE, "right")
    return figure
