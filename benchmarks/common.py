"""Helpers that the benchmarks share."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from czsl_bench.config.cards import DatasetCard
from czsl_bench.config.precedence import UserSettings
from czsl_bench.model.building import ModelSpec
from czsl_bench.model.vocabulary import Vocabulary
from czsl_bench.plugins import registry
from czsl_bench.plugins.plugin import Plugin

BACKBONE = "timm:resnet18.tv_in1k"
# The choice of word vectors does not affect the time.
PHOTO_SETTINGS = {"protocol.backbone": BACKBONE, "protocol.words": "random"}


def timed(work, repeats=1):
    """Runs `work` several times, and returns the median wall-clock seconds."""
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return float(np.median(seconds))


def report(work, result):
    print(f"{work}: {result}", flush=True)


def report_ratio(work, baseline, ours):
    report(work, f"baseline {baseline:.4g} s, ours {ours:.4g} s, {baseline / ours:.4g}x")


def command(*arguments, settings=None):
    """Runs a czsl-bench command in a new process, and discards its output."""
    line = [sys.executable, "-m", "czsl_bench", *map(str, arguments)]
    line += [part for key, value in (settings or {}).items() for part in ("--set", f"{key}={value}")]
    subprocess.run(line, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def sweep(runs, method, dataset, seeds, settings, *options):
    """Runs `czsl-bench run`, and returns its seconds and its records. The key "at" is when a record was written."""
    arguments = ["run", "--method", method, "--dataset", dataset, "--seeds", seeds, *options]
    seconds = timed(lambda: command(*arguments, settings={**settings, "paths.runs": runs}))
    return seconds, [
        json.loads(path.read_text()) | {"at": path.stat().st_mtime} for path in Path(runs).rglob("result.json")
    ]


def made_up_vocabulary(attrs, objs, seen, unseen):
    """Returns a random vocabulary with these numbers of attributes, objects, seen pairs and unseen pairs."""
    generator = np.random.default_rng(0)
    codes = generator.permutation(attrs * objs)
    pairs = [np.stack(np.divmod(np.sort(subset), objs), 1) for subset in (codes[:seen], codes[seen : seen + unseen])]
    names = [tuple(map(str, range(count))) for count in (attrs, objs)]
    vectors = generator.normal(0, 0.4, (attrs + objs, 300)).astype(np.float32)
    return Vocabulary(
        *names, vectors, pairs[0], np.full(seen, 24), pairs[1], 512, {"pooled": (512,), "maps": (512, 7, 7)}
    )


def model_spec(method, vocabulary, settings=None):
    """Returns the spec of a method with its MIT-States preset."""
    entry = registry.methods()[method][0]
    plugin, card = Plugin.read(entry), registry.method_card(entry)
    return ModelSpec(
        plugin,
        UserSettings.load(settings).resolve(method, card, plugin.load().Config, "mit-states", DatasetCard()),
        vocabulary,
    )
