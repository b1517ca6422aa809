import subprocess
import sys

import pytest

from czsl_bench.config.precedence import UserSettings, parse_assignments
from czsl_bench.config.settings import Protocol, Train
from czsl_bench.errors import UserError
from czsl_bench.plugins import registry
from czsl_bench.plugins.plugin import Plugin
from support import ROOT, invoke, plan, write


def resolved(method="oadis", dataset="shapes", *assignments):
    entry, card = registry.methods()[method][0], registry.dataset_card(registry.datasets()[dataset][0])
    config = UserSettings.load(parse_assignments(assignments))
    return config.resolve(method, registry.method_card(entry), Plugin.read(entry).load().Config, dataset, card)


def test_later_sources_and_more_specific_keys_win():
    assert (resolved().protocol.backbone, resolved().train.epochs) == ("tiny", 20)
    write(
        "bench.toml",
        "\ufeff[methods.oadis.datasets.shapes.train]\r\nlr = 3\r\n[methods.oadis.train]\r\nlr = 2\r\nepochs "
        "= 2\r\n[train]\r\nlr = 1\r\nepochs = 1\r\n",
    )
    assert (resolved().train.lr, resolved().train.epochs) == (3, 2)
    assert (resolved("oadis", "cgqa").train.lr, resolved("tmn").train.lr) == (2, 1)
    assert resolved("oadis", "shapes", "train.lr=4").train.lr == 4


def test_the_defaults_are_the_papers():
    settings = resolved("oadis", "cgqa")
    assert (settings.preset, settings.protocol.backbone, settings.protocol.words) == (
        "mit-states",
        "torchvision:resnet18",
        ("glove",),
    )
    assert (settings.method["channels"], settings.train.lr_milestones) == (2048, (30, 40))
    assert resolved("oadis", "shapes", "preset=vaw-czsl").method["composer"] == "object-conditioned-light"


def test_finetuning_takes_fresh_views_unless_told_otherwise():
    assert resolved("oadis", "shapes", "protocol.finetune=true").protocol.views == "fresh"
    with pytest.raises(UserError, match="has no bank"):
        resolved("oadis", "shapes", "protocol.finetune=true", "protocol.views=4")


def test_keys_in_any_letter_case():
    write("bench.toml", '[Train]\nEpochs = 7\n[METHODS.oadis.Method]\nchannels = 9\n[protocol]\nWorld = "Open"\n')
    assert (resolved().train.epochs, resolved().method["channels"], resolved().protocol.world) == (7, 9, "open")


def test_the_commented_bench_toml_states_the_defaults():
    lines = (ROOT / "bench.toml").read_text().split("# For one method")[0].splitlines()
    write("bench.toml", "\n".join(line.removeprefix("# ") for line in lines if " = " in line or line.startswith("[")))
    settings = resolved()
    assert (settings.protocol, settings.train) == (Protocol(), Train())


@pytest.mark.parametrize(
    ("method", "dataset", "settings", "message"),
    [
        ("oadiss", None, {}, "Did you mean 'oadis'"),
        ("oadis", "mit_states", {}, "Did you mean 'mit-states'"),
        ("oadis", "no/such/folder", {}, "no file or folder"),
        ("oadis", "mit-states", {}, "data fetch mit-states"),
        ("oadis", None, {"train.epoch": 1}, "Did you mean 'train.epochs'"),
        ("oadis", None, {"epochs": 1}, "Did you mean 'train.epochs'"),
        ("oadis", None, {"method.chanels": 1}, "Did you mean 'channels'"),
        ("oadis", None, {"methods.oadiss.train.lr": 1}, "Did you mean 'oadis'"),
        ("oadis", None, {"methods.oadis.datasets.toi.train.lr": 1}, "Did you mean 'toy'"),
        ("oadis", None, {"methods.oadis.protocol.views": 1}, "All methods share"),
        ("oadis", None, {"preset": "ut-zapos"}, "Did you mean 'ut-zappos'"),
        ("oadis", None, {"train.lr": -1}, "train.lr cannot be -1"),
        ("oadis", None, {"train.epochs": True}, "train.epochs cannot be True"),
        ("oadis", None, {"protocol.views": "new"}, "or 'fresh'"),
        ("oadis", None, {"protocol.words": "glove"}, "data fetch glove"),
        ("oadis", None, {"protocol.backbone": "resnet18"}, "torchvision:resnet18, timm:resnet18"),
        ("oadis", None, {"protocol.backbone": "timm:resnet18x"}, "Did you mean"),
        ("csp", None, {}, "needs a backbone with a text side"),
    ],
)
def test_mistakes_name_their_cure(toy, method, dataset, settings, message):
    with pytest.raises(UserError, match=message):
        plan(method, dataset or toy, settings)


def test_missing_weights_say_how_to_get_them(toy, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    write("hub/checkpoints/resnet18-f37072fd.pth", "cut short")  # so that no download is tried
    with pytest.raises(UserError, match=r"Download https://download\.pytorch\.org/models/resnet18-f37072fd\.pth into"):
        plan("oadis", toy, {"protocol.backbone": "torchvision:resnet18"})


@pytest.mark.parametrize("arguments", [["--help"], ["list"], ["status"], ["cache"]])
def test_light_commands_import_neither_torch_nor_ray(arguments):
    write("methods/mine.py", "import torch")
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "czsl_bench", *arguments], capture_output=True, text=True, check=True
    )
    assert not {"torch", "ray"} & {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def test_list_shows_what_is_dropped_in():
    write("methods/mine.py", "raise SystemExit")
    write("datasets/ours.toml", "titel = 'x'")
    listed = invoke("list")
    assert all(name in listed.stdout for name in ("oadis", "mine", "vaw-czsl", "ours"))
    assert "Did you mean 'title'" in listed.stderr
