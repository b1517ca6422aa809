"""Images, views, word vectors, backbones and the bank."""

import gzip
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from scipy import stats
from torchvision import transforms

from czsl_bench import draws
from czsl_bench.data import views
from czsl_bench.data.backbones import load_backbone
from czsl_bench.data.images import read_image
from czsl_bench.data.words import name_vectors
from czsl_bench.errors import UserError
from support import invoke, plan, write

NOISE = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 131, 3), dtype=np.uint8))


def test_draws_are_splitmix64():
    assert int(draws.uniform(torch.tensor(0), 1) * 2**53) == 0xE220A8397B1DCDAF >> 11  # its first output for seed 0


@pytest.mark.parametrize(
    ("image", "name", "colour"),
    [
        (Image.new("L", (4, 4), 100), "a.png", (100, 100, 100)),
        (Image.new("I;16", (4, 4), 100 * 257), "a.png", (100, 100, 100)),
        (Image.new("I;16B", (4, 4), 100 * 257), "a.tif", (100, 100, 100)),
        (Image.new("RGB", (4, 4), "red").quantize(), "a.gif", (255, 0, 0)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "a.jpg", (255, 0, 0)),
        (Image.new("RGBA", (4, 4), (9, 9, 9, 0)), "a.png", (255, 255, 255)),
        (Image.new("LA", (4, 4), (0, 255)), "a.png", (0, 0, 0)),
        (Image.new("RGB", (4, 4), (128, 128, 128)), "a.webp", (128, 128, 128)),
    ],
)
def test_image_modes(image, name, colour):
    image.save(name)
    assert read_image(Path(name)).getpixel((1, 1)) == pytest.approx(colour, abs=2)


def test_exif_rotation_is_undone():
    exif = Image.Exif()
    exif[0x0112] = 6
    NOISE.transpose(Image.Transpose.ROTATE_90).save("a.png", exif=exif)
    assert read_image(Path("a.png")).tobytes() == NOISE.tobytes()


def test_cut_and_huge_images_are_refused():
    NOISE.save("a.png")
    content = Path("a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + content[24:29]
    Path("huge.png").write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    Path("cut.png").write_bytes(content[:2000])
    for name, message in (("huge.png", "limit is 250,000,000"), ("cut.png", "damaged")):
        with pytest.raises(UserError, match=message):
            read_image(Path(name))


@pytest.mark.parametrize("size", [(131, 90), (30, 200), (400, 8)])
def test_crops_are_distributed_as_torchvisions(size):
    torch.manual_seed(0)
    image = Image.new("RGB", size)
    theirs = np.array([transforms.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(800)])
    left, top, right, bottom = np.array(
        [views.crop_box(*size, chance) for chance in views.crop_draws(torch.arange(800))]
    ).T
    for ours, column in zip((top, left, bottom - top, right - left), theirs.T, strict=True):
        assert stats.ks_2samp(ours, column, method="asymp").pvalue > 0.001


def test_views_have_torchvisions_pixels():
    assert (views.centre_view(NOISE, 224) == transforms.CenterCrop(224)(transforms.Resize(256)(NOISE))).all()
    for chance in views.crop_draws(torch.arange(6)):
        left, top, right, bottom = views.crop_box(*NOISE.size, chance)
        theirs = np.asarray(transforms.functional.resized_crop(NOISE, top, left, bottom - top, right - left, [32, 32]))
        assert (views.training_view(NOISE, 32, chance) == (theirs[:, ::-1] if chance[2] < 0.5 else theirs)).all()


def test_torchvisions_resnet_gives_its_own_pooled_features(monkeypatch):
    network = torchvision.models.resnet18().eval()
    monkeypatch.setattr(torchvision.models.ResNet18_Weights, "get_state_dict", lambda *_, **__: network.state_dict())
    features = load_backbone("torchvision:resnet18")(torch.tensor(views.centre_view(NOISE, 224))[None])
    network.fc = torch.nn.Identity()
    expected = network(torchvision.models.ResNet18_Weights.IMAGENET1K_V1.transforms()(NOISE)[None])
    torch.testing.assert_close(features.pooled, expected, atol=1e-4, rtol=1e-4)
    assert features.maps.shape == (1, 7, 7, 512)


@pytest.mark.parametrize("name", ["resnet10t", "vit_tiny_patch16_224", "swin_tiny_patch4_window7_224"])
def test_timm_maps_are_channels_last(name, monkeypatch):
    import timm

    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **options: create(name, **options))
    pooled, maps = load_backbone(f"timm:{name}")(torch.tensor(views.centre_view(NOISE, 224))[None])
    assert maps.shape[1] == maps.shape[2] in (7, 14) and maps.shape[3] == pooled.shape[1]


WORDS = {"Red": [9, 9], "red": [1, 2], "Dark": [3, 6], "car": [5, 0]}
LINES = "".join(f"{word} {x} {y}\n" for word, (x, y) in WORDS.items())
BINARY = b"4 2\n" + b"".join(word.encode() + b" " + np.array(v, "<f4").tobytes() + b"\n" for word, v in WORDS.items())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("glove.txt", f"red . . 7 7\n{LINES}".encode()),
        ("fasttext.vec", f"\ufeff4 2\n{LINES}".replace("\n", " \r\n").encode()),
        ("word2vec.bin", BINARY),
        ("word2vec.bin.gz", gzip.compress(BINARY)),
    ],
)
def test_vector_formats_aliases_and_concatenation(name, content):
    Path(name).write_bytes(content)
    vectors = name_vectors([name, "random", name], ["red", "dark_red", "auto"], {"auto": "red car"}, Path(), None)
    assert vectors.shape == (3, 304)
    assert vectors[:, :2].tolist() == vectors[:, -2:].tolist() == [[1, 2], [2, 4], [3, 1]]


def test_all_names_without_a_vector_are_listed():
    write("glove.txt", LINES)
    with pytest.raises(UserError, match=r"(?s)2 names: pink, old car \(old\).*aliases\.csv"):
        name_vectors(["glove.txt"], ["red", "pink", "old car"], {}, Path(), None)


def fill(method, toy, settings=None, show=lambda *_: None):
    planned = plan(method, toy, settings)
    planned.planner.fill_banks([planned.items[0].experiment], show)
    return planned.items[0].experiment


def test_the_bank_holds_the_backbones_features_of_each_view(toy):
    experiment = fill("oadis", toy)
    images, backbone = experiment.dataset.images("train"), load_backbone("tiny")
    chance = views.crop_draws(views.view_keys(torch.tensor(images.keys), 2))[20, 1]
    expected = backbone(torch.tensor(views.training_view(read_image(images.paths[20]), 32, chance))[None])
    for kind, features in expected._asdict().items():
        np.testing.assert_allclose(
            experiment.banks["train"].open(kind).take(np.array([41])), features, rtol=2e-3, atol=1e-4
        )


def test_pooled_methods_need_no_maps_and_cache_removes_banks(toy):
    fill("compcos", toy)
    assert {path.name for path in Path("cache").rglob("*.f16")} == {"pooled.f16"}
    assert "toy train" in invoke("cache").stdout
    invoke("cache", "--remove", "all")
    assert not list(Path("cache").rglob("*.f16"))


def test_an_interrupted_or_damaged_bank_is_completed(toy, caplog):
    whole = (fill("oadis", toy, {"paths.cache": "whole"}).banks["train"].folder / "maps.f16").read_bytes()

    def interrupt(title, done, total):
        if "train" in title and done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fill("oadis", toy, show=interrupt)
    totals = set()
    path = fill("oadis", toy, show=lambda title, done, total: totals.add(total)).banks["train"].folder / "maps.f16"
    assert path.read_bytes() == whole and 0 < totals.pop() < 90 and "is damaged" not in caplog.text
    path.write_bytes(whole[:50] + b"??" + whole[52:-10])
    fill("oadis", toy)
    assert path.read_bytes() == whole and "damaged in 2 chunks" in caplog.text


def test_a_bank_that_will_not_fit_is_not_started(toy, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(UserError, match="Lower protocol"):
        fill("oadis", toy)
    assert not list(Path("cache").rglob("*.f16"))
