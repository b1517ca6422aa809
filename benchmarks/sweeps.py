"""Measures whole commands that use Ray, on two cores."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.baseline import Baseline
from benchmarks.common import PHOTO_SETTINGS, report, report_ratio, sweep
from benchmarks.one_core import banked
from czsl_bench.system import usable_cores

_TINY = {"protocol.backbone": "tiny", "protocol.words": "random", "paths.cache": "cache", "preset": "shapes"}


def _write_noise_dataset(folder, images_per_pair):
    generator, rows = np.random.default_rng(0), ["image,attr,obj,set"]
    folder.mkdir()
    for attr, obj in np.ndindex(4, 4):
        for number in range(images_per_pair):
            split = ("val", "test")[attr % 2] if attr == obj else ("val", "test", "train", "train")[number % 4]
            Image.fromarray(generator.integers(256, size=(40, 40, 3), dtype=np.uint8)).save(folder / f"{len(rows)}.jpg")
            rows.append(f"{len(rows)}.jpg,a{attr},o{obj},{split}")
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder / "labels.csv"


def _report_outside(name, records):
    times = {key: sum(record["times"][key] for record in records) for key in ("steps", "eval", "total")}
    outside = 1 - (times["steps"] + times["eval"]) / times["total"]
    report(
        f"Time outside the model, {name}",
        f"{outside:.1%}; evaluation is {times['eval'] / times['total']:.1%}",
    )


def five_seeds(photos):
    torch.set_num_threads(usable_cores())
    baseline = 5 * 6 * Baseline(banked("oadis", photos, "ut-zappos")).epoch_seconds()
    seconds, records = sweep("five", "oadis", photos, 5, {**PHOTO_SETTINGS, "preset": "ut-zappos", "train.epochs": 6})
    report_ratio("The whole command, five seeds of six epochs", baseline, seconds)
    report("Its trials", f"{sorted(round(record['times']['total']) for record in records)} s")
    report("Peak memory of a trial", f"{max(record['hardware']['peak_memory'] for record in records) / 1e9:.2f} GB")
    _report_outside("oadis", records)


def two_trials(photos):
    settings = {**PHOTO_SETTINGS, "train.epochs": 40, "train.eval_every": 4}
    (_, one), (_, two) = (sweep(f"side-{seeds}", "compcos", photos, seeds, settings) for seeds in (1, 2))
    alone, together = (
        max(record["times"]["train"] + record["times"]["eval"] for record in records) for records in (one, two)
    )
    report(
        "Two trials on two cores",
        f"{alone:.1f} s alone, {together:.1f} s together, {2 * alone / together:.2f}x",
    )


def scaling(_):
    found = []
    for images in (100, 1000):
        settings = {**_TINY, "protocol.image_size": 32, "protocol.views": 4, "train.epochs": 5}
        seconds, (record,) = sweep(
            f"runs-{images}", "oadis", _write_noise_dataset(Path(f"noise-{images}"), images), 1, settings
        )
        found.append((seconds, record["times"]["train"] + record["times"]["eval"], record["hardware"]["peak_memory"]))
    ratios = np.divide(found[1], found[0])
    report(
        "16,000 images against 1,600",
        "cold command {:.2f}x, its epochs {:.2f}x, memory {:.2f}x".format(*ratios),
    )


def overhead(_):
    data, settings = _write_noise_dataset(Path("few"), 4), {**_TINY, "protocol.image_size": 16, "train.epochs": 1}
    for processes, trials in ((1, 20), (2, 6)):
        options = ["--processes", processes, "--cpus-per-trial", usable_cores()]  # so that they run one after another
        _, records = sweep(f"overhead-{trials}", "compcos", data, trials, settings, *options)
        each = np.ptp([record["at"] for record in records]) / (trials - 1)
        report(f"Each of {trials} warm trials of one step, on {processes} ranks", f"{each:.3f} s")
