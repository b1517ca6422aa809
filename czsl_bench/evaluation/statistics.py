"""Tests whether differences between experiments are significant.

docs/reference/tables.md gives the reasoning and the measured coverage of the intervals.
"""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import stdtr, stdtrit

from czsl_bench.evaluation.metrics import METRICS, Thresholds

ALPHA = 0.05
POWER = 0.8
RESAMPLES = 400
_POOLED_DEVIATIONS_OF_A_TIE = 2
_COUNTLESS_SEEDS = 10**9


@dataclass(frozen=True)
class Seeds:
    """The values of one metric over the seeds of an experiment."""

    values: Sequence[float]
    exact: bool = False  # a method with nothing to train gives one result whatever the seed

    @cached_property
    def mean(self) -> float:
        return math.fsum(self.values) / len(self.values)

    @cached_property
    def std(self) -> float | None:
        if len(self.values) < 2:
            return None
        mean = self.mean
        return math.sqrt(math.fsum((value - mean) ** 2 for value in self.values) / (len(self.values) - 1))


def _spread(sides: Sequence[Seeds], known_variance: float = 0.0) -> tuple[float, float] | None:
    """Returns the standard error of a difference, and its Welch-Satterthwaite degrees of freedom.

    The result is None if a trained side has only one seed.
    """
    terms = []
    for seeds in sides:
        if not seeds.exact:
            if (std := seeds.std) is None:
                return None
            terms.append((std**2 / len(seeds.values), len(seeds.values) - 1))
    return _pooled(terms, known_variance)


def _pooled(terms: Sequence[tuple[float, int]], known_variance: float) -> tuple[float, float]:
    """Returns the standard error and degrees of freedom of a sum of (variance, degrees of freedom) terms."""
    variance = known_variance + sum(term for term, _ in terms)
    uncertainty = sum(term**2 / freedom for term, freedom in terms)
    return math.sqrt(variance), variance**2 / uncertainty if uncertainty else math.inf


def welch_p(first: Seeds, second: Seeds) -> float | None:
    """Returns the two-sided p-value of Welch's t-test, or None if a side has only one seed."""
    spread = _spread((first, second))
    difference = abs(first.mean - second.mean)
    if not difference:
        return 1.0
    if spread is None:
        return None
    error, freedom = spread
    return float(2 * stdtr(freedom, -difference / error)) if error else 0.0


def tied_with_best(experiments: Sequence[Seeds]) -> list[bool]:
    """Returns whether each experiment has the best mean or is tied with it.

    An experiment is tied if Welch's test with Holm's correction cannot tell it from the best, and its mean is also near
    the best mean. The second condition is needed because the test is weak with few seeds, and would call any gap a tie.
    An experiment with a better mean than a tied one is tied too, even if the test can tell it from the best.
    """
    best_index = max(range(len(experiments)), key=lambda index: experiments[index].mean)
    best = experiments[best_index]
    p_values = [welch_p(best, seeds) for seeds in experiments]
    tested = sorted((p, index) for index, p in enumerate(p_values) if p is not None and index != best_index)
    tied = [p is not None for p in p_values]  # an experiment with one seed cannot be tested
    for place, (p, index) in enumerate(tested):
        if p > ALPHA / (len(tested) - place):
            break
        tied[index] = False
    lowest = min(seeds.mean for tie, seeds in zip(tied, experiments, strict=True) if tie and _is_near(best, seeds))
    return [seeds.mean >= lowest for seeds in experiments]


def _is_near(best: Seeds, other: Seeds) -> bool:
    varying = [(len(seeds.values) - 1, seeds.std) for seeds in (best, other) if seeds.std is not None]
    squares = sum(own * std**2 for own, std in varying)
    freedom = sum(own for own, _ in varying)
    return best.mean - other.mean <= _POOLED_DEVIATIONS_OF_A_TIE * math.sqrt(squares / max(freedom, 1))


def _quantile(freedom: float, share: float) -> float:
    return float(stdtrit(min(freedom, 1e9), share))


@dataclass(frozen=True)
class Outlook:
    """Predicts how more seeds would narrow the interval of a comparison."""

    image_variance: float  # it comes from the small test set, so more seeds cannot remove it
    seed_variances: Sequence[float]  # the variance of one seed, for each side that is trained
    alpha: float

    def settles(self, seeds: int = _COUNTLESS_SEEDS) -> float:
        """Returns the smallest true difference that this many seeds would detect with probability POWER."""
        terms = [(variance / seeds, seeds - 1) for variance in self.seed_variances]
        error, freedom = _pooled(terms, self.image_variance)
        return error * (_quantile(freedom, 1 - self.alpha / 2) + _quantile(freedom, POWER))

    def seeds_needed(self, size: float) -> int | None:
        """Returns how many seeds each side needs to detect a difference of this size, or None if no number does."""
        counts = range(2 if self.seed_variances else 1, _COUNTLESS_SEEDS)
        place = bisect.bisect_left(counts, True, key=lambda seeds: self.settles(seeds) < abs(size))
        return counts[place] if place < len(counts) else None


def _outlook(resampled: Sequence[np.ndarray], seeds: Sequence[Seeds], image_variance: float, alpha: float) -> Outlook:
    """Builds the Outlook from each side's [resamples, seeds] metrics.

    Some of the variance over images differs from seed to seed. That share averages out with more seeds.
    """
    seed_variances = []
    for values, side in zip(resampled, seeds, strict=True):
        if side.std is not None and not side.exact:
            count = len(side.values)
            own_variance = float((values - values.mean(1, keepdims=True)).var(0, ddof=1).sum() / (count - 1))
            image_variance -= own_variance / count
            seed_variances.append(side.std**2 + own_variance)
    return Outlook(max(image_variance, 0), seed_variances, alpha)


@dataclass(frozen=True)
class Difference:
    """The difference between two experiments in one metric, with its confidence interval."""

    estimate: float
    interval: tuple[float, float] | None  # None if a side has only one seed
    image_error: float  # the standard error that the draw of test images causes
    seed_error: float | None
    outlook: Outlook | None = None


def difference(
    sides: Sequence[Sequence[Thresholds]],
    exact: Sequence[bool],
    metric: str,
    comparisons: int = 1,
    same_rows: bool = True,
    resamples: int = RESAMPLES,
) -> Difference:
    """Returns the first side's mean minus the second side's, with a Bonferroni-corrected t interval.

    The interval covers both the seeds and the test images. Images of seen and unseen pairs are resampled separately.
    With `same_rows`, both sides list the same images in the same order, so they get the same resamples.
    """
    measure = METRICS[metric].of_thresholds
    generator = np.random.default_rng(0)
    assert measure is not None
    sizes = len(sides[0][0].seen), len(sides[0][0].unseen)
    resampled = [np.empty((resamples, len(runs))) for runs in sides]
    for sample in range(resamples):
        for side, runs in enumerate(sides):
            if side == 0 or not same_rows:
                rows = [generator.integers(size, size=size) for size in sizes]
            resampled[side][sample] = [measure(run.take(*rows)) for run in runs]
    image_variance = float(np.var(resampled[0].mean(1) - resampled[1].mean(1), ddof=1))

    seeds = [Seeds([float(measure(run)) for run in runs], fixed) for runs, fixed in zip(sides, exact, strict=True)]
    estimate = seeds[0].mean - seeds[1].mean
    seeds_alone = _spread(seeds)
    both = _spread(seeds, image_variance)
    if both is None or seeds_alone is None:
        return Difference(estimate, None, math.sqrt(image_variance), None)
    error, freedom = both
    half_width = error * _quantile(freedom, 1 - ALPHA / comparisons / 2)
    interval = (estimate - half_width, estimate + half_width)
    outlook = _outlook(resampled, seeds, image_variance, ALPHA / comparisons)
    return Difference(estimate, interval, math.sqrt(image_variance), seeds_alone[0], outlook)
