"""Writes a stand-in for a dataset: its real pair lists, with images of noise. Its metrics mean nothing.

python -m benchmarks.standin LISTS data/vaw-czsl, where LISTS holds train_pairs.txt and heldout_pairs.txt.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from czsl_bench.data.standard import LISTS, METADATA, read_pairs


def write(lists, root, train_images=12_000, test_images=3_000):
    generator = np.random.default_rng(0)
    rows = []
    seen, heldout = (list(read_pairs(lists / f"{name}_pairs.txt")) for name in ("train", "heldout"))
    (root / "images").mkdir(parents=True)
    (root / LISTS).mkdir()
    splits = {"train": seen, "val": seen[0::5] + heldout[0::2], "test": seen[1::5] + heldout[1::2]}
    for split, pairs in splits.items():
        (root / LISTS / f"{split}_pairs.txt").write_text("".join(f"{attr}+{obj}\n" for attr, obj in pairs))
        for row in np.resize(generator.permutation(len(pairs)), train_images if split == "train" else test_images):
            rows.append({"image": f"{len(rows)}.jpg", "attr": pairs[row][0], "obj": pairs[row][1], "set": split})
            Image.fromarray(generator.integers(256, size=(36, 36, 3), dtype=np.uint8)).save(
                root / "images" / rows[-1]["image"]
            )
    torch.save(rows, root / METADATA)


if __name__ == "__main__":
    write(Path(sys.argv[1]), Path(sys.argv[2]))
