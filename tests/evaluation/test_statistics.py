import numpy as np
import pytest
from scipy import stats

from czsl_bench.evaluation.metrics import Thresholds
from czsl_bench.evaluation.statistics import Outlook, Seeds, difference, tied_with_best, welch_p


def test_welch_and_holm_against_scipy():
    generator = np.random.default_rng(0)
    for _ in range(100):
        rows = [
            generator.normal(generator.uniform(0, 4), generator.uniform(0.3, 1.5), generator.integers(2, 8))
            for _ in range(5)
        ]
        best = int(np.argmax([row.mean() for row in rows]))
        p = np.array([stats.ttest_ind(rows[best], row, equal_var=False).pvalue for row in rows])
        assert [welch_p(Seeds(list(rows[best])), Seeds(list(row))) for row in rows] == pytest.approx(p)
        adjusted = np.empty(5)
        adjusted[p.argsort()] = np.maximum.accumulate(np.sort(p) * [4, 3, 2, 1, 1])
        residuals = [np.concatenate([rows[best] - rows[best].mean(), row - row.mean()]) for row in rows]
        near = [
            rows[best].mean() - row.mean() <= 2 * both.std(ddof=2) for row, both in zip(rows, residuals, strict=True)
        ]
        means = np.array([np.mean(row) for row in rows])
    assert tied_with_best([Seeds(list(row)) for row in rows]) == list(means >= means[(adjusted > 0.05) & near].min())


def test_if_an_experiment_is_bold_so_is_every_better_one():
    best, steady, noisy, far = (
        Seeds([mean - std, mean, mean + std]) for mean, std in [(24, 0.1), (23.2, 0.1), (22.3, 3), (9, 1)]
    )
    assert tied_with_best([best, steady, far]) == [True, False, False]
    assert tied_with_best([best, steady, noisy, far]) == [True, True, True, False]
    weak = Seeds([7.0, 9.4]), Seeds([0.2, 0.2])
    assert welch_p(*weak) > 0.05 and tied_with_best(weak) == [True, False]
    assert welch_p(Seeds([1, 2, 4]), Seeds([9], exact=True)) == pytest.approx(stats.ttest_1samp([1, 2, 4], 9).pvalue)
    assert tied_with_best([Seeds([1]), Seeds([9, 8]), Seeds([9, 7])]) == [False, True, True]
    assert tied_with_best([Seeds([1]), Seeds([9]), Seeds([9]), Seeds([8, 7])]) == [False, True, True, False]


def test_the_interval_against_delong_and_welch():
    generator = np.random.default_rng(1)
    seen, unseen = generator.normal(size=300), generator.normal(size=400)

    def run(skill):
        own = unseen + generator.normal(size=400)
        return Thresholds(seen + generator.normal(size=300) + skill + generator.normal(0, 0.05), own, own)

    sides = [[run(skill) for _ in range(4)] for skill in (0.5, 0.2)]
    wins = np.array([[100.0 * (r.seen[:, None] > r.unseen) for r in runs] for runs in sides])
    gap, per_seed = wins[0].mean(0) - wins[1].mean(0), wins.mean((2, 3))
    image_variance, seed_variances = gap.mean(1).var() / 300 + gap.mean(0).var() / 400, per_seed.var(1, ddof=1) / 4
    variance = image_variance + seed_variances.sum()
    for comparisons in (1, 6):
        found = difference(sides, [False, False], "auc_exact", comparisons, resamples=2000)
        reach = stats.t.ppf(1 - 0.025 / comparisons, variance**2 / (seed_variances**2 / 3).sum()) * variance**0.5
        assert found.estimate == pytest.approx(gap.mean())
        assert found.interval[1] - found.estimate == pytest.approx(reach, rel=0.05)


def test_seeds_needed_against_the_noncentral_t_and_simulation():
    n = np.arange(2, 100)
    for size in (0.5, 0.8, 1.0):
        power = stats.nct.sf(stats.t.ppf(0.975, 2 * n - 2), 2 * n - 2, size * np.sqrt(n / 2))
        assert Outlook(0, [1, 1], 0.05).seeds_needed(size) == n[power >= 0.8][0]
    outlook, generator = Outlook(0.2**2, [1.0, 0.5**2], 0.05), np.random.default_rng(0)
    seeds = outlook.seeds_needed(1.0)
    first, second = generator.normal(1, 1, (4000, seeds)), generator.normal(0, 0.5, (4000, seeds))
    gaps = first.mean(1) - second.mean(1) + generator.normal(0, 0.2, 4000)
    errors = np.sqrt(0.2**2 + (first.var(1, ddof=1) + second.var(1, ddof=1)) / seeds)
    assert np.mean(gaps / errors > 2.0) == pytest.approx(0.81, abs=0.03)
    floor = 0.2 * (stats.norm.ppf(0.975) + stats.norm.ppf(0.8))
    assert outlook.settles() == pytest.approx(floor, rel=1e-4)
    assert outlook.seeds_needed(0.99 * floor) is None and outlook.seeds_needed(1.01 * floor) > 1000


def test_image_variance_that_differs_between_seeds_averages_out():
    generator = np.random.default_rng(2)

    def run(seen, unseen):
        return Thresholds(seen, unseen, unseen)

    apart = [[run(*generator.normal(size=(2, 300))) for _ in range(4)] for _ in range(2)]
    alike = [[runs[0]] * 4 for runs in apart]
    apart, alike = (difference(sides, [False, False], "auc_exact") for sides in (apart, alike))
    assert apart.outlook.image_variance < 0.2 * apart.image_error**2
    assert alike.outlook.image_variance == pytest.approx(alike.image_error**2)
