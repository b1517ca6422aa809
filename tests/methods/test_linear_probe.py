"""The probe against scikit-learn's scaler and logistic regression."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler

from czsl_bench.api import Batch, Task
from czsl_methods.linear_probe import LinearProbe
from support import table_rows, train

PAIRS = torch.cartesian_prod(torch.arange(3), torch.arange(4))


def test_its_losses_and_scores_are_those_of_two_logistic_regressions():
    torch.manual_seed(0)
    x = {"pooled": 5 + 3 * torch.randn(60, 8), "stage1": torch.randn(60, 3, 4, 5)}
    x["pooled"][:, 0] = 2
    pair, words, shapes = torch.arange(60) % 12, torch.zeros(7, 1), {name: x[name].shape[1:] for name in x}
    task = Task(
        tuple("abc"), tuple("wxyz"), words[:3], words[3:], PAIRS, pair.bincount(), "closed", None, 8, None, shapes
    )
    method = LinearProbe(task, LinearProbe.Config(attr_reads=["stage1", "pooled"]))
    batches = [
        Batch({name: x[name][rows] for name in x}, *PAIRS[pair[rows]].T, pair[rows], rows)
        for rows in (*torch.arange(60).split(25), torch.arange(60))
    ]
    method.study(SimpleNamespace(batches=lambda: batches[:-1]), 0)

    features = {"attr": np.hstack([x["pooled"], x["stage1"].numpy().reshape(60, 3, 20).mean(2)]), "obj": x["pooled"]}
    chances = {}
    for side, name in enumerate(features):
        scaled, labels = StandardScaler().fit_transform(features[name]), PAIRS[pair, side]
        fitted = LogisticRegression().fit(scaled, labels)
        weights = {"weight": torch.tensor(fitted.coef_), "bias": torch.tensor(fitted.intercept_)}
        getattr(method, f"{name}_probe").linear.load_state_dict(weights)
        chances[name] = fitted.predict_proba(scaled)
        assert method(batches[-1])[name].item() == pytest.approx(log_loss(labels, chances[name]), rel=1e-5)
    scores = method.score(method.embed_images(x), method.embed_pairs(PAIRS)).detach()
    both = chances["attr"][:, :, None] * chances["obj"][:, None]
    np.testing.assert_allclose(scores.exp(), both.reshape(60, 12), rtol=1e-4)


def test_a_probe_on_earlier_stages_is_ranked_apart(toy):
    train("linear-probe", toy)
    for reads in (["stage1", "stage2"], ["stage2", "stage1"]):
        train("linear-probe", toy, {"method.attr_reads": reads})
    pooled, stages = sorted(table_rows(), key=lambda row: len(row["reads_from_backbone"]))
    assert pooled["ranking"] != stages["ranking"] and stages["reads_from_backbone"] == ["pooled", "stage1", "stage2"]
