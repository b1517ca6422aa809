"""The training set, sampling, a second stage, test-time adaptation, banked blocks and plain text."""

import json
import logging
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from czsl_bench.api import Needs
from czsl_bench.errors import UserError
from czsl_bench.features.backbones import image_tower, load_backbone, load_text_encoder
from czsl_bench.launch.jobs import run_seed
from czsl_bench.launch.process import prepared_process
from czsl_bench.model import checkpoints
from czsl_bench.runtime.rank import Rank, TrialResources
from czsl_bench.training.sampler import Sampler
from czsl_bench.training.trainer import Trainer
from example_files import example_source
from support import PLUGIN, TOY, Interrupt, check_faults, invoke, plan, sets, table_rows, train, write
from tiny_models import tiny_clip, tiny_siglip

PROTOTYPES = example_source("prototypes")
CENTRED = example_source("centred")
# Its weights follow the model's own losses, and its adaptation keeps state of every kind.
EVERYTHING = """
    needs = Needs(adapts=True)
    adapting_batch = 5

    def study(self, training, epoch):
        assert not (self.training or torch.is_grad_enabled())
        pairs = self.embed_pairs(self.seen)
        self.losses = torch.cat([(self.embed_images(b.x) - pairs[b.pair]).norm(dim=1) for b in training.batches()])

    def sample_weights(self, training, epoch):
        return self.losses

    def start_adapting(self, pairs):
        assert not hasattr(self, "pairs")
        self.pairs = pairs

    def score_adapting(self, x):
        scores = self.score(self.embed_images(x), self.embed_pairs(self.pairs))
        self.attrs.data -= torch.autograd.grad(scores.mean(), self.attrs)[0] * torch.rand(())
        return scores
"""


def everything():
    write("methods/mine.py", PLUGIN.replace("import Method", "import Method, Needs") + EVERYTHING)


def exported(run):
    invoke("export", run, "--output", "test.npz")
    return json.loads(invoke("evaluate", "test.npz", "--json").stdout)


def test_the_docs_prototypes_need_no_step(toy):
    write("methods/prototypes.py", PROTOTYPES)
    assert len(PROTOTYPES.splitlines()) < 40 and not check_faults("prototypes")
    (folder, record), (_, second) = train("prototypes", toy, seeds=2)
    assert record["metrics"]["test"]["auc@1"] > 15 and record["marks"]["trained"] and second["seed"] == 1
    experiment = plan("prototypes", toy).experiments[0].experiment
    views = Sampler(torch.zeros(45, 2, dtype=torch.long), 2, 0, Needs()).in_order(0).roles[0].views.numpy()
    expected = experiment.banks["train"].open("pooled").take(2 * np.arange(45) + views).astype(float).mean(0)
    np.testing.assert_allclose(checkpoints.load_model(folder.model)[0]["method.centre"], expected, 1e-5)
    assert not re.search("↗|epochs", invoke("table").stdout)


def test_the_training_set_holds_the_training_images_alone(toy):
    note = "torch.save([training.id, training.attr, [b.x['id'] for b in training.batches([3, 3, 0])]], 'seen')"
    source = PROTOTYPES.replace("import Method", "import Method, Needs").replace("(x - self", "(x['pooled'] - self")
    source = (
        re.sub(r"(def study.*\n)(.+\n)+", rf"\1        {note}\n", source)
        + "\n    needs = Needs(inputs=('pooled', 'id'))\n"
    )
    write("methods/mine.py", source)
    train("mine", toy)
    (ids, attrs, (chosen,)), dataset = torch.load("seen"), plan("mine", toy).experiments[0].experiment.dataset
    assert ids.tolist() == dataset.images("train").keys.tolist() and torch.equal(chosen, ids[[3, 3, 0]])
    assert attrs.tolist() == dataset.split.decode(dataset.split.labels[dataset.split.rows("train")])[:, 0].tolist()


def test_images_are_drawn_in_proportion_to_their_weights_and_get_their_own_partners():
    pairs = torch.cartesian_prod(torch.arange(3), torch.arange(2)).repeat(1000, 1)
    weights = torch.tensor([0, 1, 1, 2, 4, 0]).repeat(1000)
    main, same_attr, same_obj = Sampler(pairs, 4, 0, Needs(partners=True)).epoch(0, weights).roles
    np.testing.assert_allclose((main.images % 6).bincount(minlength=6) / 6000, weights[:6] / 8, atol=0.02)
    assert weights[main.images].all() and len(main.views.unique()) == 4
    for side, partner in enumerate((same_attr, same_obj)):
        same = pairs[partner.images] == pairs[main.images]
        assert same[:, side].all() and not same[:, 1 - side].any()


def test_a_weighted_row_has_its_own_stream_and_a_mark(toy):
    hook = "\n".join(example_source("balanced").splitlines()[-2:]) + "\n"
    write("methods/balanced.py", f"{PLUGIN}\n{hook}"), write("methods/plain.py", PLUGIN)
    write("methods/wrong.py", f"{PLUGIN}\n{hook.replace('1 /', '-1 /')}")
    (_, balanced), (_, plain), (_, wrong) = train("balanced,plain,wrong", toy)
    assert balanced["stream"] != plain["stream"] and "not negative" in wrong["error"]
    assert {row["method"]: row["weighted"] for row in table_rows()} == {
        "balanced": True,
        "plain": False,
        "wrong": False,
    }


def test_every_hook_resumes_exactly_and_works_on_two_ranks(toy):
    everything()
    settings = {"train.epochs": 3, "train.optimizer": "sgd", "train.lr": 0.01}
    train("mine", toy, settings)
    settings |= {"train.init_from": "mine"}
    ((_, whole),) = train("mine", toy, settings)
    job = plan("mine", toy, settings).experiments[0].job(0)
    (folder := job.folder).result.unlink()
    with (
        prepared_process(TrialResources()),
        Trainer(job.experiment, 0, Rank(TrialResources()), parent=job.parent) as trainer,
    ):
        trainer.fit([Interrupt(2, folder.checkpoint)])
    run_seed(job, TrialResources())
    resumed = json.loads(folder.result.read_text())
    assert resumed["resumed"] == [2] and all(resumed[key] == whole[key] for key in ("metrics", "val_curve", "stream"))
    ((_, two),) = train("mine", toy, settings, processes=2)
    assert two["stream"] == whole["stream"] and two["metrics"]["test"] == pytest.approx(whole["metrics"]["test"])
    assert [e["losses"] for e in two["val_curve"]] == [pytest.approx(e["losses"], rel=1e-4) for e in whole["val_curve"]]


def test_a_second_stage_starts_from_its_own_seed_of_the_first(toy, own_toy):
    first = train("compcos", toy, seeds=2)
    later = {"train.init_from": "compcos", "train.lr": 1e-12, "train.weight_decay": 0}
    second = train("compcos", toy, later, seeds=2)
    for (before, _), (after, record) in zip(first, second, strict=True):
        torch.testing.assert_close(*(checkpoints.load_model(folder.model)[0] for folder in (before, after)))
        assert before.path.parent.name.endswith(record["settings"]["train"]["init_from"])
    assert not plan("compcos", toy, later, seeds=2).experiments[0].pending() and "→" in invoke("table").stdout
    invoke("reproduce", second[0][0].path)
    with pytest.raises(UserError, match="has not finished seed 2"):
        plan("compcos", toy, later, seeds=3)
    assert "other shapes" in train("compcos", toy, later | {"method.hidden": 8})[0][1]["error"]
    write("methods/mine.py", PLUGIN)
    assert "shares no tensor" in train("mine", toy, later)[0][1]["error"]
    own_toy.write_text(own_toy.read_text().replace(",train\n", ",val\n", 1))
    with pytest.raises(UserError, match="another split"):
        plan("compcos", own_toy, later)


@pytest.mark.parametrize("world", ["closed", "open"])
def test_the_docs_adapting_method_is_ranked_apart_and_exports_its_figures(toy, world):
    write("methods/centred.py", CENTRED.replace("lr=0.01", "lr=30"))
    assert len(CENTRED.splitlines()) < 40
    (_, adapted), (_, plain) = train("centred,compcos", toy, {"protocol.world": world})
    assert adapted["without_adaptation"]["test"] == plain["metrics"]["test"] != adapted["metrics"]["test"]
    assert adapted["val_curve"] == plain["val_curve"] and len({row["ranking"] for row in table_rows()}) == 2
    assert "without adaptation." in " ".join(invoke("table").stdout.split())
    assert exported("centred") == pytest.approx(adapted["metrics"]["test"])


def test_test_figures_depend_on_neither_val_nor_the_order_of_the_list(own_toy, clip):
    settings = clip | {"train.eval_every": 9, "method.test_lr": 0.01}
    ((_, before),) = train("tomcat", own_toy, settings)
    assert exported("tomcat") == pytest.approx(before["metrics"]["test"]) != before["without_adaptation"]["test"]
    header, *lines = own_toy.read_text().splitlines()
    for line in [line for line in lines if line.endswith(",val")]:
        path = own_toy.parent / line.split(",")[0]
        Image.open(path).point(lambda value: 255 - value).save(path)
    tests = [line for line in lines if line.endswith(",test")]
    own_toy.write_text("\n".join([header, *(line for line in lines if line not in tests), *reversed(tests)]))
    ((_, after),) = train("tomcat", own_toy, settings)
    assert after["metrics"]["test"] == before["metrics"]["test"] and after["metrics"]["val"] != before["metrics"]["val"]


@pytest.mark.parametrize("make", [tiny_clip, tiny_siglip])
def test_a_bank_holds_each_blocks_own_input_and_texts_are_the_models_own(make, tmp_path, caplog):
    (model := make(tmp_path).eval()).save_pretrained(tmp_path)
    backbone, pixels = load_backbone(f"hf:{tmp_path}"), torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8)
    tower = image_tower(backbone)
    for tower.first_block in range(3):
        (banked_input,) = backbone(pixels, [f"block{tower.first_block}"]).values()
        torch.testing.assert_close(banked_input, tower.frozen_states(pixels))
    texts, length = ["a red car", "a photo of " * 9, "dog"], model.config.text_config.max_position_embeddings
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path)(
        texts, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
    )
    with caplog.at_level(logging.WARNING):
        found = load_text_encoder(f"hf:{tmp_path}", torch.device("cpu")).encode_texts(texts)
    torch.testing.assert_close(found, model.get_text_features(**ids).pooler_output)
    assert "cut 1 of 3 texts" in caplog.text


@pytest.mark.parametrize("method", ["dfsp", "rapr"])
def test_banked_blocks_give_the_losses_of_pixels(toy, clip, method):
    settings = clip | {"train.optimizer": "sgd", "train.lr": 1e-4, "train.epochs": 1}
    told = invoke("run", "--dry-run", "--method", method, "--dataset", toy, *sets(TOY | settings)).stdout
    assert f"would save {2 if method == 'dfsp' else 1} of the 2 image blocks in every pass, and take 109.3 kB" in told
    ((_, plain),), ((folder, record),) = (
        train(method, toy, settings | {"train.bank_blocks": on}) for on in (False, True)
    )
    assert record["val_curve"][0]["losses"] == pytest.approx(plain["val_curve"][0]["losses"], rel=2e-3)
    assert record["stream"] == plain["stream"] and exported(folder.path) == pytest.approx(record["metrics"]["test"])
    invoke("predict", folder.path, next(toy.parent.rglob("*.png")))


def test_a_bank_cannot_stand_in_for_what_trains_or_for_fresh_views(toy, clip):
    unfreeze = "self.image_tower.network.encoder.layers[0].requires_grad_()"
    source = "from czsl_methods.rapr import RAPR\nclass Mine(RAPR):\n"
    source += f" def __init__(self, *given): super().__init__(*given); {unfreeze}\n"
    write("methods/mine.py", source)
    settings = clip | {"train.bank_blocks": True}
    assert "lies before its last blocks" in train("mine", toy, settings)[0][1]["error"]
    with pytest.raises(UserError, match="No bank can hold fresh views"):
        plan("rapr", toy, settings | {"protocol.views": "fresh"})
    assert plan("compcos", toy, settings).identities() == plan("compcos", toy, clip).identities()


def test_check_takes_a_datasets_names(toy):
    lookup = "        [{'red': 1, 'green': 1, 'blue': 1, 'dark grey': 1}[name] for name in task.attrs]\n"
    write("methods/mine.py", PLUGIN.replace("        self.image = nn", f"{lookup}        self.image = nn"))
    assert "give --dataset" in check_faults("mine")["shapes"]
    assert "FAIL" not in invoke("check", "mine", "--dataset", toy).stdout and not Path("runs").exists()
