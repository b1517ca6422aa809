"""`czsl_bench.evaluate` gives what the command gives, however the scores come."""

import json
import random
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

import czsl_bench
from czsl_bench import UserError, evaluate
from czsl_bench.launch.isolation.global_state import global_settings
from made_up_runs import score_file
from support import SHARED, TOY, invoke, needs_shared, write

PROTOCOL = {key: value for key, value in TOY.items() if key.startswith("protocol.")}


def command(*arguments):
    return json.loads(invoke("evaluate", *arguments, "--json").stdout)


def made_up():
    file = score_file(0, 1.5)
    return {"scores": file.scores, "labels": file.labels, "pairs": file.pairs, "seen": file.seen}


@needs_shared
@pytest.mark.filterwarnings("ignore:For these scores")
@pytest.mark.parametrize("path", sorted((SHARED / "scores").glob("*.npz")), ids=lambda path: path.stem)
def test_it_equals_the_command_and_the_known_answers(path):
    values = evaluate(**np.load(path), all_candidates=True)
    expected = json.loads(path.with_name("expected.json").read_text())[path.stem]
    assert values == command(path, "--all-candidates")
    assert {key: values[key] for key in expected} == pytest.approx(expected, abs=0.001)


def test_tensors_lists_indices_and_batches_give_the_same():
    arrays = made_up()
    scores = torch.tensor(arrays.pop("scores")).bfloat16()
    expected = evaluate(scores.double().numpy(), **arrays)
    indices = np.stack([np.unique(names, return_inverse=True)[1] for names in arrays["pairs"].T], axis=1)
    tensors = {name: torch.tensor(array) for name, array in (arrays | {"pairs": indices}).items()}
    lists = {name: array.tolist() for name, array in arrays.items()}
    with_gradient = scores.float().requires_grad_()
    for form in (scores, with_gradient, scores.tolist(), list(scores.float().numpy()), scores.split(7)):
        assert evaluate(form, **tensors) == evaluate(form, **lists) == expected


def test_it_keeps_no_batch_and_changes_nothing_global():
    arrays, earlier = made_up(), []
    scores = arrays.pop("scores")

    def batches():
        for batch in np.array_split(scores, 10):
            assert torch.empty(0).is_meta and all(reference() is None for reference in earlier[:-1])
            earlier.append(weakref.ref(batch := batch.copy()))
            yield batch

    def state():
        return global_settings(), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = state()
    with torch.device("meta"):
        values = evaluate(batches(), **arrays)
    assert state() == before and values == evaluate(scores, **arrays)


def test_it_imports_no_ray_and_writes_nothing(toy, tmp_path):
    program = (
        "import os, sys, torch, czsl_bench; before = dict(os.environ);"
        f"czsl_bench.evaluate(torch.randn(22, 14), dataset={str(toy)!r}, split='val');"
        "assert 'ray' not in sys.modules and os.environ == before"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("scores", lambda x: x.T, r"'scores' is \[\d+, \d+\], but it must be"),
        ("scores", lambda x: x[0], r"'scores' is \[\d+\], but"),
        ("scores", lambda x: [x[:5], x[5:, 1:]], r"'scores' has \d+ columns"),
        ("scores", lambda x: [x[:5]], "'scores' has 5 rows.*do not drop the last batch"),
        ("scores", lambda x: [x, x], "'scores' has more rows"),
        ("scores", lambda x: [(x, x[:, 0])], "'scores' cannot be read as one array"),
        ("scores", lambda x: np.where(x == x.max(), np.nan, x), "'scores' are NaN"),
        ("scores", lambda x: "test.npz", "'scores' is a str"),
        ("labels", lambda x: x + 1000, "'labels' are outside 0 to"),
        ("labels", lambda x: x - 1000, "'labels' are outside 0 to"),
        ("labels", lambda x: x / 1, "'labels' is float64"),
        ("labels", lambda x: None, "needs 'labels'"),
        ("seen", lambda x: x[1:], r"'seen' is \["),
        ("seen", np.flatnonzero, "'seen' holds numbers other than"),
        ("pairs", lambda x: x[:, 0], "'pairs' is <U"),
        ("pairs", lambda x: x[[0] * len(x)], "listed twice in 'pairs'"),
    ],
)
def test_an_error_names_the_argument(name, change, message):
    arrays = made_up()
    with pytest.raises(UserError, match=message):
        evaluate(**arrays | {name: change(arrays[name])})


@pytest.mark.filterwarnings("ignore:For these scores")
@pytest.mark.parametrize("world", ["closed", "open"])
@pytest.mark.parametrize("also", [False, True])
def test_with_a_dataset_it_equals_the_command_in_any_order(own_toy, world, also):
    if also:
        header, *lines = own_toy.read_text().splitlines()
        lines = [f"{line},{'green' if ',red,' in line and not line.endswith('train') else ''}" for line in lines]
        write(own_toy, "\n".join([f"{header},also", *lines]))
    test = czsl_bench.dataset(own_toy, "test", settings=PROTOCOL | {"protocol.world": world})
    scores = torch.randn(len(test), len(test.pairs), generator=torch.manual_seed(0))
    scores[range(len(test)), test.labels] += 1.5
    np.savez("test.npz", scores=scores, labels=test.labels, pairs=test.pair_names, seen=test.seen, images=test.images)
    expected = command("test.npz", "--dataset", own_toy, "--world", world)
    assert ("auc_filtered@1" in expected) == also
    assert evaluate(scores, dataset=test) == evaluate(scores, dataset=own_toy, split="test", world=world) == expected
    labels, images = len(test.pairs) - 1 - test.labels.flip(0), test.images[::-1]
    for pairs in (test.pairs.flip(0), test.pair_names[::-1]):
        assert evaluate(scores.flip(0, 1), labels, pairs, dataset=own_toy, images=images, world=world) == expected
    write("bench.toml", f'[protocol]\nworld = "{world}"')
    assert evaluate(scores.split(5), dataset=own_toy, split="test") == expected


@pytest.mark.filterwarnings("ignore:For these scores")
def test_the_pairs_of_other_splits_are_left_out_or_refused(toy):
    every = czsl_bench.dataset(toy, "test", settings=PROTOCOL | {"protocol.world": "open"})
    scores = torch.randn(len(every), 16, generator=torch.manual_seed(0))
    own = every.seen | torch.isin(torch.arange(16), every.labels)
    closed = evaluate(scores, every.labels, every.pairs, dataset=toy, split="test")
    assert closed == evaluate(scores[:, own], dataset=toy, split="test")
    with pytest.raises(UserError, match=r"2 unseen candidates without an image.*dataset=.*all_candidates=True"):
        evaluate(scores, every.labels, every.pairs, every.seen)
    in_the_open = evaluate(scores, every.labels, every.pairs, every.seen, all_candidates=True)
    assert in_the_open == evaluate(scores, dataset=every) != closed
    for arguments, message in (
        ({"split": "test", "pairs": every.pairs}, "pairs= needs labels="),
        ({}, "split must be 'val' or 'test'"),
        ({"split": "val", "labels": every.labels, "pairs": every.pairs}, "Score exactly the val images"),
        ({"labels": every.labels, "pairs": every.pairs + 1}, "'pairs' has indices outside"),
    ):
        with pytest.raises(UserError, match=message):
            evaluate(scores, dataset=toy, **arguments)
