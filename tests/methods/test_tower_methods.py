"""Troika, DFSP and CAILA against their formulas, on a narrow CLIP and a narrow SigLIP with random weights."""

from dataclasses import replace

import pytest
import torch
import transformers

from benchmarks import literal_towers
from czsl_bench.config.precedence import UserSettings
from czsl_bench.conformance import checks
from czsl_bench.plugins import registry
from support import toy_tasks

THREE = ["troika", "dfsp", "caila"]
FAMILIES = {"clip": transformers.CLIPConfig, "siglip": transformers.SiglipConfig}
SETTINGS = {
    "troika": {"method.primitive_weight": 0.3, "method.traction_layers": 2},
    "caila": {"method.shift_probability": 0.5},
}


@pytest.fixture(scope="module", params=FAMILIES)
def config(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    depths = {"text_config": {"num_hidden_layers": 2}, "vision_config": {"num_hidden_layers": 2}}
    FAMILIES[request.param](**depths).save_pretrained(folder)
    return lambda settings: UserSettings.load({"protocol.backbone": f"hf:{folder}", **settings})


def task_of(name, config, settings=None, world=0):
    return toy_tasks(registry.methods()[name][0], config({**SETTINGS.get(name, {}), **(settings or {})}))[world]


def shaken(task):
    """In float64, without dropout, and with no trained tensor at zero."""
    model = task.build().double().train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.data += (0.001 if name.endswith("tokens") else 0.05) * torch.randn_like(parameter)
    return model


def with_gradients(model, losses):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return losses, torch.autograd.grad(sum(losses.values()), trained)


@pytest.mark.parametrize("name", THREE)
@pytest.mark.parametrize("world", [0, 1], ids=["closed", "open"])
def test_losses_gradients_and_scores_follow_the_formulas(config, name, world):
    task = task_of(name, config, {"method.chunk": 7, "train.gradient_checkpointing": bool(world)}, world)
    model, batch = shaken(task), task.batch(0, 9)
    model.method.text_tower.tokens_at_once = 20  # so that traction and DFSP's sums take several passes
    plain = shaken(task_of(name, config, world=world))
    plain.load_state_dict(model.state_dict())
    expected = with_gradients(plain, literal_towers.LOSSES[name](plain.method, plain.with_features(batch)))
    torch.testing.assert_close(with_gradients(model, model(batch)), expected, rtol=1e-7, atol=1e-8)
    scores = task.scores(model, slice(5))
    plain.eval()
    expected = literal_towers.SCORES[name](plain.method, task.take(slice(5))["pixels"], task.all_pairs)
    torch.testing.assert_close(scores, expected, rtol=1e-7, atol=1e-8)
    if world:
        method = model.method
        dropped = method.apply_option(scores, task.all_pairs, method.options()[-1])
        lowest = -method.text.logit_scale if name == "troika" else -1
        assert (dropped != scores).any() and (dropped[dropped != scores] < lowest).all() and dropped.isfinite().all()
        seen = (task.all_pairs[:, None] == task.seen).all(2).any(1)
        assert torch.equal(dropped[:, seen], scores[:, seen])


@pytest.mark.parametrize("config", ["siglip"], indirect=True)  # test_methods.py checks every method on a CLIP
def test_check_passes(config):
    quicker = {"method.dropout": 0, "method.traction_layers": 1}
    results = list(checks.check(registry.methods()["troika"][0], config(quicker)))
    assert len(results) >= 7 and [one for one in results if one.fault or one.skipped] == []


@pytest.mark.parametrize("name", THREE)
def test_mixed_precision_stays_near_full_precision(config, name):
    task = task_of(name, config)
    model, batch = shaken(task).float(), task.batch(0, 9)
    with torch.autocast("cpu", torch.bfloat16):
        losses = model(batch)
    assert all(gradient.isfinite().all() for gradient in with_gradients(model, losses)[1])
    full = model(batch)
    assert all(losses[key].item() == pytest.approx(full[key].item(), rel=0.1) for key in full) and losses != full


def test_dfsp_leaves_out_a_name_in_no_pair_and_can_do_without_heldout_names(config):
    task = task_of("dfsp", config, {"method.heldout_names": False})
    vocabulary = task.model_spec.vocabulary
    vectors = vocabulary.vectors[[*range(len(vocabulary.vectors)), 0]]
    task.model_spec = replace(
        task.model_spec, vocabulary=replace(vocabulary, objs=(*vocabulary.objs, "new"), vectors=vectors)
    )
    model, batch = shaken(task), task.batch(0, 9)
    assert model.method.task.heldout is None
    torch.testing.assert_close(model(batch), literal_towers.dfsp(model.method, model.with_features(batch)))
    pixels, pairs = task.take(slice(3))["pixels"], torch.tensor([[0, 6], [1, 1]])
    torch.testing.assert_close(
        task.scores(model, slice(3), pairs), literal_towers.dfsp_scores(model.method, pixels, pairs)
    )


def test_caila_trains_norms_projections_and_the_names_tokens_alone(config):
    model = task_of("caila", config).build()
    method, saved = model.method, model.state_dict()
    in_towers = {key.split(".")[-2] for key in saved if "_tower." in key}
    norms = {"layer_norm1", "layer_norm2", "post_layernorm", "final_layer_norm"}
    assert in_towers == norms | (
        {"pre_layrnorm", "projection"} if method.image_tower.class_tokens else {"layernorm", "head"}
    )
    assert len(method.tokens) == 1 + 5 + 6 + 1  # "attribute", its five letters, six objects, and "object"
    torch.testing.assert_close(method.log_scales.exp(), method.text.logit_scale * torch.tensor([1.0, 20, 20]))


def test_troika_starts_from_the_backbones_own_feature_and_can_keep_the_released_eval_mode(config):
    for setting in (False, True):
        task = task_of("troika", config, {"method.eval_mode_after_first_epoch": setting})
        model, pixels = task.build(), task.take()["pixels"]
        own = task.stand_in.backbone(pixels)["pooled"]
        torch.testing.assert_close(model.method.image_tokens(pixels)[0], own, atol=1e-5, rtol=0)
        modes = []
        for epoch in (0, 1):
            model.train().method.start_epoch(epoch)
            modes.append(model.method.attr_head[1].training)
        assert modes == [True, not setting]
