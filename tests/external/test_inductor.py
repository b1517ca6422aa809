"""train.compile with its default backend, Inductor, on a CPU. It compiles C++, which takes minutes."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support import TOY, command, needs_programs, records, sets

pytestmark = [pytest.mark.external, needs_programs("g++")]
# Adam would turn the rounding of a gradient near zero into a whole step. The batch size divides the 45 images.
SETTINGS = TOY | {"train.optimizer": "sgd", "train.lr": 1e-3, "train.batch_size": 15, "train.epochs": 3}
# Inductor draws dropout masks in its own way, so the comparison is without dropout.
DROPOUTS = {
    "compcos": ["dropout"],
    "oadis": ["channel_dropout", "word_dropout"],
    "troika": ["adapter_dropout", "head_dropout", "traction_dropout", "dropout"],
}


def trained(method, toy, settings):
    """Returns the record and the saved weights of one seed."""
    shutil.rmtree("runs", ignore_errors=True)
    command("train", "--method", method, "--dataset", toy, *sets(settings))
    (weights,) = Path("runs").rglob("model.safetensors")
    return records()[method, 0], load_file(weights)


@pytest.mark.parametrize("method", DROPOUTS)
def test_inductor_trains_as_the_eager_step_does(toy, method, request, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(Path("inductor").absolute()))
    settings = SETTINGS | {f"method.{name}": 0 for name in DROPOUTS[method]}
    if method == "troika":
        settings |= request.getfixturevalue("clip")
    eager, eager_weights = trained(method, toy, settings)
    compiled, compiled_weights = trained(method, toy, settings | {"train.compile": True})

    assert compiled["notes"] == eager["notes"]  # a step that cannot be compiled runs eagerly, with a note
    assert list(Path("inductor").rglob("*.so"))
    for compiled_epoch, eager_epoch in zip(compiled["val_curve"], eager["val_curve"], strict=True):
        assert compiled_epoch["losses"] == pytest.approx(eager_epoch["losses"], rel=1e-4)
    assert eager["val_curve"][-1]["losses"] != pytest.approx(eager["val_curve"][0]["losses"], rel=1e-3)
    torch.testing.assert_close(compiled_weights, eager_weights, rtol=1e-4, atol=1e-5)
