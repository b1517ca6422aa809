"""Which differences are real. docs/leaderboards.md gives the reasoning and the measured coverage."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr, stdtrit

from czsl_bench.evaluation.metrics import Thresholds

ALPHA = 0.05
RESAMPLES = 400


@dataclass(frozen=True)
class Seeds:
    values: Sequence[float]
    exact: bool = False  # a method with nothing to train gives one figure whatever the seed

    @property
    def mean(self) -> float:
        return math.fsum(self.values) / len(self.values)

    @property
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
    """True for the best mean, and for each row that Welch's test with Holm's correction cannot tell from it."""
    best = max(range(len(rows)), key=lambda row: rows[row].mean)
    tests = [welch_p(rows[best], row) for row in rows]
    rivals = sorted((p, row) for row, p in enumerate(tests) if p is not None and row != best)
    tied = [p is not None for p in tests]  # an untested row in bold would pass for a tie
    for place, (p, row) in enumerate(rivals):
        if p > ALPHA / (len(rivals) - place):
            break
        tied[row] = False
    return tied


FIGURES: dict[str, Callable[[Thresholds], float]] = {
    "auc": lambda thresholds: thresholds.curve().area(),
    "auc_exact": Thresholds.exact_area,
    "hm": lambda thresholds: float(thresholds.curve().harmonic_means().max()),
}


@dataclass(frozen=True)
class Difference:
    estimate: float
    interval: tuple[float, float] | None  # None if a side has a lone seed
    image_error: float  # the standard error that the draw of test images causes
    seed_error: float | None


def difference(
    sides: Sequence[Sequence[Thresholds]],
    exact: Sequence[bool],
    figure: str,
    comparisons: int = 1,
    same_rows: bool = True,
    resamples: int = RESAMPLES,
) -> Difference:
    """The first side's mean less the second's, with a Bonferroni-corrected t interval over seeds and test images.

    Seen and unseen images are resampled apart, and alike for both sides if their rows are the same images.
    """
    measure, generator = FIGURES[figure], np.random.default_rng(0)
    sizes = len(sides[0][0].seen), len(sides[0][0].unseen)
    resampled = np.empty((resamples, 2))
    for sample in resampled:
        for side, runs in enumerate(sides):
            if side == 0 or not same_rows:
                rows = [generator.integers(size, size=size) for size in sizes]
            sample[side] = np.mean([measure(run.take(*rows)) for run in runs])
    image_variance = float(np.var(resampled[:, 0] - resampled[:, 1], ddof=1))

    seeds = [Seeds([measure(run) for run in runs], fixed) for runs, fixed in zip(sides, exact, strict=True)]
    estimate, seeds_alone, both = seeds[0].mean - seeds[1].mean, _spread(seeds), _spread(seeds, image_variance)
    if both is None or seeds_alone is None:
        return Difference(estimate, None, math.sqrt(image_variance), None)
    reach = both[0] * float(stdtrit(min(both[1], 1e9), 1 - ALPHA / comparisons / 2))
    return Difference(estimate, (estimate - reach, estimate + reach), math.sqrt(image_variance), seeds_alone[0])
