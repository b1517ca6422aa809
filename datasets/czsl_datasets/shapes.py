"""Generates the `shapes` dataset: coloured patterns on a dark background. The files are the same on every machine."""

import random
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

SIZE = 64
CELL = 16  # a shape repeats on a grid, so that any crop shows it
COLOURS = {
    "red": (230, 50, 50),
    "orange": (240, 140, 40),
    "yellow": (230, 220, 60),
    "green": (60, 210, 70),
    "cyan": (60, 210, 220),
    "blue": (70, 90, 240),
    "purple": (170, 70, 230),
    "white": (225, 225, 225),
}
# Each function says whether the point (x, y) is painted. The coordinates start at the centre of a cell.
SHAPES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "bars": lambda x, y: abs(y) <= 2,
    "columns": lambda x, y: abs(x) <= 2,
    "crosses": lambda x, y: abs(abs(x) - abs(y)) <= 1,
    "discs": lambda x, y: x * x + y * y <= 40,
    "dots": lambda x, y: (x % 8 < 3) & (y % 8 < 3),
    "grids": lambda x, y: (abs(x) <= 1) | (abs(y) <= 1),
    "rings": lambda x, y: (x * x + y * y <= 45) & (x * x + y * y >= 22),
    "triangles": lambda x, y: (2 * abs(x) <= y + 6) & (y <= 5),
}
SEEN_IMAGES = {"train": 12, "val": 3, "test": 4}
UNSEEN_IMAGES = 16


def _picture(colour: str, shape: str, chance: random.Random) -> Image.Image:
    def up_to(limit: int) -> int:
        return int(chance.random() * limit)  # Python keeps only random()'s sequence the same between versions

    y, x = np.mgrid[:SIZE, :SIZE]
    painted = SHAPES[shape]((x + up_to(CELL)) % CELL - CELL // 2, (y + up_to(CELL)) % CELL - CELL // 2)
    ink = [channel + up_to(61) - 30 for channel in COLOURS[colour]]
    ground = [20 + up_to(40) for _ in range(3)]
    noise = np.random.RandomState(up_to(2**31)).randint(-12, 13, (SIZE, SIZE, 3))
    return Image.fromarray((np.where(painted[..., None], ink, ground) + noise).clip(0, 255).astype(np.uint8))


def draw(folder: Path) -> None:
    """Writes the images and labels.csv into an existing folder."""
    chance, rows = random.Random(0), ["image,attr,obj,set"]
    (folder / "images").mkdir()
    for row, colour in enumerate(COLOURS):
        for column, shape in enumerate(SHAPES):
            # Each colour and each shape has one unseen pair in val, and another in test.
            unseen_in = {0: "val", 3: "test"}.get((column - row) % len(SHAPES))
            for part, images in ({unseen_in: UNSEEN_IMAGES} if unseen_in else SEEN_IMAGES).items():
                for number in range(images):
                    # BMP is uncompressed, so the bytes do not depend on the version of an encoder.
                    name = f"images/{colour}-{shape}-{part}-{number}.bmp"
                    _picture(colour, shape, chance).save(folder / name)
                    rows.append(f"{name},{colour},{shape},{part}")
    (folder / "labels.csv").write_text("\n".join(rows) + "\n")
