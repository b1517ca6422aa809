"""Measures start-up time and memory with a large feature bank and large embeddings, on synthetic data."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks import made_up
from benchmarks.common import report
from czsl_bench.errors import format_size
from czsl_bench.launch.process import prepared_process
from czsl_bench.runtime.rank import LoneRank, TrialResources
from czsl_bench.scoring import blockwise
from czsl_bench.scoring.evaluator import Evaluator
from czsl_bench.sweeps.plan import Plan
from czsl_bench.sweeps.suites import make_sweep_spec
from czsl_bench.system import peak_memory, reset_peak_memory

_SETTINGS = {"protocol.words": "random", "preset": "mit-states", "paths.cache": "large/cache"}
_SMALL_PICTURES = made_up.MIT_STATES._replace(picture=(40, 30))

# This method reads the same inputs as OADis, and stops after its first step.
_FIRST_STEP = """
import time
from pathlib import Path

from czsl_methods.oadis import OADis


class FirstStep(OADis):
    def after_step(self):
        Path("large/first-step").write_text(str(time.time()))
        raise RuntimeError("The benchmark needs only one step.")
"""

# This method's image embeddings are as large as Troika's or MSCI's. It computes little, so most of the time is spent in
# the harness.
_WIDE = """
import torch

from czsl_bench.api import Method


class Wide(Method):
    class Config(Method.Config):
        memories: int = 1

    def __init__(self, task, config):
        super().__init__(task, config)
        self.image = torch.nn.Linear(task.feature_dim, 768)
        self.tokens = torch.nn.Parameter(torch.randn(config.memories * 257, 768))
        self.attrs = torch.nn.Parameter(torch.randn(len(task.attrs), 768))
        self.objs = torch.nn.Parameter(torch.randn(len(task.objs), 768))

    def embed_images(self, x):
        return self.image(x)[:, None] * self.tokens

    def embed_pairs(self, pairs):
        return self.attrs[pairs[:, 0]] + self.objs[pairs[:, 1]]

    def score(self, images, pairs):
        return images.mean(1) @ pairs.T
"""


@contextmanager
def _made_up_dataset(images):
    """Yields the labels file of a dataset with MIT-States' vocabulary, and deletes all that was written."""
    Path("large").mkdir()
    Path("methods").mkdir(exist_ok=True)
    Path("methods/first_step.py").write_text(_FIRST_STEP)
    Path("methods/wide.py").write_text(_WIDE)
    made_up.write_resnet("large/torch")
    try:
        with mock.patch.dict(os.environ, TORCH_HOME=str(Path("large/torch").absolute())):
            yield made_up.write_dataset(_SMALL_PICTURES._replace(images=images), Path("large/images"))
    finally:
        shutil.rmtree("large")


def _with_made_up_banks(method, labels, settings):
    """Returns the experiment, with random features in its banks. A backbone would take hours to fill them."""
    experiment = Plan(make_sweep_spec([method], [labels], settings, 1)).experiments[0].experiment
    generator = np.random.default_rng(0)
    for bank in experiment.banks.values():
        bank.folder.mkdir(parents=True, exist_ok=True)
        for kind in {"pooled", *experiment.model_spec.frozen_kinds}:
            if bank.is_finished(kind):
                continue
            views = generator.random((256 + bank.chunk_size * bank.views, *bank.shapes[kind])).astype(np.float16)
            for chunk in bank.chunks:
                rows, first = bank.rows(chunk), generator.integers(256)
                bank.write(kind, chunk, views[first : first + (rows.stop - rows.start) * bank.views])
            bank.mark_finished(kind)
    return experiment


def _seconds_to_the_first_step(name, labels, settings):
    line = [sys.executable, "-m", "czsl_bench", name, "--method", "first_step", "--dataset", labels]
    line += ["--seeds", "1"] if name == "run" else []
    line += [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]
    started = time.time()
    done = subprocess.run(line, capture_output=True, text=True)
    if not (note := Path("large/first-step")).exists():
        raise RuntimeError(done.stderr)
    seconds = float(note.read_text()) - started
    note.unlink()
    return seconds


def first_step(_, repeats=3):
    with _made_up_dataset((10_000, 600, 800)) as labels:
        cases = [_SETTINGS | {"protocol.views": views, "paths.runs": "large/runs"} for views in (2, 20)]
        sizes = [format_size(_with_made_up_banks("oadis", labels, case).banks["train"].size("maps")) for case in cases]
        _seconds_to_the_first_step("train", labels, cases[0])  # the first command also looks for duplicate images
        for name in ("train", "run"):
            timings = [[_seconds_to_the_first_step(name, labels, case) for case in cases] for _ in range(repeats)]
            small, large = np.median(timings, axis=0)
            report(
                f"A warm `{name}` of OADis, to the end of its first step",
                f"{small:.1f} s with a bank of {sizes[0]}, {large:.1f} s with {sizes[1]}, {large / small:.2f}x",
            )


def _scored(experiment, split):
    """Returns the CPU seconds of one evaluation, and its peak memory beyond the model."""
    resources = TrialResources()
    with prepared_process(resources), ThreadPoolExecutor(1) as pool:
        rank = LoneRank(resources)
        evaluator = Evaluator(experiment, experiment.model_spec.build(0, rank.device), rank, pool)
        reset_peak_memory()
        before, started = peak_memory(), time.process_time()
        evaluator.summaries(split)
        return time.process_time() - started, peak_memory() - before


def large_embeddings(_):
    """Measures scoring in groups of images against scoring all at once.

    All 13,000 embeddings at once would take 10 or 20 GB, so the comparison uses val's 2,048 images.
    """
    with _made_up_dataset((1262, 2048, 13_000)) as labels:
        for memories, owner in ((1, "Troika"), (2, "MSCI")):
            settings = _SETTINGS | {"protocol.views": 0, "method.memories": memories}
            del settings["preset"]
            experiment = _with_made_up_banks("wide", labels, settings)
            seconds, peak = _scored(experiment, "test")
            report(f"Scoring 13,000 images with embeddings of {owner}'s size", f"{seconds:.1f} s, {format_size(peak)}")
            in_groups, at_once = [], []
            for _repeat in range(3):
                in_groups.append(_scored(experiment, "val"))
                with mock.patch.object(blockwise, "GROUP_BYTES", 10**12):
                    at_once.append(_scored(experiment, "val"))
            ours, whole = (f"{seconds:.2f} s, {format_size(peak)}" for seconds, peak in (min(in_groups), min(at_once)))
            report("The same for 2,048 images", f"in groups {ours}; all at once {whole}")
