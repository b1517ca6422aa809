"""Measures how long the shortest `train` command takes."""

import itertools
import subprocess
import sys

import numpy as np

from benchmarks.common import command, report, timed


def startup(_):
    folders = (f"startup-{number}" for number in itertools.count())

    def train():
        settings = {"train.epochs": 1, "paths.runs": next(folders)}
        command("train", "--method", "compcos", "--dataset", "shapes", settings=settings)

    def imports():
        subprocess.run([sys.executable, "-c", "import torch, accelerate"], check=True)

    train()  # builds the bank
    bare, ours = np.median([(timed(imports), timed(train)) for _ in range(5)], axis=0)
    report(
        "A warm one-epoch `train` of CompCos on shapes",
        f"{ours:.3g} s, importing torch and accelerate {bare:.3g} s, {ours / bare:.2f}x",
    )
