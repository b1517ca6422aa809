"""Backbones load from the cache or from a folder, and the Hub is asked only for what is missing."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import timm
import torch
from huggingface_hub import constants

from czsl_bench.config.settings import Protocol
from czsl_bench.errors import UserError
from czsl_bench.features.backbones import load_backbone, load_both_sides, own_framing
from czsl_bench.features.backbones.hf import load_tokenizer
from support import train, write

CPU = torch.device("cpu")
PIXELS = torch.randint(256, (2, 160, 160, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def requests_to_the_hub(tmp_path, monkeypatch):
    """A Hub on loopback that has no file, and an empty cache."""
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield asked
        server.shutdown()


def put_in_the_cache(folder, repository):
    root = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    write(root / "refs" / "main", "a" * 40)
    return shutil.copytree(folder, root / "snapshots" / ("a" * 40))


def folder_of(clip):
    return Path(clip["protocol.backbone"].removeprefix("hf:"))


def saved_timm_model(name, folder):
    network = timm.create_model(name).eval()
    Path(folder).mkdir()
    timm.models._hub.save_for_hf(network, folder, safe_serialization=True)
    config = json.loads(Path(folder, "config.json").read_text())
    # timm's models on the Hub have no arguments, so their size follows from the pretrained configuration.
    config.pop("model_args", None)
    config["pretrained_cfg"]["fixed_input_size"] = timm.get_pretrained_cfg(name).fixed_input_size
    write(Path(folder, "config.json"), json.dumps(config))
    return network


def test_a_cached_clip_loads_without_the_hub(clip, requests_to_the_hub):
    put_in_the_cache(folder_of(clip), "made-up/clip")
    backbone, _ = load_both_sides(Protocol(backbone="hf:made-up/clip"), CPU, False)
    assert own_framing("hf:made-up/clip", 32) == own_framing(clip["protocol.backbone"], 32)
    assert backbone.digest() == load_backbone(clip["protocol.backbone"]).digest()
    assert requests_to_the_hub == []


def test_the_hub_is_asked_for_a_tokenizer_that_the_cache_lacks(clip, requests_to_the_hub):
    snapshot = put_in_the_cache(folder_of(clip), "made-up/clip")
    for file in snapshot.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(UserError, match="hf download made-up/clip"):
        load_tokenizer("made-up/clip")
    assert any("tokenizer" in path for path in requests_to_the_hub)
    with pytest.raises(UserError, match=r"vocabulary is missing.*save_pretrained"):
        load_tokenizer(str(snapshot))


@pytest.mark.parametrize("name", ["test_resnet.r160_in1k", "test_vit.r160_in1k"])
def test_a_timm_model_is_the_same_from_the_cache_and_from_a_folder(name, requests_to_the_hub):
    network = saved_timm_model(name, "saved")
    put_in_the_cache("saved", f"timm/{name}")
    cached, saved = load_backbone(f"timm:{name}"), load_backbone("timm:saved")
    expected = network.forward_head(network.forward_features(cached.normalized(PIXELS)), pre_logits=True)
    for backbone in (cached, saved):
        torch.testing.assert_close(backbone(PIXELS)["pooled"], expected)
    assert cached.digest() == saved.digest() and own_framing("timm:saved", 96) == own_framing(f"timm:{name}", 96)
    assert requests_to_the_hub == []


def test_a_timm_folder_that_frames_images_otherwise_has_another_digest():
    saved_timm_model("test_resnet.r160_in1k", "saved")
    before, config = load_backbone("timm:saved").digest(), json.loads(Path("saved/config.json").read_text())
    config["pretrained_cfg"]["crop_pct"] = 0.5
    write("saved/config.json", json.dumps(config))
    assert load_backbone("timm:saved").digest() != before


@pytest.mark.parametrize("given", ["hf:~/model", "timm:~/model", "timm:local-dir:~/model"])
def test_a_folder_in_the_home_trains_and_its_path_stays_out_of_the_record(toy, clip, given, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    if given.startswith("hf"):
        shutil.copytree(folder_of(clip), "model")
    else:
        saved_timm_model("test_resnet.r160_in1k", "model")
    ((_, record),) = train("compcos", toy, {"protocol.backbone": given, "protocol.views": 0, "train.epochs": 1})
    assert record["settings"]["protocol"]["backbone"] == given.partition(":")[0] + ":model" and record["metrics"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf:./nowhere", r"there is no file nowhere/config\.json"),
        ("timm:/no/where", r"there is no file /no/where/config\.json"),
        ("timm:by-transformers", "give hf:by-transformers"),
        ("hf:by-timm", "give timm:by-timm"),
        ("timm:openai", 'set "architecture" to "vit_base_patch32_clip_quickgelu_224"'),
        ("timm:resnet18.tv_in1", "Did you mean 'resnet18.tv_in1k'"),
    ],
)
def test_a_wrong_folder_or_name_gets_advice_that_fits(name, message, requests_to_the_hub):
    write("by-transformers/config.json", '{"model_type": "clip"}')
    write("by-timm/config.json", '{"architecture": "resnet18", "pretrained_cfg": {}}')
    write("openai/config.json", '{"architecture": "vit_base_patch32_clip_224", "pretrained_cfg": {"tag": "openai"}}')
    with pytest.raises(UserError, match=message):
        load_backbone(name)
    assert requests_to_the_hub == []
