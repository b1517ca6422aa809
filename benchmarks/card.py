"""Reports the memory that `run --dry-run` estimates for each vision-language method on a 24 GB GPU.

The GPU is simulated, and the CLIP has random weights.
"""

import re
import string
from pathlib import Path

from benchmarks import made_up
from benchmarks.common import report
from benchmarks.prompts import sizes
from czsl_bench.errors import format_size
from czsl_bench.features.backbones import hf
from czsl_bench.launch.resources import Node, ResourceOptions
from czsl_bench.sweeps.plan import Plan
from czsl_bench.sweeps.runner import requests_for
from czsl_bench.sweeps.suites import make_sweep_spec

METHODS = ["zero-shot", "coop", "csp", "dfsp", "troika", "caila", "msci", "cams", "rapr", "tomcat"]
LETTERS = string.ascii_lowercase


def write_vit_l_14(folder):
    """Saves a random CLIP ViT-L/14 whose tokens are single letters, and returns its backbone name."""
    transformers = hf.library("clip")
    tokens = [*LETTERS, *(f"{letter}</w>" for letter in LETTERS), "<|startoftext|>", "<|endoftext|>"]
    transformers.CLIPTokenizer(vocab={token: row for row, token in enumerate(tokens)}, merges=[]).save_pretrained(
        folder
    )
    transformers.CLIPImageProcessor().save_pretrained(folder)
    text, vision = {**sizes(768), "eos_token_id": 2}, {**sizes(1024, 24), "patch_size": 14}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=768)
    transformers.CLIPModel(config).save_pretrained(folder)
    return f"hf:{Path(folder).absolute()}"


def with_names_of_two_tokens(labels):
    """Renames every attribute and object in a labels file to two letters, and returns the file's path."""

    def name(found):
        return "," + "".join(LETTERS[digit] for digit in divmod(int(found[1]), len(LETTERS)))

    Path(labels).write_text(re.sub(r",[ao](\d+)", name, Path(labels).read_text()))
    return labels


def card(_):
    few_images = made_up.MIT_STATES._replace(images=(1262, 600, 800), picture=(40, 30))
    labels = with_names_of_two_tokens(made_up.write_dataset(few_images, Path("card-images")))
    settings = {"protocol.backbone": write_vit_l_14("vit-l-14"), "protocol.words": "random", "preset": "mit-states"}
    plan = Plan(make_sweep_spec(METHODS, [labels], settings, 1))
    for planned, _request in requests_for(plan, ResourceOptions(), [Node(16, 1, 256e9, 24e9)]):
        estimate, train = planned.memory_estimate, planned.experiment.settings.train
        taken = f", with {' and '.join(estimate.savings)}" if estimate.savings else ""
        report(
            f"{planned.entry.name}, a batch of {train.batch_size} in {train.precision}",
            format_size(estimate.memory) + taken,
        )
    for refusal in plan.refused:
        report("refused", refusal)
