"""The metrics of generalised CZSL, in percent.

Each metric is declared once, in METRICS. docs/reference/metrics.md defines them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from czsl_bench.data.split import GROUPS, Split
from czsl_bench.evaluation.summary import KS, Summary

_GAP_MARGIN = 1e-4
_POINTS = 20
# The standard biases always miss the best HM by a few images. A gap between the standard and the exact HM is large if
# it is worth more than _USUAL_GAP_IMAGES images. That limit is clipped to the range _LARGE_GAP_POINTS.
_USUAL_GAP_IMAGES = 4
_LARGE_GAP_POINTS = (2.0, 40.0)


class Curve(NamedTuple):
    """The seen and unseen accuracy, in percent, at each calibration bias."""

    biases: np.ndarray
    seen: np.ndarray
    unseen: np.ndarray

    def area(self) -> float:
        return float(np.trapezoid(self.seen, self.unseen) / 100)

    def harmonic_means(self) -> np.ndarray:
        return 2 * self.seen * self.unseen / np.maximum(self.seen + self.unseen, np.finfo(float).tiny)


@dataclass(frozen=True)
class Thresholds:
    """The calibration bias at which each image changes between right and wrong, for one k.

    An image of a seen pair is right for every bias below its threshold. An image of an unseen pair is right for every
    bias above its threshold.
    """

    seen: np.ndarray
    unseen: np.ndarray
    gaps: np.ndarray  # one for each unseen image; the standard biases are picked from these

    @classmethod
    def of(cls, summary: Summary, k: int) -> "Thresholds":
        """Computes the thresholds for top-k accuracy."""

        def lead_needed(images: np.ndarray, own_side: np.ndarray, other_side: np.ndarray) -> np.ndarray:
            """Returns by how much the true pair trails the competing pair that it must beat to reach the top k.

            The pair to beat is on the other side: it is unseen if the true pair is seen, and the reverse.
            """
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
        """Returns the thresholds of a sample of the images."""
        return Thresholds(self.seen[seen_rows], self.unseen[unseen_rows], self.gaps[unseen_rows])

    def curve(self) -> Curve:
        """Returns the curve through the standard biases."""
        return self._standard_curve

    @cached_property
    def _standard_curve(self) -> Curve:
        gaps = np.sort(self.gaps[self.unseen < np.inf])
        return self.at(np.append(gaps[:: max(len(gaps) // _POINTS, 1)], np.inf))

    def at(self, biases: np.ndarray) -> Curve:
        """Returns the curve through the given biases."""
        # An infinite threshold means "always" or "never", so it must lie beyond an infinite bias.
        finite = np.nan_to_num(biases)
        seen = len(self.seen) - np.searchsorted(np.sort(self.seen), finite, side="right")
        unseen = np.searchsorted(np.sort(self.unseen), finite, side="left")
        return Curve(biases, 100 * seen / len(self.seen), 100 * unseen / len(self.unseen))

    def exact_area(self) -> float:
        """Returns the area under the curve through all biases."""
        couples = np.searchsorted(np.sort(self.unseen), self.seen, side="left").sum()
        return float(100 * couples / (len(self.seen) * len(self.unseen)))

    def exact_harmonic_mean(self) -> float:
        """Returns the best HM over all biases. The best bias lies just above the threshold of some unseen image."""
        edges = np.sort(self.unseen[self.unseen < np.inf])
        seen = len(self.seen) - np.searchsorted(np.sort(self.seen), edges, side="right")
        unseen = np.searchsorted(edges, edges, side="right")
        curve = Curve(edges, 100 * seen / len(self.seen), 100 * unseen / len(self.unseen))
        return float(curve.harmonic_means().max(initial=0))


@dataclass(frozen=True)
class Metric:
    """Declares a metric for records, tables, `evaluate`, `compare` and the report's glossary."""

    name: str  # its key is NAME@k, and NAME_filtered@k for the filtered version
    heading: str
    explanation: str
    of_thresholds: Callable[[Thresholds], float] | None = None  # `compare` can resample these
    of_summary: Callable[[Summary, int], float] | None = None


def _by_name(*declared: Metric) -> dict[str, Metric]:
    return {metric.name: metric for metric in declared}


METRICS = _by_name(
    Metric(
        "auc",
        "AUC",
        "The area under the curve of seen against unseen accuracy as the bias grows, through about 20 points.",
        lambda thresholds: thresholds.curve().area(),
    ),
    Metric(
        "hm",
        "HM",
        "The best harmonic mean of seen and unseen accuracy at the curve's 20 or so biases. "
        "It is not the harmonic mean of Seen and Unseen, which come from the two ends of the curve.",
        lambda thresholds: thresholds.curve().harmonic_means().max(),
    ),
    Metric(
        "seen",
        "Seen",
        "The best accuracy on images of seen pairs, at a bias so low that almost no unseen pair is predicted.",
        lambda thresholds: thresholds.curve().seen.max(),
    ),
    Metric(
        "unseen",
        "Unseen",
        "The best accuracy on images of unseen pairs, at a bias so high that unseen pairs always come first.",
        lambda thresholds: thresholds.curve().unseen.max(),
    ),
    Metric(
        "attr",
        "Attr",
        "The share of all images whose top k pairs have the true attribute, when unseen pairs always come first.",
        of_summary=lambda summary, k: 100 * float(np.mean(summary.attr_ahead < k)),
    ),
    Metric(
        "obj",
        "Obj",
        "The share of all images whose top k pairs have the true object, when unseen pairs always come first.",
        of_summary=lambda summary, k: 100 * float(np.mean(summary.obj_ahead < k)),
    ),
    Metric(
        "auc_exact",
        "Exact AUC",
        "The area under the whole curve. It does not depend on the scale of the scores.",
        Thresholds.exact_area,
    ),
    Metric(
        "hm_exact",
        "Exact HM",
        "The best harmonic mean over all biases. It does not depend on the scale of the scores.",
        Thresholds.exact_harmonic_mean,
    ),
)
_UNDER_VAL_BIAS = "on test, under the one bias that had the best HM on val. A deployed model would score this."
# `at_val_bias` computes these.
VAL_BIAS_METRICS = _by_name(
    Metric("seen_at_val_bias", "Seen at val bias", f"The accuracy on seen pairs {_UNDER_VAL_BIAS}"),
    Metric("unseen_at_val_bias", "Unseen at val bias", f"The accuracy on unseen pairs {_UNDER_VAL_BIAS}"),
    Metric("hm_at_val_bias", "HM at val bias", f"The harmonic mean of both accuracies {_UNDER_VAL_BIAS}"),
)
_GROUP_ACCURACY = "Top-1 accuracy, at the bias with the best HM, on images whose"
# `group_accuracies` computes these. Their keys have no @k.
GROUP_METRICS = _by_name(
    Metric("seen_pair", "Seen pair", f"{_GROUP_ACCURACY} pair is a training pair."),
    Metric("unseen_pair", "Unseen pair", f"{_GROUP_ACCURACY} pair is a new combination of two trained words."),
    Metric("new_attr", "New attr", f"{_GROUP_ACCURACY} attribute is in no training pair."),
    Metric("new_obj", "New obj", f"{_GROUP_ACCURACY} object is in no training pair."),
    Metric("new_both", "New both", f"{_GROUP_ACCURACY} attribute and object are both in no training pair."),
)
KEYS = tuple(f"{name}@{k}" for k in KS for name in METRICS)


def metrics(summary: Summary) -> dict[str, float]:
    """Returns every metric of METRICS at every k. If the summary has a filtered version, its metrics are added."""
    values: dict[str, float] = {}
    for k in KS:
        thresholds = Thresholds.of(summary, k)
        for metric in METRICS.values():
            if metric.of_thresholds:
                values[f"{metric.name}@{k}"] = float(metric.of_thresholds(thresholds))
            elif metric.of_summary:
                values[f"{metric.name}@{k}"] = metric.of_summary(summary, k)
    if summary.filtered:
        values |= {key.replace("@", "_filtered@"): value for key, value in metrics(summary.filtered).items()}
    return values


def metrics_on(split: Split, split_name: str, world: str, summary: Summary, filtered: bool) -> dict[str, float]:
    """Returns the metrics of val or test, with the accuracy of each group if the dataset has new words."""
    if not split.new_share("val", "test"):
        return metrics(summary)
    groups = split.groups(summary.pairs @ [len(split.objs), 1], split_name, world)
    return metrics(summary) | group_accuracies(summary.judged(filtered), groups)


def group_accuracies(summary: Summary, groups: np.ndarray) -> dict[str, float]:
    """Returns the top-1 accuracy of each group that has images, at the first standard bias with the best HM."""
    curve = Thresholds.of(summary, 1).curve()
    best_bias = float(np.nan_to_num(curve.biases[curve.harmonic_means().argmax()]))
    right = right_at(summary, 1, best_bias)
    return {name: 100 * float(right[groups == at].mean()) for at, name in enumerate(GROUPS) if (groups == at).any()}


def auc(summary: Summary, k: int) -> float:
    """Returns the standard top-k AUC."""
    return Thresholds.of(summary, k).curve().area()


def val_tolerance(auc: float) -> float:
    """Returns by how many points a saved model may miss its val AUC, because a seed may resume on other hardware."""
    return max(0.05, 0.005 * auc)


def balancing_bias(summary: Summary, k: int) -> float:
    """Returns the finite standard bias with the best harmonic mean, or 0 if the curve has no finite bias."""
    curve = Thresholds.of(summary, k).curve()
    finite = np.isfinite(curve.biases)
    return float(curve.biases[finite][curve.harmonic_means()[finite].argmax()]) if finite.any() else 0.0


def at_val_bias(val: Summary, test: Summary) -> dict[str, float]:
    """Returns the test accuracies under the bias that is best on val. A deployed model would score these."""
    values: dict[str, float] = {}
    for k in KS:
        point = Thresholds.of(test, k).at(np.array([balancing_bias(val, k)]))
        accuracies = (point.seen, point.unseen, point.harmonic_means())
        values |= {f"{name}@{k}": float(value[0]) for name, value in zip(VAL_BIAS_METRICS, accuracies, strict=True)}
    return values


def margin_effect(summary: Summary) -> float:
    """Returns the largest gap between `hm_exact` and `hm`, in points, or 0 if no gap is large.

    The standard biases sit a fixed margin below the images' thresholds, which fails for tied or very close scores.
    """
    one_image = 100 / min(summary.seen.sum(), (~summary.seen).sum())
    gaps = []
    for k in KS:
        thresholds = Thresholds.of(summary, k)
        gaps.append(thresholds.exact_harmonic_mean() - float(thresholds.curve().harmonic_means().max()))
    return max(gaps) if max(gaps) > np.clip(_USUAL_GAP_IMAGES * one_image, *_LARGE_GAP_POINTS) else 0.0


def margin_warning(effect: float) -> str:
    """Returns the warning for a result of `margin_effect` that is not 0."""
    return (
        f"the standard HM is up to {effect:.1f} points below the exact one, as happens with tied or very close scores. "
        "Use hm_exact and auc_exact instead."
    )


def top_pairs(summary: Summary, bias: float) -> np.ndarray | None:
    """Returns the [N, 2] predicted pairs under a finite bias, or None if the summary lacks the competing pairs."""
    if summary.best_seen_rival is None or summary.best_unseen_rival is None:
        return None
    seen_wins = summary.seen_rivals[:, :1] >= summary.unseen_rivals[:, :1] + bias
    competitors = np.where(seen_wins, summary.best_seen_rival, summary.best_unseen_rival)
    return np.where(right_at(summary, 1, bias)[:, None], summary.pairs, competitors)


def right_at(summary: Summary, k: int, bias: float) -> np.ndarray:
    """Returns whether each image's true pair is in the top k under a finite bias."""
    thresholds = Thresholds.of(summary, k)
    right = np.zeros_like(summary.seen)
    right[summary.seen] = bias < thresholds.seen
    right[~summary.seen] = bias > thresholds.unseen
    return right
