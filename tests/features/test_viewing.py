"""protocol.resize and protocol.augment, against the libraries that they follow."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from torchvision import transforms as T

from czsl_bench.config.settings import Protocol
from czsl_bench.data.images import read_image
from czsl_bench.errors import UserError
from czsl_bench.features import crops
from czsl_bench.features.backbones import load_backbone, load_text_encoder, own_framing
from czsl_bench.features.backbones.timm import with_quick_gelu_if_needed
from czsl_bench.features.viewing import Viewing, ViewMaker
from czsl_bench.layers import image_id
from czsl_bench.records import migrations
from support import NOISE, TOY, invoke, plan, sets, train, write
from tiny_models import VISION, tiny_clip, tiny_siglip, tiny_siglip2

SHAPES = [(101, 40), (40, 99), (21, 14), (32, 32)]
FILE = "from torchvision import transforms as T\ntransform = T.Compose([T.RandomResizedCrop(32), T.ColorJitter(0.4)])\n"


def tiny_dinov2(folder):
    transformers.BitImageProcessor(size={"shortest_edge": 37}, crop_size=32).save_pretrained(folder)
    return transformers.Dinov2Model(transformers.Dinov2Config(**VISION))


@pytest.mark.parametrize("make", [tiny_clip, tiny_siglip, tiny_siglip2, tiny_dinov2])
def test_the_backbones_resize_gives_the_features_of_its_own_processor(make, tmp_path):
    torch.manual_seed(0)
    (model := make(tmp_path).eval()).save_pretrained(tmp_path)
    images = [NOISE.resize((12, 9)).resize(shape, Image.Resampling.BICUBIC) for shape in SHAPES]
    inputs = transformers.AutoImageProcessor.from_pretrained(tmp_path)(images, return_tensors="pt")
    expected = (model if make is tiny_dinov2 else model.get_image_features)(**inputs).pooler_output
    framing = own_framing(f"hf:{tmp_path}", 32)
    pixels = torch.tensor(np.stack([crops.centre_view(image, framing) for image in images]))
    found = load_backbone(f"hf:{tmp_path}")(pixels)["pooled"]
    torch.testing.assert_close(found, expected, rtol=0, atol=2**-10 * expected.abs().max().item())


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "vit_base_patch16_224.dino", "vit_base_patch16_siglip_384.webli"])
def test_the_resize_of_a_timm_model_is_timms(name):
    config = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
    resize, crop, *_ = timm.data.create_transform(**config).transforms
    for image in (NOISE.resize(shape) for shape in SHAPES):
        ours = crops.centre_view(image, own_framing(f"timm:{name}", config["input_size"][-1]))
        np.testing.assert_array_equal(ours, crop(resize(image)))


def test_siglip_2_gets_the_tokens_of_its_own_tokenizer(toy, tmp_path):
    torch.manual_seed(0)
    (folder := tmp_path / "model").mkdir()
    (model := tiny_siglip2(folder).eval()).save_pretrained(folder)
    spec = plan("zero-shot", toy, {"protocol.backbone": f"hf:{folder}"}).experiments[0].experiment.model_spec
    method = spec.build(0, torch.device("cpu")).method.eval()
    prompts = [f"a photo of {method.task.attrs[a]} {method.task.objs[o]}" for a, o in method.seen]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(prompts, padding="max_length", max_length=12, return_tensors="pt")["input_ids"]
    expected = torch.nn.functional.normalize(model.get_text_features(ids).pooler_output)
    torch.testing.assert_close(method.embed_pairs(method.seen), expected)
    text = load_text_encoder(f"hf:{folder}", torch.device("cpu"))
    assert not torch.equal(text.token_vectors("red"), text.token_vectors("red", opening=True))


CENTRE = [T.Resize(37), T.CenterCrop(32)]
LITERAL = {
    "flip": [*CENTRE, T.RandomHorizontalFlip()],
    "mild": [*CENTRE, T.RandomHorizontalFlip(), T.RandomPerspective(), T.RandomRotation(5)],
    "randaugment": [T.RandomResizedCrop(32), T.RandomHorizontalFlip(), T.RandAugment()],
    "mine.py": [T.RandomResizedCrop(32), T.ColorJitter(0.4)],
}


@pytest.mark.parametrize("augment", LITERAL)
def test_an_augmentation_is_torchvisions_on_any_number_of_threads(augment):
    NOISE.save(path := Path("noise.png"))
    write("mine.py", FILE)
    make = ViewMaker(Viewing.of(Protocol(backbone="tiny", image_size=32, augment=augment)), 3)
    before = torch.get_rng_state()
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda key: make(path, image_id(path), [key])[0], range(12)))
    assert torch.equal(before, torch.get_rng_state()) and len({view.tobytes() for view in found}) > 1
    for key, view in enumerate(found):
        torch.manual_seed(key)
        np.testing.assert_array_equal(view, T.Compose(LITERAL[augment])(read_image(path, image_id(path))))


def test_a_bank_and_decoded_images_have_the_same_views(toy):
    experiment = plan("compcos", toy, {"protocol.augment": "mild"}).experiments[0].experiment
    ((_, record),) = train("compcos", toy, {"protocol.augment": "mild"})
    images, make = experiment.dataset.images("train"), ViewMaker(experiment.viewing)
    keys = crops.view_keys(torch.tensor(images.keys), 2)[7].tolist()
    expected = load_backbone("tiny")(torch.tensor(np.stack(make(images.paths[7], int(images.keys[7]), keys))))["pooled"]
    np.testing.assert_allclose(experiment.banks["train"].open("pooled").take(np.array([14, 15])), expected, 2e-3, 1e-4)
    plain = plan("compcos", toy).experiments[0].experiment
    assert [plain.banks[part].folder == bank.folder for part, bank in experiment.banks.items()] == [True, True, False]
    assert record["settings"]["protocol"]["augment"] == "mild"


def test_fresh_views_do_not_depend_on_the_workers_or_the_ranks(toy):
    settings = {"protocol.augment": "mild", "protocol.views": "fresh", "method.dropout": 0, "train.optimizer": "sgd"}
    ((_, one),) = train("compcos", toy, settings | {"train.workers": 3})
    ((_, two),) = train("compcos", toy, settings, processes=2)
    assert [entry["losses"] for entry in one["val_curve"]] == [pytest.approx(e["losses"]) for e in two["val_curve"]]


def test_a_transform_file_is_hashed_by_its_code(toy):
    def identity(source, name="mine.py", **more):
        return plan("compcos", toy, {"protocol.augment": str(write(name, source).absolute()), **more}).identities()

    assert identity(FILE) == identity(f"# a note\n{FILE}", "other.py") != identity(FILE.replace("0.4", "0.2"))
    assert identity(FILE, **{"protocol.views": 0}) == plan("compcos", toy, {"protocol.views": 0}).identities()
    invoke("train", "--method", "compcos", "--dataset", toy, *sets(TOY | {"protocol.augment": "other.py"}))
    train("compcos", toy)
    assert "augmentation: other.py" in invoke("table", "--format", "markdown").stdout
    (row,) = [row for row in json.loads(invoke("table", "--format", "json").stdout) if row["id"] in identity(FILE)]
    with pytest.raises(UserError, match="augment=FILE"):
        invoke("reproduce", row["id"])
    invoke("reproduce", row["id"], "--set", "protocol.augment=other.py")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "mine.py"),
        ("x = 1", "defines no `transform`"),
        ("transform = (", "mine.py failed.*SyntaxError"),
        ("import sys\nsys.exit()", "mine.py, line 2, failed"),
        ("def transform(image):\n    return 1 / 0", "mine.py, line 2, failed on .*ZeroDivisionError"),
        (FILE.replace("(32)", "(30)"), "gives 30 x 30 pixels.*asks for 32 x 32"),
        (FILE.replace("T.ColorJitter(0.4)", "T.ToTensor()"), "leave out ToTensor"),
        ("import os\ndef transform(image):\n    os._exit(1)", "ended abruptly"),
        (
            "import os\ndef transform(i):\n    return i.resize((32, 32)).rotate(os.urandom(1)[0])",
            "two views for one seed",
        ),
    ],
)
def test_a_bad_transform_file_is_refused_before_any_training(toy, source, message):
    source and write("mine.py", source)
    with pytest.raises((UserError, FileNotFoundError), match=message):
        plan("compcos", toy, {"protocol.augment": "mine.py"})


def test_clip_starts_from_its_own_views_and_other_backbones_from_imagenets(toy, clip):
    def views_of(settings):
        protocol = plan("compcos", toy, settings).experiments[0].experiment.settings.protocol
        return protocol.resize, protocol.augment

    assert views_of({}) == ("imagenet", "crop") and views_of(clip) == ("backbone", "mild")
    assert views_of(clip | {"protocol.resize": "ImageNet", "protocol.augment": "Crop"}) == ("imagenet", "crop")


def test_imagenets_normalisation_replaces_the_backbones(clip):
    backbone = load_backbone(clip["protocol.backbone"], normalize="imagenet")
    expected = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(T.ToTensor()(NOISE))
    torch.testing.assert_close(backbone.normalized(torch.tensor(np.array(NOISE))[None])[0], expected)
    assert backbone.digest() != load_backbone(clip["protocol.backbone"]).digest()


def test_weights_that_need_quick_gelu_get_it_and_their_old_experiments_are_outdated():
    names = timm.list_pretrained("*clip*")
    need = {
        name for name in names if "QuickGELU" in str(timm.get_pretrained_cfg(name).notes) and "quickgelu" not in name
    }
    assert "vit_base_patch32_clip_224.openai" in need
    assert {name for name in names if re.fullmatch(migrations._facts()["built_with_gelu"], f"timm:{name}")} == need
    for name in [*sorted(need)[:3], "vit_base_patch32_clip_224.laion2b"]:
        assert ("quickgelu" in with_quick_gelu_if_needed(f"timm:{name}")) == (name in need)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("hf:/weights/ViT-L-14.pt", "large-patch14"),
        ("ViT-L-14-336px.pt", "large-patch14-336"),
        ("ViT-B/32", "base-patch32"),
    ],
)
def test_openais_own_file_is_answered_with_its_name_on_the_hub(toy, given, meant):
    with pytest.raises(UserError, match=f"hf:openai/clip-vit-{meant}. Give that"):
        plan("compcos", toy, {"protocol.backbone": given})
