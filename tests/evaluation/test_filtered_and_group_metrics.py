"""The filtered metrics and the groups' accuracies, against a count over every image and candidate."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from czsl_bench import devices
from czsl_bench.evaluation.scorefile import ScoreFile
from support import SHARED, needs_shared

PAIRS = np.array([(attr, obj) for attr in "abcde" for obj in "wxyz"])


def made_up(seed, share):
    """Scores in quarters tie often. The attribute e and the object z are never trained."""
    chance = np.random.default_rng(seed)
    seen = (chance.random(20) < 0.6) & (PAIRS[:, 0] != "e") & (PAIRS[:, 1] != "z")
    labels = chance.integers(20, size=60)
    assume(0 < seen[labels].sum() < 60 and seen.sum() >= 5)
    also = chance.random((60, 20)) < share
    scores = np.round(4 * (chance.normal(size=(60, 20)) + 1.5 * (also | (np.arange(20) == labels[:, None])))) / 4
    return ScoreFile(scores, PAIRS, seen, labels, None, also)


def counted(file, k, filtered):
    """The metrics at one k, and which images are right at the best bias."""
    rows, true = np.arange(60), np.arange(20) == file.labels[:, None]
    offered = ~file.also | true if filtered else np.ones_like(true)
    is_seen, competitors = file.seen[file.labels], offered & ~true

    def biased(bias):
        return file.scores + min(bias, 1e6) * ~file.seen

    def right(bias):
        return ((biased(bias) >= biased(bias)[rows, file.labels, None]) & competitors).sum(1) < k

    def shares_a_word(side):
        same = (PAIRS[:, side] == PAIRS[file.labels, side, None]) & offered
        best = np.where(same, biased(np.inf), -np.inf).max(1, keepdims=True)
        return 100 * np.mean(((biased(np.inf) >= best) & offered & ~same).sum(1) < k)

    kth_seen = np.sort(np.where(offered & file.seen, file.scores, -np.inf))[:, -k]
    gaps = np.sort((kth_seen - file.scores[rows, file.labels] - 1e-4)[~is_seen & right(np.inf)])
    assume(np.isfinite(gaps).all())
    points = [right(bias) for bias in [*gaps[:: max(len(gaps) // 20, 1)], np.inf]]
    seen, unseen = (100 * np.array([point[side].mean() for point in points]) for side in (is_seen, ~is_seen))
    means = 2 * seen * unseen / np.maximum(seen + unseen, 1e-300)
    figures = {"auc": np.trapezoid(seen, unseen) / 100, "hm": means.max(), "seen": seen.max(), "unseen": unseen.max()}
    return figures | {"attr": shares_a_word(0), "obj": shares_a_word(1)}, points[means.argmax()]


@settings(max_examples=30)
@given(st.integers(0, 10**6), st.sampled_from([0.03, 0.12]), st.booleans())
def test_filtered_and_group_metrics_equal_a_brute_force_count(seed, share, as_a_gpu):
    file = made_up(seed, share)
    with devices.simulating_gpu(10**10) if as_a_gpu else nullcontext():
        found = file.figures()
    for k in (1, 3):
        for suffix in ("", "_filtered"):
            expected = counted(file, k, bool(suffix))[0]
            assert {name: found[f"{name}{suffix}@{k}"] for name in expected} == pytest.approx(expected)
    right, (attr, obj) = (
        counted(file, 1, True)[1],
        (np.isin(PAIRS[file.labels, at], PAIRS[file.seen, at]) for at in (0, 1)),
    )
    seen = file.seen[file.labels]
    groups = {"seen_pair": seen, "unseen_pair": ~seen & attr & obj, "new_attr": ~attr & obj, "new_obj": attr & ~obj}
    for name, members in (groups | {"new_both": ~attr & ~obj}).items():
        assert found.get(name) == (pytest.approx(100 * right[members].mean()) if members.any() else None)


@settings(max_examples=5)
@given(st.integers(0, 10**6))
def test_with_one_attribute_for_each_image_filtered_is_standard(seed):
    file = made_up(seed, 0)
    found, plain = file.figures(), replace(file, also=None).figures()
    assert all(found[key.replace("@", "_filtered@")] == value == found[key] for key, value in plain.items())


@needs_shared
def test_scores_that_put_both_true_pairs_first_are_perfect():
    figures = ScoreFile.load(SHARED / "faults/datasets/two-attributes/perfect.npz").figures()
    assert [figures[key] for key in ("auc@1", "auc_filtered@1", "auc_exact_filtered@1")] == pytest.approx([40, 75, 100])
