"""Draws the pictures in docs/images from real runs of the tutorial's commands. Run it as `python -m manual.pictures`.

It needs Chromium on the path, for the screenshots.
"""

import html
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageChops, ImageOps
from rich.console import Console
from rich.text import Text

from manual import DOCS, ROOT

IMAGES = DOCS / "images"
TERMINAL_COLUMNS = 80


def czsl_bench(command: str, folder: Path) -> str:
    """Runs one command as if in a terminal, and returns what it printed."""
    environment = os.environ | {"FORCE_COLOR": "1", "COLUMNS": str(TERMINAL_COLUMNS), "TERM": "xterm"}
    arguments = [sys.executable, "-m", "czsl_bench", *command.split()]
    done = subprocess.run(arguments, cwd=folder, env=environment, stdout=subprocess.PIPE, encoding="utf-8", check=True)
    return done.stdout


def screenshot(page: Path, picture: Path, width: int, height: int) -> None:
    """Saves the top of a web page, without its white margins."""
    options = ["--headless", "--no-sandbox", "--hide-scrollbars", "--force-device-scale-factor=1.25"]
    options += [f"--window-size={width},{height}", f"--screenshot={picture}"]
    subprocess.run(["chromium", *options, page.as_uri()], check=True, capture_output=True)
    with Image.open(picture) as whole:
        colours = whole.convert("RGB")
    content = ImageChops.invert(colours).getbbox()
    ImageOps.expand(colours.crop(content), border=16, fill="white").quantize().save(picture, optimize=True)


def draw_terminal(command: str, folder: Path, picture: Path) -> None:
    """Saves a picture of a command and its output."""
    with open(os.devnull, "w", encoding="utf-8") as nowhere:
        console = Console(record=True, width=TERMINAL_COLUMNS, file=nowhere)
        console.print(Text.from_ansi(czsl_bench(command, folder)))
    output = console.export_html(inline_styles=True, code_format="{code}")
    style = "font: 15px/1.3 monospace; background: #f3f4f6; padding: 16px; width: fit-content; border-radius: 8px"
    page = folder / "terminal.html"
    prompt = html.escape(f"$ czsl-bench {command}")
    page.write_text(f'<meta charset="utf-8"><pre style="{style}">{prompt}\n{output.rstrip()}</pre>', encoding="utf-8")
    screenshot(page, picture, 900, 700)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        czsl_bench("new my-idea", folder)
        draw_terminal("run --method my-idea,compcos --dataset shapes", folder, IMAGES / "table.png")
        czsl_bench("table --output report.html", folder)
        screenshot(folder / "report.html", IMAGES / "report.png", 1240, 1040)
        grid = "--grid train.lr=1e-4,1e-3,1e-2 --grid method.width=32,256"
        czsl_bench(f"run --method my-idea --dataset shapes --seeds 2 {grid}", folder)
        czsl_bench("table --method my-idea --plot sensitivity.png --x train.lr", folder)
        with Image.open(folder / "sensitivity.png") as plot:
            plot.reduce(2).save(IMAGES / "sensitivity.png", optimize=True)
        shutil.copy(ROOT / "examples" / "methods" / "additive.py", folder / "methods")
        draw_terminal("run --method additive,compcos,oadis --dataset shapes", folder, IMAGES / "readme.png")


if __name__ == "__main__":
    main()
