"""`czsl_bench.load`, `pack`, and the costs of inference."""

import json
import random
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import czsl_bench
from czsl_bench.errors import UserError
from czsl_bench.launch.isolation.global_state import global_settings
from czsl_bench.records import pack_files
from support import PLUGIN, invoke, table_rows, train, write


@pytest.mark.parametrize("method", ["oadis", "troika"])
def test_a_loaded_run_gives_the_records_metrics_and_names(toy, method, clip):
    ((_, record),) = train(method, toy, clip if method == "troika" else {})
    run = czsl_bench.load(method)
    scores, test = run.scores("test"), run.embed("test")
    assert scores.figures() == pytest.approx(record["metrics"]["test"])
    assert [f"{attr} {obj}" for attr, obj in zip(test.attr, test.obj, strict=True)] == [
        Path(x).parent.name for x in test.images
    ]
    assert test.seen.tolist() == scores.seen[scores.labels].tolist() and len(run.embed("train").vectors) == 45
    files = [toy.parent / name for name in test.images[:3]]
    np.testing.assert_allclose(run.embed(files).vectors, test.vectors[:3], atol=5e-3)
    top = run.predict(files[0], top=16, bias=0).set_index(["attr", "obj"])["score"]
    np.testing.assert_allclose(top[list(map(tuple, scores.pairs.tolist()))], scores.scores[0], atol=2e-2)
    assert not run.method.training and set(test.attr) <= set(run.attrs)


def test_load_leaves_the_callers_settings_and_draws_alone(toy):
    ((_, record),) = train("compcos", toy)

    def state():
        return global_settings(), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    torch.set_default_dtype(torch.float64)
    try:
        before = state()
        figures = czsl_bench.load("compcos", "toy", 0).scores("test").figures()
        assert state() == before and figures == pytest.approx(record["metrics"]["test"])
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_costs_of_one_image_are_those_of_its_products(toy):
    write("methods/mine.py", PLUGIN)
    (_, first), (_, second) = train("mine", toy, seeds=2)
    run, flops = czsl_bench.load("mine"), []
    backbone = run._trained.frozen_backbone(torch.device("cpu"))
    for layer in (module for module in backbone.modules() if isinstance(module, torch.nn.Conv2d)):
        layer.register_forward_hook(lambda conv, _, output: flops.append(2 * output.numel() * conv.weight[0].numel()))
    backbone(torch.zeros(1, 32, 32, 3, dtype=torch.uint8))
    (row,) = table_rows()
    assert row["flops"] == sum(flops) + 2 * run.method.image.weight.numel() + 2 * 16 * len(run.scores("test").pairs)
    assert row["total_params"] == first["parameters"] + sum(map(torch.numel, backbone.parameters()))
    assert row["latency"] > 0 and not second["inference"] and row["train_time"] + row["eval_time"] <= row["time"]


@pytest.fixture
def packed(toy, tmp_path, monkeypatch):
    """Made in one folder; the test is then in an empty one, with an empty cache."""
    config = "    class Config(Method.Config):\n        scale: Path = Path('x')\n\n    def __init__"
    source = PLUGIN.replace("    def __init__", config).replace(
        "import torch\n", "import torch\nfrom pathlib import Path\n"
    )
    write(
        "lab/methods/mine.py",
        source.replace("        self.image = nn", "        config.scale.read_text()\n        self.image = nn"),
    )
    write("lab/methods/mine.toml", 'title = "Mine"\n[presets.shapes]')
    monkeypatch.chdir("lab")
    trained = train("mine", toy, {"method.scale": str(write(tmp_path / "lab/scale.txt", "20"))}, seeds=2)
    invoke("pack", "mine", "--output", tmp_path / "elsewhere/mine.zip")
    monkeypatch.chdir(tmp_path / "elsewhere")
    shutil.rmtree(tmp_path / "lab"), shutil.rmtree(tmp_path / "cache")
    return [record for _, record in trained]


def test_a_pack_works_in_an_empty_folder(toy, packed, tmp_path):
    with zipfile.ZipFile("mine.zip") as zipped:
        contents = {name: zipped.read(name) for name in zipped.namelist()}
    assert {"README.txt", "mine.py", "mine.toml", "scale.txt"} <= {Path(name).name for name in contents}
    assert not any(str(tmp_path.parent).encode() in content for content in contents.values())
    assert [row["n"] for row in table_rows("mine.zip")] == [2]
    with pytest.raises(UserError, match="trust_source=True"):
        czsl_bench.load("mine.zip")
    run = czsl_bench.load("mine.zip", toy, 1, trust_source=True)
    assert run.scores("test").figures() == pytest.approx(packed[1]["metrics"]["test"])
    assert "red" in invoke("predict", "mine.zip", toy.parent / "images/red dog/0.png", "--top", 16).stdout
    again = json.loads(invoke("reproduce", "mine.zip", "--data", toy, "--seed", 0, "--json").stdout)
    assert not any(again["differences"].values()) and not any(again["seeds"][0]["difference"].values())


def test_a_bad_pack_is_refused_and_leaves_nothing(packed, tmp_path, monkeypatch):
    whole = Path("mine.zip").read_bytes()
    middle = whole.index(b"vocabulary/seen")
    Path("short.zip").write_bytes(whole[:-30])
    Path("flipped.zip").write_bytes(whole[:middle] + b"X" + whole[middle + 1 :])
    with zipfile.ZipFile(shutil.copy("mine.zip", "leaves.zip"), "a") as zipped:
        zipped.writestr("../outside.txt", "")
    with zipfile.ZipFile("other.zip", "w") as zipped:
        zipped.writestr("photo.txt", "")
    causes = {"short": "damaged", "flipped": "damaged", "leaves": "points outside", "other": "not made by"}
    for name, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            invoke("table", f"{name}.zip")
    monkeypatch.setattr(pack_files, "MAX_BYTES", 1000)
    with pytest.raises(UserError, match="holds at most"):
        czsl_bench.load("mine.zip")
    assert not list(tmp_path.glob("cache/*/packs/*"))
