"""Vision-language backbones and prompt methods, on tiny models with random weights."""

import json
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from benchmarks import literal_towers
from czsl_bench.api import Batch, Prompts
from czsl_bench.errors import UserError
from czsl_bench.features.backbones import load_backbone, load_text_encoder
from czsl_bench.model import checkpoints
from czsl_bench.model.made_up import made_up_batch
from host_reads import META, watching
from support import SUITES, invoke, plan, table_rows, train, write
from tiny_models import VISION, tiny_clip, tiny_siglip

CPU = torch.device("cpu")
PIXELS = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)


@pytest.fixture(scope="module", params=[tiny_clip, tiny_siglip])
def model(request, tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("model")
    made = request.param(folder).eval()
    made.logit_scale.data.fill_(2.5)
    made.save_pretrained(folder)
    made.name, made.folder = f"hf:{folder}", folder
    return made


def built(method, toy, model, settings=None):
    experiment = plan(method, toy, {"protocol.backbone": model.name, **(settings or {})}).experiments[0].experiment
    return experiment.model_spec.build(0, CPU).method.eval()


def own_forward(model, prompts):
    tokenizer, images = (
        kind.from_pretrained(model.folder) for kind in (transformers.AutoTokenizer, transformers.AutoImageProcessor)
    )
    text = tokenizer(
        prompts, padding="max_length", max_length=model.config.text_config.max_position_embeddings, return_tensors="pt"
    )
    return model(**text, **images(list(PIXELS), return_tensors="pt"))


def test_untrained_prompts_give_the_models_own_cosines(toy, model):
    zero_shot, coop, csp = (built(name, toy, model, {"method.chunk": 5}) for name in ("zero-shot", "coop", "csp"))
    task, pairs = zero_shot.task, torch.cartesian_prod(torch.arange(4), torch.arange(4))
    output = own_forward(model, [f"a photo of {task.attrs[a]} {task.objs[o]}" for a, o in pairs])
    x = load_backbone(model.name)(torch.tensor(PIXELS))["pooled"]
    scores = [method.score(method.embed_images(x), method.embed_pairs(pairs)) for method in (zero_shot, coop, csp)]
    torch.testing.assert_close(scores[0], output.image_embeds @ output.text_embeds.T, atol=1e-5, rtol=0)
    torch.testing.assert_close(scores[1], scores[2])  # both start from each name's mean token
    assert [name for name, _ in coop.named_parameters()] == ["context"] and not scores[1].allclose(scores[0])
    one_token = (zero_shot.name_lengths[pairs + torch.tensor([0, 4])] == 1).all(1)
    assert one_token.sum() == 12
    torch.testing.assert_close(scores[2][:, one_token], scores[0][:, one_token])
    torch.testing.assert_close(csp.tokens[task.attrs.index("dark grey")], task.text.token_vectors("dark grey").mean(0))

    rows = torch.tensor([0, 5, 7])
    logits = output.logits_per_image[:, task.seen[:, 0] * 4 + task.seen[:, 1]]
    coop = built("coop", toy, model, {"method.mean_tokens": False})
    torch.testing.assert_close(coop(Batch(x, *task.seen[rows].T, rows, rows))["ce"], F.cross_entropy(logits, rows))


@pytest.mark.parametrize(("version", "name"), [(1, "dark grey"), (2, "dark_grey")])
def test_a_released_coop_row_is_not_done_but_its_model_scores_as_it_did(own_toy, model, version, name):
    write(own_toy, own_toy.read_text().replace(",dark grey,", f",{name},"))
    settings = {"protocol.backbone": model.name, "method.mean_tokens": False}
    ((folder, record),) = train("coop", own_toy, settings)
    del record["settings"]["method"]["mean_tokens"]
    write(folder.result, json.dumps(record | {"format": 2, "method_version": version}))
    (row,) = table_rows()
    folder.path.parent.rename(folder.path.parent.with_name(f"coop-{row['id']}"))
    assert row["outdated"] and plan("coop", own_toy, {"protocol.backbone": model.name}).experiments[0].pending() == [0]
    invoke("export", "coop", "--output", "test.npz")
    assert json.loads(invoke("evaluate", "test.npz", "--json").stdout) == pytest.approx(record["metrics"]["test"])


def test_a_step_encodes_each_prompt_once_and_recomputing_changes_no_gradient(toy, model):
    gradients, encoded = [], []
    for kept in (160, 4):
        csp = built("csp", toy, model, {"method.chunk": 4, "method.kept_prompts": kept})
        encoded.append([])
        norm = csp.text.tower.network.encoder.layers[0].layer_norm1
        norm.register_forward_hook(lambda _, __, output: encoded[-1].append(tuple(output.shape[:2])))
        rows = torch.arange(12)
        csp(Batch(torch.eye(12, csp.task.feature_dim), *csp.seen.T, rows, rows))["ce"].backward()
        gradients.append(csp.tokens.grad)
    # CLIP runs the start and the prefix once and each attribute once, and only the object and the end for each pair.
    shared, chunk = ([(1, 4), (4, 1)], (4, 2)) if model.config.model_type == "clip" else ([], (4, 12))
    assert encoded == [shared + 3 * [chunk], shared + 5 * [chunk]] and gradients[0].abs().sum() > 0
    torch.testing.assert_close(*gradients)


def test_words_from_the_text_encoder(toy, model):
    task = built("compcos", toy, model, {"protocol.words": "backbone"}).task
    torch.testing.assert_close(
        F.normalize(task.attr_vectors), own_forward(model, list(task.attrs)).text_embeds, atol=1e-5, rtol=0
    )
    assert load_text_encoder(model.name, CPU).logit_scale == pytest.approx(np.exp(2.5))


def test_both_families_share_a_table(toy, model):
    world = "closed" if model.config.model_type == "clip" else "open"
    settings = {"protocol.backbone": model.name, "protocol.views": 0, "protocol.world": world, "train.epochs": 1}
    results = train("zero-shot,coop,csp,oadis", toy, settings, seeds=2)
    rows = json.loads(invoke("table", "--format", "json").stdout)
    assert {row["method"]: (row["n"], row["missing"], row["ranking"]) for row in rows} == {
        name: (1 if name == "zero-shot" else 2, [], 1) for name in ("zero-shot", "coop", "csp", "oadis")
    }
    assert "nothing to train" in invoke("table").stdout
    saved = {record["method"]: list(checkpoints.load_model(folder.model)[0]) for folder, record in results}
    assert [saved[name] for name in ("zero-shot", "coop", "csp")] == [[], ["method.context"], ["method.tokens"]]
    assert plan("zero-shot", toy, settings, seeds=5).experiments[0].pending() == []


def test_dinov2_pools_its_class_token():
    model = transformers.Dinov2Model(transformers.Dinov2Config(**VISION)).eval()
    processor = transformers.BitImageProcessor(do_resize=False, do_center_crop=False)
    model.save_pretrained("dino"), processor.save_pretrained("dino")
    tokens = model(**processor(list(PIXELS), return_tensors="pt")).last_hidden_state
    backbone = load_backbone(f"hf:{Path('dino').absolute()}")
    pooled, maps = backbone(torch.tensor(PIXELS)).values()
    torch.testing.assert_close((pooled, maps.flatten(1, 2)), (tokens[:, 0], tokens[:, 1:]), atol=1e-4, rtol=0)
    assert not backbone.has_text


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=r"pip install '\.\[hf\]'"):
        load_backbone("hf:any/model")


def test_shared_prompts_equal_whole_ones_for_names_of_any_length(toy, model):
    method, generator = built("zero-shot", toy, model), torch.Generator().manual_seed(0)
    for part_count, prefix_length in ((1, 0), (2, 3), (3, 1)):
        prefix = torch.randn(prefix_length, 24, generator=generator, requires_grad=True)
        names = torch.randn(part_count, 4, 3, 24, generator=generator, requires_grad=True)
        lengths = torch.randint(1, 4, (part_count, 4), generator=generator)
        rows = torch.randint(4, (9, part_count), generator=generator)
        ours = method.text.encode_prompts(Prompts(prefix, list(zip(names, lengths, strict=True)), rows, 4, 4))
        whole = [[prefix, *(names[part, row, : lengths[part, row]] for part, row in enumerate(own))] for own in rows]
        theirs = literal_towers.text_pass(method, list(map(torch.cat, whole)))[0]
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
        torch.testing.assert_close(
            *(torch.autograd.grad(x.sin().sum(), (prefix, names)) for x in (ours, theirs)), atol=1e-5, rtol=1e-4
        )
    vectors = torch.randn(2, 30, 24)  # padding past the backbone's limit is no fault; tokens there are
    lengths = torch.tensor([2, 5])
    torch.testing.assert_close(method.text.encode(vectors, lengths), method.text.encode(vectors[:, :5], lengths))
    with pytest.raises(UserError, match="Shorten the names"):
        method.text.encode(vectors, lengths + 20)


def test_underscores_part_words(own_toy, model):
    own_toy.write_text(own_toy.read_text().replace(",dark grey,", ",Dark_Grey,"))
    joined = plan("zero-shot", own_toy, {"protocol.backbone": model.name}).experiments[0].experiment
    method = joined.model_spec.build(0, CPU).method
    (row,) = [row for row, attr in enumerate(method.task.attrs) if "_" in attr]
    assert torch.equal(method.names[row], method.text.token_vectors("dark grey"))


def test_an_option_applies_before_options_is_asked(toy, model):
    method = built("zero-shot", toy, model, {"protocol.world": "open"})
    pairs = torch.cartesian_prod(torch.arange(4), torch.arange(4))
    kept = method.apply_option(torch.zeros(1, 16), pairs, 2.0)[0] == 0
    assert pairs[kept].tolist() == method.seen.tolist()


def test_the_real_towers_never_wait_for_the_device(toy, model):
    name = "coop" if model.config.model_type == "clip" else "dfsp"  # test_devices.py has all, on a CLIP or a toy
    spec = plan(name, toy, {"protocol.backbone": model.name}).experiments[0].experiment.model_spec
    step, batch = spec.build(0, META).train(), tree_map_only(torch.Tensor, lambda x: x.to(META), made_up_batch(spec, 4))
    with watching() as waits:
        loss = sum(step(batch).values())
        if step.trains:
            loss.backward()
        with torch.no_grad():
            method = step.eval().method
            method.start_scoring()
            method.score(method.embed_images(step.features(batch.x)), method.embed_pairs(method.seen))
    assert waits == []


def test_a_step_through_the_real_text_tower_is_one_graph(toy, model):
    method, rows = built("csp", toy, model, {"method.kept_prompts": 0}), torch.arange(12)
    batch = Batch(torch.eye(12, method.task.feature_dim), *method.seen.T, rows, rows)
    torch.compiler.reset()
    steps = (torch.compile(method, fullgraph=True, backend="eager"), method)
    torch.testing.assert_close(*(torch.autograd.grad(step(batch)["ce"], method.tokens) for step in steps))


@pytest.mark.parametrize("suite", ["clip", "fashion-troika"])
def test_the_suites_of_vision_language_methods_are_valid(toy, model, suite):
    path = SUITES / f"{suite}.toml"
    methods = tomllib.loads(path.read_text())["methods"]
    planned = plan(
        ",".join(methods), toy, {"protocol.backbone": model.name, "authors_protocol": False}, suite=path
    ).experiments
    marks = {item.experiment.run.method: item.experiment.run.marks.adapted for item in planned}
    assert marks == {name: name not in ("zero-shot", "coop", "csp", "compcos", "oadis") for name in methods}
