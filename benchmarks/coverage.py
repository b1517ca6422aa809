"""Simulates how often the 95% interval of `compare` contains the true difference."""

import numpy as np

from benchmarks.common import report
from czsl_bench.evaluation.metrics import Thresholds
from czsl_bench.evaluation.statistics import difference

IMAGES = 700
EXPERIMENTS = 400
RESAMPLES = 60
SKILLS = 1.3, 1.15
SEED_SPREADS = 0.06, 0.12  # the standard deviation of the skill over seeds, about 2 and 3 points of AUC


def _experiment(generator, seeds):
    """Simulates the seeds of two methods on new test images.

    An image's difficulty has three terms: one that is shared, one for each method and one for each seed.
    """
    common = generator.normal(size=(2, IMAGES))
    hopeless = generator.random((2, IMAGES))
    sides = []
    for skill, spread in zip(SKILLS, SEED_SPREADS, strict=True):
        own = 0.8 * common + 0.45 * generator.normal(size=(2, IMAGES))
        runs = []
        for _ in range(seeds):
            level = skill + spread * generator.normal()
            margin = own + 0.4 * generator.normal(size=(2, IMAGES)) + level / 2
            lost = hopeless + 0.1 * generator.normal(size=(2, IMAGES)) > 0.45 + level / 6  # wrong at any bias
            seen, unseen = np.where(lost, -np.inf, margin) * [[1], [-1]]
            runs.append(Thresholds(seen, unseen, unseen - 1e-4))
        sides.append(runs)
    return sides


def coverage(_):
    generator = np.random.default_rng(0)
    areas = np.array([[runs[0].curve().area() for runs in _experiment(generator, 1)] for _ in range(10_000)])
    truth = (areas[:, 0] - areas[:, 1]).mean()
    seeds_alone = [np.std([run.curve().area() for run in runs]) for runs in _experiment(generator, 200)]
    report("Simulated AUC", f"{areas.mean(0).round(1)}, with a spread of {np.round(seeds_alone, 1)} over seeds")
    for seeds in (3, 5, 10):
        intervals = [
            difference(_experiment(generator, seeds), [False] * 2, "auc", resamples=RESAMPLES).interval
            for _ in range(EXPERIMENTS)
        ]
        held = np.mean([low <= truth <= high for low, high in intervals])
        report(f"Coverage at {seeds} seeds", f"{held:.1%} of {EXPERIMENTS}, mean width {np.diff(intervals).mean():.1f}")
