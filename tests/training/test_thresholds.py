"""One pass for all thresholds against a pass for each, and both worlds from one training."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from czsl_bench import devices
from czsl_bench.api import Dropping, Method
from czsl_bench.config.settings import Train
from czsl_bench.data.word_vectors import name_vectors
from czsl_bench.launch.jobs import run_seed
from czsl_bench.layers import feasibility, feasibility_thresholds
from czsl_bench.runtime.rank import TrialResources
from czsl_bench.scoring.summarizing import summarize
from czsl_bench.sweeps.runner import announce
from support import SHARED, invoke, needs_shared, plan, train


class Table(Method):
    def __init__(self, seen, scores, rule):
        super().__init__(SimpleNamespace(seen=seen, image_tower=None, text_tower=None), None)
        self.scores, self.rule, self.scored = scores, rule, 0

    def embed_pairs(self, pairs):
        return pairs

    def score(self, images, pairs):
        self.scored += len(images) * len(pairs)
        return self.scores[images][:, pairs[:, 0], pairs[:, 1]]

    def dropping(self):
        return self.rule


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(2, 9), st.sampled_from([-5.1, 0.0, 1.0]), st.booleans())
def test_one_pass_gives_each_thresholds_own_summary(seed, objs, dropped, as_a_gpu):
    """Scores tie often, and a dropped pair may outrank kept ones."""
    chance, attrs = np.random.default_rng(seed), 5
    codes = chance.permutation(attrs * objs)
    seen, unseen = np.sort(codes[:3]), np.sort(codes[3 : chance.integers(4, len(codes) + 1)])
    split = SimpleNamespace(seen=seen, decode=lambda codes: np.stack(np.divmod(codes, objs), axis=1))
    levels = torch.tensor(chance.integers(6, size=(objs, attrs))).float().T
    levels[*split.decode(seen).T] = torch.inf
    scores, labels = (
        torch.tensor(chance.integers(-3, 4, (30, attrs, objs))).float(),
        chance.choice([*seen, *unseen], 30),
    )
    method = Table(torch.tensor(split.decode(seen)), scores, Dropping(levels, dropped))
    options = [None, 2.0, 0.0, 0.5, 5.0, 7.0, 3.0]
    others = torch.tensor(split.decode((labels[:, None] + [1, objs]).ravel() % len(codes))).view(30, 2, 2)
    others[chance.random((30, 2)) < 0.3] = -1
    with devices.simulating_gpu(10**10) if as_a_gpu else nullcontext():
        together = summarize(method, torch.arange(30), labels, split, unseen, options, others)
        assert method.scored == 30 * (len(seen) + len(unseen))
        for option, found in zip(options, together, strict=True):
            (alone,) = summarize(method, torch.arange(30), labels, split, unseen, [option], others)
            for summary in (alone, found):  # with no rival, it means nothing
                summary.best_unseen_rival[np.isinf(summary.unseen_rivals[:, 0])] = 0
                summary.filtered.best_unseen_rival[summary.filtered.unseen_rivals[:, 0] == np.float32(dropped)] = 0
                summary.filtered.best_unseen_rival[np.isinf(summary.filtered.unseen_rivals[:, 0])] = 0
            np.testing.assert_equal(found.arrays(), alone.arrays())


@needs_shared
def test_the_thresholds_include_csps_on_mit_states():
    lists = SHARED / "data/splits/mit-states/compositional-split-natural"
    pairs = {path.stem: [line.split() for line in path.read_text().splitlines()] for path in lists.glob("*_pairs.txt")}
    attrs, objs = (sorted({pair[side] for some in pairs.values() for pair in some}) for side in (0, 1))
    vectors = name_vectors([str(SHARED / "data/glove.6B.300d.subset.txt")], attrs + objs, {}, SHARED, None)
    seen = torch.tensor([(attrs.index(attr), objs.index(obj)) for attr, obj in pairs["train_pairs"]])
    found = feasibility_thresholds(feasibility(*torch.tensor(vectors).split([115, 245]), seen), "authors")
    assert len(found) == 50 and min(abs(threshold - 0.407) for threshold in found) < 1e-3


def test_thresholds_are_in_the_id_of_an_open_row_alone(toy):
    for world, rows in (("closed", 1), ("open", 2)):
        both = [plan("compcos", toy, {"protocol.world": world, "method.thresholds": n}) for n in (9, "authors")]
        assert len(both[0].identities() | both[1].identities()) == rows


def test_a_planned_rescore_is_the_commands(toy):
    train("compcos", toy)
    planned = plan("compcos", toy, rescore=True)
    closed, opened = planned.experiments
    assert (closed.pending(), opened.pending()) == ([], [0])
    announce(planned, opened)
    assert not run_seed(opened.job(0), TrialResources()).get("error")
    ours = json.loads(opened.folders[0].result.read_text())
    opened.folders[0].result.unlink()
    invoke("rescore", closed.experiment.run.identity())
    theirs = json.loads(opened.folders[0].result.read_text())
    assert all(ours[key] == theirs[key] for key in ("metrics", "epoch", "option", "marks", "settings", "content"))
    assert ours["marks"]["rescored"] and ours["settings"]["protocol"]["world"] == "open"


@pytest.mark.parametrize(
    ("schedule", "epochs"), [({}, [3, 6, 9, 10]), ({"eval_from": 5}, [5, 8, 10]), ({"eval_from": 15}, [10])]
)
def test_the_epochs_on_which_val_is_checked(schedule, epochs):
    assert list(filter(Train(epochs=10, eval_every=3, **schedule).validates, range(1, 11))) == epochs
