"""The figures of generalised CZSL, in percent. docs/evaluation.md defines them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from czsl_bench.data.split import GROUPS
from czsl_bench.evaluation.summary import KS, Summary

NAMES = ("auc", "hm", "seen", "unseen", "attr", "obj", "auc_exact")
KEYS = tuple(f"{name}@{k}" for k in KS for name in NAMES)
FILTERED_NAMES = tuple(f"{name}_filtered" for name in NAMES)
FILTERED_KEYS = tuple(f"{name}@{k}" for k in KS for name in FILTERED_NAMES)
VAL_BIAS_NAMES = ("seen_at_val_bias", "unseen_at_val_bias", "hm_at_val_bias")
VAL_BIAS_KEYS = tuple(f"{name}@{k}" for k in KS for name in VAL_BIAS_NAMES)
_GAP_MARGIN = 1e-4
_POINTS = 20
_NOTICEABLE_POINTS, _NOTICEABLE_IMAGES = 0.25, 2.5


class Curve(NamedTuple):
    biases: np.ndarray
    seen: np.ndarray
    unseen: np.ndarray

    def area(self) -> float:
        return float(np.trapezoid(self.seen, self.unseen) / 100)

    def harmonic_means(self) -> np.ndarray:
        return 2 * self.seen * self.unseen / np.maximum(self.seen + self.unseen, np.finfo(float).tiny)

    def figures(self) -> np.ndarray:
        """AUC, HM, Seen and Unseen."""
        return np.array([self.area(), self.harmonic_means().max(), self.seen.max(), self.unseen.max()])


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
        return self.at(np.append(gaps[:: max(len(gaps) // _POINTS, 1)], np.inf))

    def at(self, biases: np.ndarray) -> Curve:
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
        values = (
            *thresholds.curve().figures(),
            100 * np.mean(summary.attr_ahead < k),
            100 * np.mean(summary.obj_ahead < k),
            thresholds.exact_area(),
        )
        figures |= {f"{name}@{k}": float(value) for name, value in zip(NAMES, values, strict=True)}
    if summary.filtered:
        figures |= {key.replace("@", "_filtered@"): value for key, value in metrics(summary.filtered).items()}
    return figures


def group_accuracies(summary: Summary, groups: np.ndarray) -> dict[str, float]:
    """Top-1 accuracy for each of GROUPS that has images, at the first standard bias with the best harmonic mean."""
    curve = Thresholds.of(summary, 1).curve()
    right = right_at(summary, 1, float(np.nan_to_num(curve.biases[curve.harmonic_means().argmax()])))
    return {name: 100 * float(right[groups == at].mean()) for at, name in enumerate(GROUPS) if (groups == at).any()}


def auc(summary: Summary, k: int) -> float:
    return Thresholds.of(summary, k).curve().area()


def val_tolerance(auc: float) -> float:
    """The points by which a saved model may miss its val AUC, as a seed may be resumed on other hardware."""
    return max(0.05, 0.005 * auc)


def balancing_bias(summary: Summary, k: int) -> float:
    """The finite bias with the best harmonic mean, or 0 if the curve has none."""
    curve = Thresholds.of(summary, k).curve()
    finite = np.isfinite(curve.biases)
    return float(curve.biases[finite][curve.harmonic_means()[finite].argmax()]) if finite.any() else 0.0


def at_val_bias(val: Summary, test: Summary) -> dict[str, float]:
    """What a deployed model would score: the test accuracies under one bias, which val chose."""
    figures: dict[str, float] = {}
    for k in KS:
        point = Thresholds.of(test, k).at(np.array([balancing_bias(val, k)]))
        values = (point.seen, point.unseen, point.harmonic_means())
        figures |= {f"{name}@{k}": float(value[0]) for name, value in zip(VAL_BIAS_NAMES, values, strict=True)}
    return figures


def margin_effect(summary: Summary) -> float:
    """By how many points a standard figure would move if the scores were scaled up without end.

    It is 0 where that is no more than the margin does at any scale, by tipping an image or two.
    """
    effect = 0.0
    for k in KS:
        thresholds = Thresholds.of(summary, k)
        gaps = summary.seen_rivals[~summary.seen, k - 1] - summary.true[~summary.seen]
        scaled = replace(thresholds, gaps=np.nextafter(gaps, -np.inf))
        effect = max(effect, float(abs(scaled.curve().figures() - thresholds.curve().figures()).max()))
    one_image = 100 / min(summary.seen.sum(), (~summary.seen).sum())
    return effect if effect > max(_NOTICEABLE_POINTS, _NOTICEABLE_IMAGES * one_image) else 0.0


def margin_warning(effect: float) -> str:
    return (
        f"the scores lie so close together that the standard evaluation's fixed margin of {_GAP_MARGIN:g} moves AUC, "
        f"HM, Seen or Unseen by up to {effect:.1f} points. Scale the scores up, or go by auc_exact."
    )


def top_pairs(summary: Summary, bias: float) -> np.ndarray | None:
    """[N, 2], the pair that each image is taken for under a finite bias. None if the summary names no rivals."""
    if summary.best_seen_rival is None or summary.best_unseen_rival is None:
        return None
    seen_wins = summary.seen_rivals[:, :1] >= summary.unseen_rivals[:, :1] + bias
    rivals = np.where(seen_wins, summary.best_seen_rival, summary.best_unseen_rival)
    return np.where(right_at(summary, 1, bias)[:, None], summary.pairs, rivals)


def right_at(summary: Summary, k: int, bias: float) -> np.ndarray:
    """For each image, whether its true pair is in the top k under a finite bias."""
    thresholds, right = Thresholds.of(summary, k), np.zeros_like(summary.seen)
    right[summary.seen], right[~summary.seen] = bias < thresholds.seen, bias > thresholds.unseen
    return right
