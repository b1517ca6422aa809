"""Which differences are real. docs/leaderboards.md gives the reasoning and the measured coverage."""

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
    """The standard error of a difference and its Welch-Satterthwaite degrees of freedom; None for a lone seed."""
    terms = []
    for seeds in sides:
        if not seeds.exact:
            if (std := seeds.std) is None:
                return None
            terms.append((std**2 / len(seeds.values), len(seeds.values) - 1))
    return _pooled(terms, known_variance)


def _pooled(terms: Sequence[tuple[float, int]], known_variance: float) -> tuple[float, float]:
    """`terms` are estimated variances with their degrees of freedom."""
    variance = known_variance + sum(term for term, _ in terms)
    uncertainty = sum(term**2 / freedom for term, freedom in terms)
    return math.sqrt(variance), variance**2 / uncertainty if uncertainty else math.inf


def welch_p(first: Seeds, second: Seeds) -> float | None:
    """Two-sided. None where a lone seed leaves nothing to test with."""
    spread, difference = _spread((first, second)), abs(first.mean - second.mean)
    if not difference:
        return 1.0
    if spread is None:
        return None
    error, freedom = spread
    return float(2 * stdtr(freedom, -difference / error)) if error else 0.0


def tied_with_best(rows: Sequence[Seeds]) -> list[bool]:
    """True for the best mean, and for each row near it that Welch's test with Holm's correction cannot tell from it.

    With few seeds that test is weak, so it alone would call any gap a tie. A row with a better mean than a tied one is
    tied too, even if its small spread lets the test tell it from the best.
    """
    best = max(range(len(rows)), key=lambda row: rows[row].mean)
    tests = [welch_p(rows[best], row) for row in rows]
    rivals = sorted((p, row) for row, p in enumerate(tests) if p is not None and row != best)
    tied = [p is not None for p in tests]  # a row with one seed cannot be tested
    for place, (p, row) in enumerate(rivals):
        if p > ALPHA / (len(rivals) - place):
            break
        tied[row] = False
    lowest = min(row.mean for tie, row in zip(tied, rows, strict=True) if tie and _is_near(rows[best], row))
    return [row.mean >= lowest for row in rows]


def _is_near(best: Seeds, other: Seeds) -> bool:
    varying = [(len(seeds.values) - 1, seeds.std) for seeds in (best, other) if seeds.std is not None]
    squares, freedom = sum(own * std**2 for own, std in varying), sum(own for own, _ in varying)
    return best.mean - other.mean <= _POOLED_DEVIATIONS_OF_A_TIE * math.sqrt(squares / max(freedom, 1))


def _quantile(freedom: float, share: float) -> float:
    return float(stdtrit(min(freedom, 1e9), share))


@dataclass(frozen=True)
class Outlook:
    """What more seeds would do to a comparison's interval."""

    image_variance: float  # the part that all seeds share, which no number of them removes
    seed_variances: Sequence[float]  # what one seed adds, for each side that is trained
    alpha: float

    def settles(self, seeds: int = _COUNTLESS_SEEDS) -> float:
        """The smallest true difference whose interval leaves out 0 in a share POWER of experiments."""
        terms = [(variance / seeds, seeds - 1) for variance in self.seed_variances]
        error, freedom = _pooled(terms, self.image_variance)
        return error * (_quantile(freedom, 1 - self.alpha / 2) + _quantile(freedom, POWER))

    def seeds_needed(self, size: float) -> int | None:
        """For each side. None if no number would do."""
        counts = range(2 if self.seed_variances else 1, _COUNTLESS_SEEDS)
        place = bisect.bisect_left(counts, True, key=lambda seeds: self.settles(seeds) < abs(size))
        return counts[place] if place < len(counts) else None


def _outlook(resampled: Sequence[np.ndarray], seeds: Sequence[Seeds], image_variance: float, alpha: float) -> Outlook:
    """`resampled` holds each side's metrics, [resamples, seeds].

    Part of the variance over images is each seed's own luck with them, and that part averages out.
    """
    seed_variances = []
    for figures, side in zip(resampled, seeds, strict=True):
        if side.std is not None and not side.exact:
            count = len(side.values)
            own_luck = float((figures - figures.mean(1, keepdims=True)).var(0, ddof=1).sum() / (count - 1))
            image_variance -= own_luck / count
            seed_variances.append(side.std**2 + own_luck)
    return Outlook(max(image_variance, 0), seed_variances, alpha)


@dataclass(frozen=True)
class Difference:
    estimate: float
    interval: tuple[float, float] | None  # None if a side has a lone seed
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
    """The first side's mean less the second's, with a Bonferroni-corrected t interval over seeds and test images.

    Seen and unseen images are resampled apart, and alike for both sides if their rows are the same images.
    """
    measure, generator = METRICS[metric].of_thresholds, np.random.default_rng(0)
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
    estimate, seeds_alone, both = seeds[0].mean - seeds[1].mean, _spread(seeds), _spread(seeds, image_variance)
    if both is None or seeds_alone is None:
        return Difference(estimate, None, math.sqrt(image_variance), None)
    reach = both[0] * _quantile(both[1], 1 - ALPHA / comparisons / 2)
    interval, outlook = (
        (estimate - reach, estimate + reach),
        _outlook(resampled, seeds, image_variance, ALPHA / comparisons),
    )
    return Difference(estimate, interval, math.sqrt(image_variance), seeds_alone[0], outlook)
