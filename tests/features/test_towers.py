"""Methods that own a tower: the docs' example, checkpoints, and all that is done with a run."""

import copy
import json

import numpy as np
import peft
import pytest
import timm
import torch
import torchvision
from torch import nn

from czsl_bench.api import Method, Needs
from czsl_bench.config.precedence import UserSettings
from czsl_bench.errors import UserError
from czsl_bench.experiments.job import Job
from czsl_bench.launch.jobs import run_seed
from czsl_bench.launch.process import prepared_process
from czsl_bench.model import checkpoints
from czsl_bench.model.module import Model
from czsl_bench.plugins import registry
from czsl_bench.runtime.rank import Rank, TrialResources
from czsl_bench.training.trainer import Trainer
from example_files import example_source
from support import PLUGIN, Interrupt, banked, invoke, plan, table_rows, toy_tasks, train, write
from tiny_models import tiny_clip, tiny_siglip

LORA = example_source("lora")
UNFREEZES = (
    PLUGIN.replace("import Method", "import Method, Needs")
    .replace("(Method):\n", "(Method):\n    needs = Needs(image_tower=True)\n\n")
    .replace("self.image(x)", 'self.image(self.image_tower(x)["pooled"])')
    .replace("        self.image =", "        self.image_tower.network.colour.requires_grad_()\n        self.image =")
)


def saved_model(make, folder):
    torch.manual_seed(0)
    folder.mkdir()
    made = make(folder).eval()
    made.save_pretrained(folder)
    return made, f"hf:{folder}"


def lora_spec(toy, settings):
    write("methods/lora.py", LORA)
    return plan("lora", toy, settings).experiments[0].experiment.model_spec


@pytest.mark.parametrize("family", ["clip", "siglip", "torchvision", "timm"])
def test_lora_starts_from_the_models_own_features_and_checkpointing_changes_no_gradient(
    toy, tmp_path, monkeypatch, family
):
    pixels = torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8)
    if family in ("clip", "siglip"):
        network, name = saved_model({"clip": tiny_clip, "siglip": tiny_siglip}[family], tmp_path / "model")
        settings, own = {}, lambda images: network.get_image_features(images).pooler_output
    else:
        own = network = torchvision.models.resnet18().eval()
        state = network.state_dict()
        name, settings, network.fc = f"{family}:resnet18", {"method.layers": ["conv2"]}, nn.Identity()
        monkeypatch.setattr(torchvision.models.ResNet18_Weights, "get_state_dict", lambda *_, **__: state)
        twin = timm.models.resnet18(num_classes=0)
        twin.load_state_dict(network.state_dict())
        monkeypatch.setattr(timm, "create_model", lambda *_, **__: copy.deepcopy(twin))
    gradients, kept = [], []
    for checkpointing in (False, True):
        spec = lora_spec(toy, {"protocol.backbone": name, "train.gradient_checkpointing": checkpointing, **settings})
        model = spec.build(0, torch.device("cpu")).train()
        tower = model.method.image_tower
        kept.append(0)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(kept.pop() + 1) or x, lambda x: x):
            pooled = tower(pixels)["pooled"]
        torch.testing.assert_close(pooled, own(tower.backbone.normalized(pixels)), atol=1e-5, rtol=1e-5)
        if family in ("clip", "siglip"):
            by_blocks = tower.pool(tower.run(tower.run(tower.embed(pixels), [0]), [1], lambda *both: 0 * both[-1]))
            torch.testing.assert_close(by_blocks, pooled, atol=1e-5, rtol=0)
        pooled[:, 0].sum().backward()
        gradients.append({key: p.grad for key, p in tower.named_parameters() if p.requires_grad})
        assert {key for key in model.state_dict() if "tower" in key} == {
            f"method.image_tower.{key}" for key in gradients[-1]
        }
    torch.testing.assert_close(*gradients)
    assert kept[1] < kept[0] / 2 and all(gradient.any() == ("lora_B" in key) for key, gradient in gradients[0].items())


def test_the_docs_example_is_checked_trained_resumed_and_used(own_toy, tmp_path):
    assert len(LORA.splitlines()) < 40 and peft.inject_adapter_in_model.__name__ in LORA
    write("methods/lora.py", LORA)
    name = saved_model(tiny_clip, tmp_path / "model")[1]
    settings = {"protocol.backbone": name, "train.lr": 0.01, "train.eval_every": 2}
    assert "FAIL" not in invoke("check", "lora", "--set", f"protocol.backbone={name}").stdout
    (folder, lora), (_, frozen) = train("lora,compcos", own_toy, settings)
    assert lora["stream"] == frozen["stream"] and lora["marks"]["adapted"] and not frozen["marks"]["adapted"]
    assert {row["ranking"] for row in table_rows()} == {1}
    weights = checkpoints.load_model(folder.model)[0]
    assert sum(map(torch.numel, weights.values())) == lora["parameters"]
    assert [bool(tensor.any()) for key, tensor in weights.items() if "lora_B" in key] == [True] * 4

    experiment, again = banked("lora", own_toy, {**settings, "paths.runs": "again"})
    assert experiment.banks == {}
    with prepared_process(TrialResources()), Trainer(experiment, 0, Rank(TrialResources())) as trainer:
        trainer.fit([Interrupt(1, again.checkpoint)])
    run_seed(Job(experiment, 0, again), TrialResources())
    resumed = json.loads(again.result.read_text())
    assert (resumed["resumed"], resumed["metrics"], resumed["val_curve"]) == ([1], lora["metrics"], lora["val_curve"])

    invoke("export", "lora", "--output", "test.npz")
    file = np.load("test.npz")
    (found,) = json.loads(invoke("predict", "lora", own_toy.parent / file["images"][0], "--bias", 0, "--json").stdout)
    assert found["pairs"][0]["score"] == pytest.approx(file["scores"][0].max(), abs=1e-5)
    invoke("rescore", "lora")
    ((_, opened),) = train("lora", own_toy, {**settings, "protocol.world": "open", "paths.runs": "open"})
    assert [row["test_auc@1"] for row in table_rows() if row["rescored"]] == [opened["metrics"]["test"]["auc@1"]]


def test_a_tower_is_fed_the_views_of_the_bank_and_two_ranks_train_as_one(toy):
    write("methods/plain.py", PLUGIN)
    write("methods/still.py", UNFREEZES.replace("colour.requires_grad_()", "colour"))
    write("methods/thawed.py", UNFREEZES)
    (_, plain), (_, still), (folder, one) = train("plain,still,thawed", toy)
    ((_, two),) = train("thawed", toy, processes=2)
    losses = [[epoch["losses"]["ce"] for epoch in record["val_curve"]] for record in (plain, still, one, two)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)  # the bank rounds to float16
    assert losses[3] == pytest.approx(losses[2], rel=1e-5) and losses[2] != losses[1]
    saved = [key for key in checkpoints.load_model(folder.model)[0] if "tower" in key]
    assert saved == ["method.image_tower.backbone.network.colour.0.weight"]
    with pytest.raises(UserError, match=r"protocol\.finetune"):
        plan("thawed", toy, {"protocol.finetune": True, "protocol.views": 0})


def test_a_towers_statistics_stay_fixed_and_late_unfreezing_is_refused():
    write("methods/thawed.py", UNFREEZES.replace("network.colour", "network[-1]"))
    task = toy_tasks(registry.method_entries("thawed")[0], UserSettings.load())[0]
    model = task.build()
    model.sync_batch_norm()
    model.method.train()
    model(task.batch(0, 2))
    norms = [module for module in model.modules() if hasattr(module, "num_batches_tracked")]
    assert {(type(norm), int(norm.num_batches_tracked)) for norm in norms} == {(nn.BatchNorm2d, 0)}
    model.method.image_tower.network[0].requires_grad_()
    with pytest.raises(UserError, match="unfrozen after"):
        model.state_dict()


def test_synchronised_batch_norm_computes_what_it_replaced():
    class Shifted(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x) + 1

    method = Method.__new__(Method)
    nn.Module.__init__(method)
    method.net = nn.Sequential(Shifted(3), timm.create_model("test_efficientnet"), nn.BatchNorm1d(1000))
    model, images = Model(method, Needs(), None).eval(), torch.randn(2, 3, 32, 32)
    before, keys = method.net(images), list(model.state_dict())
    model.sync_batch_norm()
    kinds = {type(module).__name__ for module in model.modules() if hasattr(module, "running_mean")}
    assert kinds == {"Shifted", "SyncBatchNormAct", "SyncBatchNorm"} and list(model.state_dict()) == keys
    torch.testing.assert_close(method.net(images), before, rtol=1e-6, atol=0)
