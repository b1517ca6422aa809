"""Compares CSP's and Troika's steps with their literal forms, and measures Troika's memory, on random towers."""

import time
from dataclasses import replace

import torch

from benchmarks import literal_towers
from benchmarks.common import made_up_vocabulary, model_spec, report, report_ratio
from czsl_bench.features.backbones import hf
from czsl_bench.features.backbones.text_tower import HfTextEncoder, Tokenizer
from czsl_bench.model.made_up import made_up_batch
from czsl_bench.scoring.blockwise import score_blocks
from czsl_bench.system import peak_memory, reset_peak_memory, return_freed_memory

CPU = torch.device("cpu")
_WORDS = 1024
_NO_DROPOUT = {f"method.{kind}dropout": 0 for kind in ("", "adapter_", "head_", "traction_")}


def sizes(width, depth=12):
    """Returns the transformers settings of a tower with this width and depth."""
    heads = width // 64
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": heads,
        "num_hidden_layers": depth,
    }


def built(method, family, text, vision, counts, settings):
    """Returns a model on random towers, and its spec.

    `counts` are the numbers of attributes, objects, training pairs and unseen pairs.
    """
    torch.manual_seed(0)
    transformers = hf.library(family)
    is_clip = family == "clip"
    text = {**text, "vocab_size": _WORDS + 2, "eos_token_id": _WORDS, "bos_token_id": _WORDS + 1, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    config.projection_dim = width = text["hidden_size"]
    towers = transformers.AutoModel.from_config(config).requires_grad_(False).eval()
    tokenizer = Tokenizer(
        lambda words: [int.from_bytes(word.encode()) % 1021 for word in words.split()],
        [_WORDS + 1] if is_clip else [],
        _WORDS,
        0,
    )
    side = settings.get("protocol.image_size", 224)
    shapes = {"pooled": (width,), "pixels": (side, side, 3)}
    spec = model_spec(method, replace(made_up_vocabulary(*counts), feature_dim=width, input_shapes=shapes), settings)
    backbone = hf.HfBackbone(towers, (0.5,) * 3, (0.25,) * 3)
    return spec.build(0, CPU, HfTextEncoder(towers, tokenizer, CPU), backbone).train(), spec


def compare(work, model, batch, literal, repeats):
    """Times the literal step and ours alternately, and reports the lowest CPU time of each and their difference."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    found = {}
    steps = {"literal": lambda: literal(model.method, model.with_features(batch)), "ours": lambda: model(batch)}
    seconds = {name: [] for name in steps}
    for name, step in repeats * list(steps.items()):
        started = time.process_time()
        loss = sum(step().values())
        gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, trained)])
        seconds[name].append(time.process_time() - started)
        found[name] = loss.detach(), gradient
    report_ratio(work, min(seconds["literal"]), min(seconds["ours"]))
    loss, gradient = (
        float((ours - theirs).abs().max() / theirs.abs().max()) for theirs, ours in zip(*found.values(), strict=True)
    )
    report(f"{work}, largest difference over the largest value", f"loss {loss:.1e}, gradient {gradient:.1e}")


def csp_step(_):
    torch.set_num_threads(1)
    model, spec = built("csp", "clip", sizes(768), sizes(64, 1), (115, 245, 1262, 700), {"method.dropout": 0})
    work = "CSP's step at MIT-States' vocabulary, ViT-L/14's text tower"
    compare(work, model, made_up_batch(spec, 128), lambda *both: literal_towers.csp(*both, length=8), 1)


def troika_step(_):
    torch.set_num_threads(1)
    cases = {
        "CLIP ViT-B/32, 146 pairs, batch 8": ("clip", 512, (14, 26, 146, 48), 224),
        "SigLIP B/16 at 64 px, 8 pairs, batch 8": ("siglip", 768, (3, 4, 8, 2), 64),
    }
    for case, (family, width, counts, side) in cases.items():
        settings = {**_NO_DROPOUT, "protocol.image_size": side}
        model, spec = built("troika", family, sizes(width), sizes(768), counts, settings)
        compare(f"Troika's step, {case}", model, made_up_batch(spec, 8), literal_towers.troika, 2)


@torch.no_grad()
def troika_memory(_):
    """Measures how the memory of scoring grows. Narrow towers are enough, because only the growth matters."""
    return_freed_memory()
    settings = {"protocol.image_size": 64, "method.traction_layers": 1}
    model, spec = built("troika", "clip", sizes(128, 2), sizes(128, 2), (128, 128, 1000, 10), settings)
    method, pairs = model.eval().method, torch.cartesian_prod(torch.arange(128), torch.arange(128))
    method.start_scoring()
    embedded = method.embed_images(made_up_batch(spec, 64).x["pixels"])
    for images, candidates in ((64, 1024), (1024, 1024), (64, 16384)):
        repeated = tuple(torch.cat([part] * (images // 64)) for part in embedded)
        reset_peak_memory()
        before = peak_memory()
        for _block in score_blocks(method, repeated, pairs[:candidates]):
            pass
        report(f"Troika scoring {images} images on {candidates} pairs", f"{(peak_memory() - before) / 1e6:.0f} MB more")


def banked_blocks(_):
    """Compares a step from pixels with a step from the banked float16 input of the first trained block.

    The backbone is a random CLIP ViT-B/16.
    """
    torch.set_num_threads(1)
    cases = {
        "RAPR's step, with LoRA on the last two blocks": ("rapr", (3, 4, 8, 2), 32, {"method.blocks": 2}),
        "DFSP's step at UT-Zappos' vocabulary": ("dfsp", (16, 12, 83, 33), 64, {}),
    }
    for work, (method, counts, images, settings) in cases.items():
        model, spec = built(method, "clip", sizes(512), {**sizes(768), "patch_size": 16}, counts, settings)
        batch, tower = made_up_batch(spec, images), model.eval().method.image_tower
        with torch.no_grad():
            banked = {f"block{tower.first_block}": tower.frozen_states(batch.x["pixels"]).half().float()}
        seconds, losses = [], []
        for each in (batch, batch._replace(x=banked)):
            started = time.process_time()
            loss = sum(model(each).values())
            loss.backward()
            seconds.append(time.process_time() - started)
            losses.append(loss.item())
        gap = abs(losses[1] / losses[0] - 1)
        report(
            work, f"from pixels {seconds[0]:.2f} s, from the bank {seconds[1]:.2f} s, {seconds[0] / seconds[1]:.1f}x"
        )
        report(f"{work}, the losses' relative difference", f"{gap:.0e}")
