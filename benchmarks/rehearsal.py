"""Takes datasets of the published sizes from `data fetch` to `table`, and reports each command's time and memory.

    python -m benchmarks.rehearsal compositional_split_natural.tar.gz

MIT-States and UT-Zappos have the real names, labels and splits of that archive. VAW-CZSL has synthetic ones with the
published counts. All pixels are noise, so the metrics mean nothing. docs/reference/full-size.md has the measurements.
"""

import argparse
import contextlib
import io
import json
import re
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

from czsl_bench.data.standard import METADATA, PAIR_LISTS, read_metadata

DATASETS = ("mit-states", "ut-zappos", "vaw-czsl")
SETTINGS = {
    "paths.cache": "cache",
    "protocol.backbone": "tiny",
    "protocol.words": "random",
    "protocol.image_size": 32,
    "protocol.views": 1,
    "train.epochs": 1,
}
# At this size, the tiny backbone gives feature maps of 7 x 7, as a ResNet does at 224 pixels.
SIZE_FOR_REAL_MAPS = 112
PICTURE_SIDE = 40
VAW_ATTRS, VAW_OBJS, VAW_SEEN_PAIRS = 440, 541, 11_175
# For each split: its seen pairs, its unseen pairs and its images.
VAW_SPLITS = {"train": (VAW_SEEN_PAIRS, 0, 72_203), "val": (2121, 2322, 9524), "test": (2449, 2470, 10_856)}
SECONDS_BETWEEN_SAMPLES = 0.5


def write_pictures(archive, names):
    generator = np.random.default_rng(0)
    for name in names:
        noise = generator.integers(256, size=(PICTURE_SIDE, PICTURE_SIDE, 3), dtype=np.uint8)
        file = io.BytesIO()
        Image.fromarray(noise).save(file, "JPEG", quality=30)
        archive.writestr(name, file.getvalue())


def published_rows(splits, folder):
    with tarfile.open(splits) as archive:
        Path("metadata.t7").write_bytes(archive.extractfile(f"{folder}/{METADATA}").read())
    return read_metadata(Path("metadata.t7"))


def write_mit_states(archive, splits):
    """The published archive has spaces in its folders' names, where the metadata has underscores."""
    paths = (row["image"].split("/") for row in published_rows(splits, "mit-states"))
    write_pictures(archive, (f"release_dataset/images/{folder.replace('_', ' ')}/{name}" for folder, name in paths))


def write_ut_zappos(archive, splits):
    write_pictures(archive, (f"ut-zap50k-images/{row['_image']}" for row in published_rows(splits, "ut-zap50k")))


def write_vaw_czsl(archive):
    codes = np.random.default_rng(0).permutation(VAW_ATTRS * VAW_OBJS)
    unused_codes, rows = codes[VAW_SEEN_PAIRS:], []
    for split, (seen, unseen, images) in VAW_SPLITS.items():
        listed = [*codes[:seen], *unused_codes[:unseen]]
        unused_codes = unused_codes[unseen:]
        pairs = [(f"a{code // VAW_OBJS}", f"o{code % VAW_OBJS}") for code in listed]
        archive.writestr(f"vaw-czsl/{PAIR_LISTS[split]}", "".join(f"{attr}+{obj}\n" for attr, obj in pairs))
        for number in range(images):
            attr, obj = pairs[number % len(pairs)]
            rows.append({"image": f"{len(rows)}.jpg", "attr": attr, "obj": obj, "set": split})
    torch.save(rows, "metadata.t7")
    archive.write("metadata.t7", f"vaw-czsl/{METADATA}")
    write_pictures(archive, (f"vaw-czsl/images/{row['image']}" for row in rows))


def write_archives(dataset, splits):
    """Returns the arguments that give the dataset's archives to `data fetch`."""
    with zipfile.ZipFile("made-up.zip", "w") as archive:
        if dataset == "vaw-czsl":
            write_vaw_czsl(archive)
            return ["--from", "made-up.zip"]
        write_images = write_mit_states if dataset == "mit-states" else write_ut_zappos
        write_images(archive, splits)
    return ["--from", "made-up.zip", "--from", splits]


class Usage:
    """Follows a command and all its descendants. Linux keeps each process's peak memory, so no peak is missed."""

    def __init__(self, pid):
        self.command = psutil.Process(pid)
        self.cpu_seconds = {}
        self.largest_process = 0
        self.all_processes = 0

    def sample(self):
        together = 0
        for process in [self.command, *self.command.children(recursive=True)]:
            with contextlib.suppress(psutil.Error, OSError):
                self.cpu_seconds[process] = sum(process.cpu_times()[:2])
                together += process.memory_full_info().pss
                if peak := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text()):
                    self.largest_process = max(self.largest_process, int(peak[1]) * 1024)
        self.all_processes = max(self.all_processes, together)


def measure(dataset, phase, *arguments, settings=None):
    """Runs one command, prints a line of the table, and returns the command's standard output."""
    line = [sys.executable, "-m", "czsl_bench", *map(str, arguments)]
    for key, value in (settings or {}).items():
        line += ["--set", f"{key}={value}"]
    started = time.perf_counter()
    with open("output.txt", "w") as output, open("messages.txt", "w") as messages:
        process = subprocess.Popen(line, stdout=output, stderr=messages)
        usage = Usage(process.pid)
        while process.poll() is None:
            usage.sample()
            time.sleep(SECONDS_BETWEEN_SAMPLES)
    if process.returncode:
        sys.exit(f"{dataset}: {phase} failed.\n{Path('messages.txt').read_text()}")
    seconds = [time.perf_counter() - started, sum(usage.cpu_seconds.values())]
    gigabytes = [usage.largest_process / 1e9, usage.all_processes / 1e9]
    cells = [dataset, phase, *(f"{each:.0f}" for each in seconds), *(f"{each:.2f}" for each in gigabytes)]
    print(f"| {' | '.join(cells)} |", flush=True)
    return Path("output.txt").read_text()


def rehearse(dataset, splits):
    measure(dataset, "`data fetch`", "data", "fetch", dataset, *write_archives(dataset, splits))
    version = json.loads(measure(dataset, "`data verify`", "data", "verify", dataset, "--json"))["version"]
    assert version == ("published counts" if dataset == "vaw-czsl" else "published"), version
    run = ["run", "--dataset", dataset, "--seeds", 2, "--method"]
    measure(dataset, "`run` of CompCos", *run, "compcos", settings=SETTINGS)
    measure(dataset, "`run` of OADis", *run, "oadis", settings=SETTINGS)
    measure(dataset, "`run` of both, already done", *run, "compcos,oadis", settings=SETTINGS)
    table = json.loads(measure(dataset, "`table`", "table", "--dataset", dataset, "--format", "json"))
    assert len(table) >= 2, table


def seed_with_real_maps(dataset):
    settings = SETTINGS | {"protocol.image_size": SIZE_FOR_REAL_MAPS}
    train = ["train", "--method", "oadis", "--dataset", dataset]
    measure(dataset, "`train` of OADis, 7 x 7 maps", *train, settings=settings)


def main():
    parser = argparse.ArgumentParser(description="Measures what docs/reference/full-size.md reports.")
    parser.add_argument("splits", type=Path, help="the published compositional_split_natural.tar.gz")
    parser.add_argument("--dataset", choices=DATASETS, action="append", help="by default mit-states and vaw-czsl")
    arguments = parser.parse_args()
    splits = arguments.splits.absolute()
    print("| Dataset | Command | Seconds | CPU seconds | Largest process, GB | All processes, GB |")
    print("|---|---|--:|--:|--:|--:|")
    for dataset in arguments.dataset or ("mit-states", "vaw-czsl"):
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            rehearse(dataset, splits)
            if dataset == "mit-states":
                seed_with_real_maps(dataset)


if __name__ == "__main__":
    main()
