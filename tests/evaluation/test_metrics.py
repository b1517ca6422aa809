import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import literal
from czsl_bench.errors import UserError
from czsl_bench.evaluation.metrics import at_val_bias, margin_effect, metrics, right_at, top_pairs
from czsl_bench.evaluation.reduction import Reducer
from czsl_bench.evaluation.scorefile import ScoreFile
from support import SHARED, command, invoke, needs_shared


def made_up(seed, levels=None, images=None, draw=0):
    generator = np.random.default_rng(seed)
    pairs = np.array([(a, o) for a in range(5) for o in range(6)])[
        generator.permutation(30)[: generator.integers(2, 31)]
    ]
    seen = generator.random(len(pairs)) < generator.random()
    seen[:2] = True, False
    generator.random(draw)  # other images of the same pairs
    labels = np.r_[0, 1, generator.integers(len(pairs), size=images or generator.integers(90))]
    shape = len(labels), len(pairs)
    scores = generator.integers(levels, size=shape) / 4 if levels else generator.normal(size=shape)
    scores[np.arange(len(labels)), labels] += generator.integers(3, size=len(labels)) / 4
    return ScoreFile(scores, pairs.astype(str), seen, labels)


def brute_force(file):
    """Straight from the definitions: every image is ranked again for every bias."""
    scores, seen, labels, figures = file.scores, file.seen, file.labels, {}
    seen_image, true, far = seen[labels], scores[np.arange(len(labels)), labels], 1024.0

    def right(k, bias):
        biased = scores + bias * ~seen
        return (biased >= biased[np.arange(len(labels)), labels][:, None]).sum(1) <= k

    for k in (1, 3, 5):
        kth = np.sort(scores[:, seen])[:, -k] if seen.sum() >= k else true - far
        gaps = np.sort((kth - true - 1e-4)[right(k, far) & ~seen_image])
        hits = np.array([right(k, bias) for bias in [*gaps[:: max(len(gaps) // 20, 1)], far]])
        s, u = hits[:, seen_image].mean(1), hits[:, ~seen_image].mean(1)
        figures[f"auc@{k}"] = sum((u[i + 1] - u[i]) * (s[i + 1] + s[i]) / 2 for i in range(len(s) - 1))
        figures[f"hm@{k}"] = max(2 * a * b / (a + b) if a + b else 0 for a, b in zip(s, u, strict=True))
        figures[f"seen@{k}"], figures[f"unseen@{k}"] = s.max(), u.max()
        for side, name in enumerate(["attr", "obj"]):
            same = file.pairs[:, side] == file.pairs[labels, side][:, None]
            top = np.lexsort((same, -(scores + far * ~seen)))[:, :k]  # among equals, the wrong ones come first
            figures[f"{name}@{k}"] = np.take_along_axis(same, top, 1).any(1).mean()
        # A couple counts if some bias makes both its images right.
        edges = np.unique(np.r_[-far, far, (scores - true[:, None]).ravel(), (true[:, None] - scores).ravel()])
        hits = np.array([right(k, bias) for bias in (edges[1:] + edges[:-1]) / 2]).astype(np.float32)
        figures[f"auc_exact@{k}"] = (hits[:, seen_image].T @ hits[:, ~seen_image] > 0).mean()
        s, u = hits[:, seen_image].mean(1, dtype=float), hits[:, ~seen_image].mean(1, dtype=float)
        figures[f"hm_exact@{k}"] = max(2 * a * b / (a + b) if a + b else 0 for a, b in zip(s, u, strict=True))
    return {key: 100 * value for key, value in figures.items()}


@settings(max_examples=120)
@given(st.integers(0, 10**6), st.sampled_from([1, 2, 3, 8, 40]))
def test_agrees_with_brute_force_under_ties(seed, levels):
    file = made_up(seed, levels)
    assert metrics(file.summary()) == pytest.approx(brute_force(file), abs=1e-9)


@settings(max_examples=8)
@given(st.integers(0, 10**6))
def test_agrees_with_brute_force_without_ties(seed):
    file = made_up(seed, images=25)
    assert metrics(file.summary()) == pytest.approx(brute_force(file), abs=1e-9)


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.sampled_from([None, 2, 5]), st.integers(1, 9))
def test_blocks_and_their_order_do_not_matter(seed, levels, width):
    file = made_up(seed, levels)
    pairs, labels = torch.tensor(file.pairs.astype(int)), torch.tensor(file.labels)
    reducer = Reducer(pairs[labels], torch.tensor(file.seen)[labels])
    for seen in (False, True):
        for columns in torch.tensor(np.flatnonzero(file.seen == seen)).flip(0).split(width):
            place = torch.full((len(pairs),), -1).index_put((columns,), torch.arange(len(columns)))[labels]
            for rows in (slice(0, 1), slice(1, None)):
                reducer.add(rows, torch.tensor(file.scores)[rows, columns], pairs[columns], seen, place[rows])
    assert metrics(reducer.summary()) == metrics(file.summary())


def test_a_constant_model_scores_nothing():
    pairs = np.array([(a, o) for a in "abcdef" for o in "uvwxyz"])
    file = ScoreFile(np.ones((36, 36)), pairs, np.arange(36) % 2 == 0, np.arange(36))
    assert set(metrics(file.summary()).values()) == {0}


def test_right_at_is_the_top_k_under_the_bias():
    file = made_up(7, images=80)
    top = np.argsort(-(file.scores + 0.3 * ~file.seen))[:, :3]
    assert (right_at(file.summary(), 3, 0.3) == (top == file.labels[:, None]).any(1)).all()


def brute_force_at_val_bias(val, test, k):
    def accuracies(file, bias):
        biased, seen_image = file.scores + bias * ~file.seen, file.seen[file.labels]
        right = (biased >= np.take_along_axis(biased, file.labels[:, None], 1)).sum(1) <= k
        s, u = 100 * right[seen_image].mean(), 100 * right[~seen_image].mean()
        return (s, u, 2 * s * u / (s + u) if s + u else 0), right & ~seen_image

    biases = [0.0]
    if val.seen.sum() >= k:
        gaps = np.sort(val.scores[:, val.seen])[:, -k] - val.scores[np.arange(len(val.labels)), val.labels] - 1e-4
        gaps = np.sort(gaps[accuracies(val, 1024.0)[1]])
        biases = list(gaps[:: max(len(gaps) // 20, 1)]) or biases
    return accuracies(test, max(biases, key=lambda bias: accuracies(val, bias)[0][2]))[0]


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.sampled_from([None, 2, 8, 40]))
def test_the_metrics_at_the_val_bias_agree_with_brute_force(seed, levels):
    val, test = (made_up(seed, levels, 150, draw) for draw in (0, 1))
    found = at_val_bias(val.summary(), test.summary())
    for k in (1, 3, 5):
        ours = [found[f"{name}_at_val_bias@{k}"] for name in ("seen", "unseen", "hm")]
        assert ours == pytest.approx(brute_force_at_val_bias(val, test, k), abs=1e-9)


def test_evaluate_takes_its_bias_from_a_val_file(tmp_path):
    val, test = (made_up(7, None, 150, draw) for draw in (0, 1))
    val.save(tmp_path / "val.npz"), test.save(tmp_path / "test.npz")
    figures = json.loads(invoke("evaluate", "test.npz", "--val", "val.npz", "--json", "--all-candidates").stdout)
    assert figures["hm_at_val_bias@1"] == pytest.approx(brute_force_at_val_bias(val, test, 1)[2])
    assert (
        f"{figures['hm_at_val_bias@3']:.2f}"
        in invoke("evaluate", "test.npz", "--val", "val.npz", "--all-candidates").stdout
    )


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.sampled_from([None, 2, 8]))
def test_the_predicted_pair_of_each_image(seed, levels):
    file = made_up(seed, levels)
    pairs, is_true = file.pairs.astype(int), np.arange(len(file.seen)) == file.labels[:, None]
    last_to_first = (*np.broadcast_arrays(pairs[:, 1], pairs[:, 0], is_true), -(file.scores + 0.3 * ~file.seen))
    assert (
        top_pairs(file.labelling.summary([file.scores], pairs), 0.3) == pairs[np.lexsort(last_to_first)[:, 0]]
    ).all()


def test_small_scores_get_the_standard_metric_and_a_warning(tmp_path):
    file = made_up(7, images=300)
    small = ScoreFile(file.scores * 1e-6, file.pairs, file.seen, file.labels)
    file.save(tmp_path / "usual.npz"), small.save(tmp_path / "small.npz")
    usual, warned = (invoke("evaluate", name, "--json", "--all-candidates") for name in ("usual.npz", "small.npz"))
    assert json.loads(warned.stdout)["hm@1"] == 0 < json.loads(usual.stdout)["hm@1"]
    assert usual.stderr == "" and "tied or very close" in warned.stderr
    gaps = [json.loads(usual.stdout)[f"hm_exact@{k}"] - json.loads(warned.stdout)[f"hm@{k}"] for k in (1, 3, 5)]
    assert margin_effect(small.summary()) == pytest.approx(max(gaps))


def test_a_model_that_answers_in_words_has_an_exact_hm_and_a_warning():
    pairs = [["red", "cup"], ["blue", "hat"], ["red", "hat"], ["blue", "cup"]]
    np.savez(
        "answers.npz", scores=np.eye(4)[[0, 0, 2, 2]], seen=[True, True, False, False], labels=range(4), pairs=pairs
    )
    result = invoke("evaluate", "answers.npz", "--json")
    found = json.loads(result.stdout)
    assert (found["hm@1"], found["hm_exact@1"]) == (0, 50) and "up to 50.0 points below" in result.stderr


def test_names_may_be_bytes(tmp_path):
    file = made_up(3, images=50)
    arrays, names = {"scores": file.scores, "seen": file.seen, "labels": file.labels}, np.char.add(file.pairs, "é")
    np.savez("bytes.npz", pairs=np.char.encode(names), images=[b"ros\xc3\xa9.jpg"] * 52, **arrays)
    loaded = ScoreFile.load(tmp_path / "bytes.npz")
    assert (loaded.pairs == names).all() and loaded.images[0] == "rosé.jpg"
    np.savez("latin.npz", pairs=np.char.encode(names, "latin-1"), **arrays)
    with pytest.raises(UserError, match="not UTF-8"):
        ScoreFile.load(tmp_path / "latin.npz")


def test_an_example_worked_by_hand():
    scores = [
        [5, 1, 0, 2],  # a red cat, right for a bias below 3
        [0, 4, 1, 3],  # a red dog, below 1
        [3, 0, 2, 0],  # a blue cat, never
        [6, 0, 0, 1],  # a red cat, below 5
        [2, 0, 0, 2.5],  # then blue dogs: above -0.5, 2 and 4
        [0, 3, 0, 1],
        [0, 0, 5, 1],
    ]
    pairs = [("red", "cat"), ("red", "dog"), ("blue", "cat"), ("blue", "dog")]
    np.savez("example.npz", scores=scores, pairs=pairs, seen=[True, True, True, False], labels=[0, 1, 2, 0, 3, 3, 3])
    # Just below those three, and at infinity, (unseen, seen) is (0, 3/4), (1/3, 2/4), (2/3, 1/4) and (1, 0).
    expected = {"auc": 3 / 8, "hm": 2 / 5, "seen": 3 / 4, "unseen": 1, "attr": 4 / 7, "obj": 4 / 7, "auc_exact": 6 / 12}
    figures = json.loads(invoke("evaluate", "example.npz", "--json").stdout)
    assert {name: figures[f"{name}@1"] / 100 for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    "scale",
    [lambda s: s.tanh(), lambda s: (3 * s).softmax(1), lambda s: -300 * (5 - s).square()],
    ids=["cosine", "probability", "distance"],
)
def test_each_kind_of_score_file_against_the_literal_evaluator(scale):
    file = next(file for seed in range(99) if 8 < (file := made_up(seed, images=300)).seen.sum() < len(file.seen) - 8)
    scores = scale(torch.tensor(file.scores))
    np.savez("scores.npz", scores=scores, pairs=file.pairs, seen=file.seen, labels=file.labels)
    theirs = literal.evaluate(scores, *map(torch.tensor, (file.pairs.astype(int), file.seen, file.labels)))
    ours = json.loads(invoke("evaluate", "scores.npz", "--json", "--all-candidates").stdout)
    assert {key: ours[key] for key in theirs} == pytest.approx(theirs, abs=1e-3)


@needs_shared
@pytest.mark.parametrize("name", ["cosine", "probability", "distance", "few-pairs", "weak-model"])
def test_the_answers_of_the_released_evaluator(name):
    expected = json.loads((SHARED / "scores" / "expected.json").read_text())[name]
    printed = invoke("evaluate", SHARED / "scores" / f"{name}.npz", "--json", "--all-candidates").stdout
    assert {key: json.loads(printed)[key] for key in expected} == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("scores", lambda a: a * np.nan, "NaN"),
        ("scores", lambda a: a.T, "shapes disagree"),
        ("labels", lambda a: a - 1, "outside 0"),
        ("labels", lambda a: a * 0, "both seen and unseen"),
        ("labels", lambda a: a + 0.5, "integers"),
        ("pairs", lambda a: a.astype(object), "never loaded"),
        ("pairs", lambda a: np.full_like(a, "x"), "listed twice"),
        ("seen", lambda a: None, "no array 'seen'"),
    ],
)
def test_a_bad_score_file_is_refused(name, change, message, tmp_path):
    arrays = dict(vars(made_up(3, images=50)))
    arrays[name] = change(arrays[name])
    np.savez("bad.npz", **{key: value for key, value in arrays.items() if value is not None})
    with pytest.raises(UserError, match=message):
        ScoreFile.load(tmp_path / "bad.npz")


def test_a_mistake_is_a_message_and_status_2():
    done = command("table", status=2)
    assert (done.stdout, "czsl-bench run" in done.stderr) == ("", True)
