"""Implements `inspect --show`: the figures of test images that can be drawn for any method."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from sklearn.preprocessing import normalize

from czsl_bench import draws
from czsl_bench.data.images import read_image
from czsl_bench.data.split import Split
from czsl_bench.errors import printable
from czsl_bench.inference.predict import Prediction, top_pairs
from czsl_bench.inference.restore import TrainedRun
from czsl_bench.scoring import blockwise
from czsl_bench.scoring.evaluator import Evaluator

_INCHES = 1.35  # the width of one image
_IMAGES_SEARCHED = 256
_IMAGES_AT_ONCE = 256
_MOST_POINTS = 2000
_TOP_PAIRS = 3
_NEAREST = 5
_COLOURED_NAMES = 10
_RIGHT = "#1b7837"
_WRONG = "#b2182b"
UNSEEN_NOTE = "* marks an unseen pair."


def shuffled(images: int, draw: int) -> torch.Tensor:
    """Returns a random order of this many images. The same `draw` always gives the same order."""
    return draws.subkeys(torch.arange(images), "shown", draw).argsort()


def show_photo(axes: Axes, split: Split, row: int) -> None:
    """Shows the whole photo, not the model's cropped and scaled input. A PDF or an SVG holds all its pixels."""
    axes.imshow(read_image(split.folder / split.images[row]), interpolation="none")


def pair_text(pair: Sequence[str], is_seen: bool) -> str:
    return " ".join(pair) + ("" if is_seen else "*")


def verdict(right: bool) -> tuple[str, str]:
    """Returns the sign and the colour for a right or wrong answer. The sign is still visible in a grey print."""
    return ("✓", _RIGHT) if right else ("✗", _WRONG)


class Figures:
    """Draws the figures of one trained model. Each figure shows up to `count` examples, which `draw` selects."""

    def __init__(self, trained: TrainedRun, evaluator: Evaluator, count: int, draw: int) -> None:
        self.trained = trained
        self.evaluator = evaluator
        self.count = count
        self.split = evaluator.experiment.dataset.split
        self.rows = self.split.rows("test")
        self.labels = self.split.labels[self.rows]
        self.shuffled = shuffled(len(self.rows), draw)
        blockwise.start(evaluator.model)

    def top_pairs_of(self, images: Sequence[int]) -> list[list[Prediction]]:
        """Returns the top pairs, among the test candidates, for the test images with these indices."""
        unseen = self.split.decode(self.split.unseen(self.trained.record.settings.protocol.world, "test"))
        embedded = self._embedded(torch.tensor(images))
        return top_pairs(self.trained, self.evaluator.model, embedded, unseen, _TOP_PAIRS, None)

    def predictions(self) -> Figure:
        """Draws one row of images whose top pair is right, and one row of images whose top pair is wrong."""
        chosen = self.shuffled[:_IMAGES_SEARCHED]
        found = self.top_pairs_of(chosen.tolist())
        shown = list(zip(chosen.tolist(), self.split.names(self.labels[chosen.numpy()]), found, strict=True))
        right = [(image, truth, pairs) for image, truth, pairs in shown if pairs[0][:2] == truth]
        wrong = [(image, truth, pairs) for image, truth, pairs in shown if pairs[0][:2] != truth]
        lines = {name: own[: self.count] for name, own in (("Right", right), ("Wrong", wrong)) if own}
        figure = Figure((_INCHES * self.count + 0.3, (_INCHES + 0.7) * len(lines) + 0.2), layout="constrained")
        for all_axes, (name, own) in zip(self._grid(figure, len(lines), self.count), lines.items(), strict=True):
            all_axes[0].set_ylabel(name)
            for axes, (image, truth, pairs) in zip(all_axes, own, strict=False):
                title = pair_text(truth, self.labels[image] in self.split.seen)
                self._show(axes, image).set_title(printable(title), fontsize=8)
                for place, pair in enumerate(pairs):
                    _write_below(axes, pair_text(pair[:2], pair.seen), pair[:2] == truth, place)
        figure.supxlabel(UNSEEN_NOTE, fontsize=7)
        return figure

    def retrieval(self) -> Figure:
        """Draws the images with the highest scores for some unseen pairs."""
        codes = [code for code in dict.fromkeys(self.labels[self.shuffled.numpy()]) if code not in self.split.seen]
        codes = codes[: self.count]
        method = self.evaluator.model.method
        pairs = torch.tensor(self.split.decode(np.array(codes)))
        batches = torch.arange(len(self.rows)).split(_IMAGES_AT_ONCE)
        scores = torch.cat(
            [blockwise.all_scores(method, self._embedded(batch), pairs, None).cpu() for batch in batches]
        )
        nearest = scores.topk(min(_NEAREST, len(scores)), dim=0).indices.T.tolist()
        figure = Figure((_INCHES * _NEAREST + 0.3, (_INCHES + 0.2) * len(codes)), layout="constrained")
        for all_axes, code, images in zip(self._grid(figure, len(codes), _NEAREST), codes, nearest, strict=True):
            all_axes[0].set_ylabel(printable(self._name(code)), fontsize=8)
            for axes, image in zip(all_axes, images, strict=False):
                _write_below(self._show(axes, image), self._name(self.labels[image]), self.labels[image] == code, 0)
        return figure

    def embedding(self) -> Figure:
        """Draws one t-SNE twice, coloured by the most common attributes and by the most common objects."""
        chosen = self.shuffled[:_MOST_POINTS]
        figure = Figure((7.0, 3.9), layout="constrained")
        vectors = self._embedded(chosen, first_only=True).reshape(len(chosen), -1).float().cpu().numpy()
        points = TSNE(perplexity=min(30, (len(chosen) - 1) / 3), random_state=0).fit_transform(normalize(vectors))
        words = np.array(self.split.names(self.labels[chosen.numpy()])).T
        for axes, names, title in zip(figure.subplots(1, 2), words, ("By attribute", "By object"), strict=True):
            common = sorted(name for name, _ in Counter(names.tolist()).most_common(_COLOURED_NAMES))
            axes.scatter(*points[~np.isin(names, common)].T, s=4, color="0.85", linewidths=0)
            dots = [
                axes.scatter(*points[names == name].T, s=9, color=colormaps["tab10"](at), marker="osD^v"[at % 5], lw=0)
                for at, name in enumerate(common)
            ]
            below = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "ncols": 3}
            axes.legend(dots, map(printable, common), frameon=False, fontsize=7, markerscale=1.6, **below)
            axes.set_title(title)
            axes.set_axis_off()
        return figure

    def _embedded(self, images: torch.Tensor, first_only: bool = False) -> blockwise.Embeddings:
        return blockwise.embed_images(self.evaluator.model, self.evaluator.reader("test"), images, first_only)

    def _name(self, code: int) -> str:
        return " ".join(self.split.names(np.array([code]))[0])

    def _grid(self, figure: Figure, lines: int, columns: int) -> Sequence[Sequence[Axes]]:
        grid = figure.subplots(
            lines, columns, squeeze=False, subplot_kw={"xticks": [], "yticks": [], "frame_on": False}
        )
        return [list(line) for line in grid]

    def _show(self, axes: Axes, image: int) -> Axes:
        show_photo(axes, self.split, self.rows[image])
        return axes


def _write_below(axes: Axes, text: str, right: bool, line: int) -> None:
    sign, colour = verdict(right)
    where = {"xycoords": "axes fraction", "xytext": (0, -3 - 9 * line), "textcoords": "offset points"}
    axes.annotate(printable(f"{sign} {text}"), (0.5, 0), ha="center", va="top", fontsize=7, color=colour, **where)  # type: ignore[arg-type]
