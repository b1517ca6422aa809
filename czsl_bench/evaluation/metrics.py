"""The figures of generalised CZSL, in percent. docs/evaluation.md defines them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from czsl_bench.evaluation.summary import KS, Summary

NAMES = ("auc", "hm", "seen", "unseen", "attr", "obj", "auc_exact")
KEYS = tuple(f"{name}@{k}" for k in KS for name in NAMES)
_GAP_MARGIN = 1e-4
_POINTS = 20


class Curve(NamedTuple):
    biases: np.ndarray
    seen: np.ndarray
    unseen: np.ndarray

    def area(self) -> float:
        return float(np.trapezoid(self.seen, self.unseen) / 100)

    def harmonic_means(self) -> np.ndarray:
        return 2 * self.seen * self.unseen / np.maximum(self.seen + self.unseen, np.finfo(float).tiny)


@dataclass(frozen=True)
class Thresholds:
    """At one k: a seen image is right for every bias below its threshold, an unseen image for every one above."""

    seen: np.ndarray
    unseen: np.ndarray
    gaps: np.ndarray  # of the unseen images; the standard biases are picked from these

    @classmethod
    def of(cls, summary: Summary, k: int) -> "Thresholds":
        def lead_needed(images: np.ndarray, own_side: np.ndarray, other_side: np.ndarray) -> np.ndarray:
            """By how much the true pair trails the best rival of the other side that it must beat."""
            true = summary.true[images]
            spare = k - 1 - (own_side[images] >= true[:, None]).sum(1)
            return np.where(spare >= 0, other_side[images, spare.clip(min=0)] - true, np.inf)

        seen, unseen = np.flatnonzero(summary.seen), np.flatnonzero(~summary.seen)
        return cls(
            -lead_needed(seen, summary.seen_rivals, summary.unseen_rivals),
            lead_needed(unseen, summary.unseen_rivals, summary.seen_rivals),
            summary.seen_rivals[unseen, k - 1] - summary.true[unseen] - _GAP_MARGIN,
        )

    def take(self, seen_rows: np.ndarray, unseen_rows: np.ndarray) -> "Thresholds":
        return Thresholds(self.seen[seen_rows], self.unseen[unseen_rows], self.gaps[unseen_rows])

    def curve(self) -> Curve:
        gaps = np.sort(self.gaps[self.unseen < np.inf])
        biases = np.append(gaps[:: max(len(gaps) // _POINTS, 1)], np.inf)
        # An infinite threshold means "always" or "never", so it must lie beyond an infinite bias.
        finite = np.nan_to_num(biases)
        seen = len(self.seen) - np.searchsorted(np.sort(self.seen), finite, side="right")
        unseen = np.searchsorted(np.sort(self.unseen), finite, side="left")
        return Curve(biases, 100 * seen / len(self.seen), 100 * unseen / len(self.unseen))

    def exact_area(self) -> float:
        couples = np.searchsorted(np.sort(self.unseen), self.seen, side="left").sum()
        return float(100 * couples / (len(self.seen) * len(self.unseen)))


def metrics(summary: Summary) -> dict[str, float]:
    figures: dict[str, float] = {}
    for k in KS:
        thresholds = Thresholds.of(summary, k)
        curve = thresholds.curve()
        values = (
            curve.area(),
            curve.harmonic_means().max(),
            curve.seen.max(),
            curve.unseen.max(),
            100 * np.mean(summary.attr_ahead < k),
            100 * np.mean(summary.obj_ahead < k),
            thresholds.exact_area(),
        )
        figures |= {f"{name}@{k}": float(value) for name, value in zip(NAMES, values, strict=True)}
    return figures


def auc(summary: Summary, k: int) -> float:
    return Thresholds.of(summary, k).curve().area()


def balancing_bias(summary: Summary, k: int) -> float:
    """The finite bias with the best harmonic mean, or 0 if the curve has none."""
    curve = Thresholds.of(summary, k).curve()
    finite = np.isfinite(curve.biases)
    return float(curve.biases[finite][curve.harmonic_means()[finite].argmax()]) if finite.any() else 0.0


def right_at(summary: Summary, k: int, bias: float) -> np.ndarray:
    """For each image, whether its true pair is in the top k under a finite bias."""
    thresholds, right = Thresholds.of(summary, k), np.zeros_like(summary.seen)
    right[summary.seen], right[~summary.seen] = bias < thresholds.seen, bias > thresholds.unseen
    return right
