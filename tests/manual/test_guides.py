"""Runs the commands of the tutorial, and then those of each guide in a copy of the tutorial's folder.

To be quick and to need no download, the seeds train for one epoch, without Ray and on tiny backbones.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from support import ROOT, SANDBOX, command, invoke, needs_programs, needs_sandbox, toy_rows, write

DOCS = ROOT / "docs"
GUIDES = sorted(path.stem for path in (DOCS / "guides").glob("*.md"))
PUBLISHED_DATA = {"mit-states", "vaw-czsl", "glove"}
QUICK = """\
protocol = { backbone = "tiny", words = "random", image_size = 32, views = 1 }
train = { epochs = 1, batch_size = 256 }
"""
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands_of(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").replace(" && ", "\n").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def run_program(*words):
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stdout + done.stderr


def run_command(words):
    match words:
        case _ if PUBLISHED_DATA.intersection(words):
            pass
        case ["python3", "-m", "venv", _] | [".", _] | ["pip", "install", "-e", "."]:
            pass  # .ci/run installs in this way
        case ["pip", "install", *_, wanted]:
            assert wanted.strip(".[]") in [*EXTRAS, *EXTRAS["dev"]]
        case ["cd", folder]:
            os.chdir(folder)
            write("bench.toml", QUICK)
        case ["tensorboard", *options]:
            run_program(sys.executable, "-m", "tensorboard.main", "--inspect", *options)
        case ["python", *arguments]:
            run_program(*SANDBOX, sys.executable, *arguments)
        case ["czsl-bench", "tune", *options]:
            command("tune", *options, prefix=SANDBOX)
        case ["czsl-bench", "run", *options]:
            invoke("run", "--no-ray", *options)
        case ["czsl-bench", *arguments]:
            invoke(*arguments)
        case _:
            run_program(*words)


@pytest.fixture(scope="module")
def after_the_tutorial(tmp_path_factory, toy):
    """Returns a clone's folder, in which a reader has followed the tutorial and has some photos."""
    folder = tmp_path_factory.mktemp("tutorial") / "clone"
    shutil.copytree(ROOT / "examples", folder / "examples")
    (folder / "photos" / "images").mkdir(parents=True)
    lines = ["image,attr,obj"]
    for number, (image, attr, obj, *_) in enumerate(toy_rows()):
        shutil.copy(toy.parent / image, folder / "photos" / "images" / f"{number}.png")
        lines.append(f"images/{number}.png,{attr},{obj}")
    write(folder / "photos" / "all.csv", "\n".join(lines))
    write(folder / "bench.toml", QUICK)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("XDG_CACHE_HOME", str(folder.with_name("cache")))
        for words in commands_of(DOCS / "get-started.md"):
            run_command(words)
    return folder


def test_the_tutorial_ends_with_a_table_of_both_methods(after_the_tutorial):
    for output in ("table.tex", "report.html"):
        text = (after_the_tutorial / output).read_text(encoding="utf-8")
        assert "my-idea" in text and "CompCos" in text


@needs_sandbox
@needs_programs("pdflatex", "bibtex")
@pytest.mark.parametrize("guide", GUIDES)
def test_a_guide_runs_as_it_is_written(guide, after_the_tutorial, toy, clip, monkeypatch):
    shutil.copytree(after_the_tutorial, ".", dirs_exist_ok=True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(after_the_tutorial.with_name("cache")))
    page = DOCS / "guides" / f"{guide}.md"
    if guide == "paper":  # this suite is smaller than the example's, which has a test of its own
        write("examples/paper/paper.toml", "\n".join(blocks(page, "toml")))
        write("examples/paper/main.tex", blocks(page, "latex")[0])
    replaced = {
        "protocol.backbone=hf:openai/clip-vit-base-patch32": f"protocol.backbone={clip['protocol.backbone']}",
        "protocol.image_size=224": "protocol.image_size=32",
    }
    if guide in ("clip", "own-model"):  # these models read pixels, which would be slow on `shapes`
        replaced["shapes"] = str(toy)
    for words in commands_of(page):
        run_command([replaced.get(word, word) for word in words])
    assert any(Path("runs").rglob("result.json")) and not any(Path("runs").rglob("failure.json"))
