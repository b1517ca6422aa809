"""Helpers that several test files use."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from czsl_bench import system
from czsl_bench.cli.main import cli
from czsl_bench.config.precedence import UserSettings
from czsl_bench.conformance import checks
from czsl_bench.conformance.toy_task import ToyTask
from czsl_bench.features.crops import Framing
from czsl_bench.features.viewing import Viewing
from czsl_bench.launch.isolation.supervisor import Supervisor
from czsl_bench.launch.jobs import run_seed
from czsl_bench.launch.memory import Room
from czsl_bench.plugins import registry
from czsl_bench.plugins.plugin import Plugin
from czsl_bench.runtime.rank import Rank, TrialResources
from czsl_bench.sweeps.banking import fill_banks
from czsl_bench.sweeps.plan import Plan
from czsl_bench.sweeps.runner import announce
from czsl_bench.sweeps.suites import make_sweep_spec
from czsl_bench.training.trainer import Callback, Trainer

ROOT = Path(__file__).parent.parent
SUITES = ROOT / "czsl_bench" / "suites"
SHARED = ROOT.parent / "shared"
SEVEN = ["attrop", "compcos", "graphemb", "labelembed-plus", "oadis", "symnet", "tmn"]
# Tests are collected in the checkout, whose methods/ may also hold the user's own.
BUILT_IN = sorted(registry.built_in_modules().values())
COMMAND = [sys.executable, "-m", "czsl_bench"]
TOY = {"protocol.backbone": "tiny", "protocol.words": "random", "protocol.image_size": 32, "protocol.views": 2}
TOY |= {"preset": "shapes", "train.epochs": 2, "train.batch_size": 16}
TWO_VIEWS = Viewing(Framing.imagenet(32), 2)
needs_linux = pytest.mark.skipif(not system.IS_LINUX, reason="Ray and several ranks need Linux")
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="the real data is absent")
_SANDBOX = (sys.executable, str(ROOT / "tests" / "sandbox.py"))
# Empty where the system allows no network namespace. Tests that would listen on a network then skip.
SANDBOX = _SANDBOX if subprocess.run([*_SANDBOX, "true"], capture_output=True).returncode == 0 else ()
needs_sandbox = pytest.mark.skipif(not SANDBOX, reason="no network namespace can be made here")


def needs_programs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")


# It has no card and no Config.
PLUGIN = """\
import torch
from torch import nn
from torch.nn import functional as F

from czsl_bench.api import Method


class Sum(Method):
    def __init__(self, task, config):
        super().__init__(task, config)
        self.attrs = nn.Parameter(torch.randn(len(task.attrs), 16) / 10)
        self.objs = nn.Parameter(torch.randn(len(task.objs), 16) / 10)
        self.image = nn.Linear(task.feature_dim, 16)

    def embed_images(self, x):
        return self.image(x)

    def embed_pairs(self, pairs):
        return self.attrs[pairs[:, 0]] + self.objs[pairs[:, 1]]

    def forward(self, batch):
        scores = self.embed_images(batch.x) @ self.embed_pairs(self.seen).T
        return {"ce": F.cross_entropy(scores, batch.pair)}
"""


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def toy_rows():
    """Four colours by four stripe widths. Val and test each have two unseen pairs; 45 images train."""
    for a, attr in enumerate(["red", "green", "blue", "dark grey"]):
        for o, obj in enumerate(["cat", "dog", "fox", "owl"]):
            parts = ["train"] * (3 if a == 0 else 4) + ["val", "test"] if a != o else [("val", "test")[a % 2]] * 5
            for number, part in enumerate(parts):
                yield f"images/{attr} {obj}/{number}.png", attr, obj, part, a, o


def draw_toy(folder):
    generator, lines = np.random.default_rng(0), ["image,attr,obj,set"]
    for image, attr, obj, part, a, o in toy_rows():
        stripes = (np.arange(40) // (2 + 2 * o) % 2)[None, :, None]
        pixels = stripes * [(200, 0, 0), (0, 200, 0), (0, 0, 200), (90, 90, 90)][a] + generator.integers(
            56, size=(36, 40, 3)
        )
        (folder / image).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / image)
        lines.append(f"{image},{attr},{obj},{part}")
    return write(folder / "labels.csv", "\n".join(lines) + "\n")


def write_standard(root, rows, lists=None):
    """`rows` are the metadata's dicts. The pair lists follow from them unless given."""
    for part in ("train", "val", "test"):
        pairs = lists[part] if lists else sorted({(row["attr"], row["obj"]) for row in rows if row["set"] == part})
        write(root / "compositional-split-natural" / f"{part}_pairs.txt", "".join(f"{a}+{o}\n" for a, o in pairs))
    torch.save(rows, root / "metadata_compositional-split-natural.t7")
    return root


def sets(settings):
    return [part for key, value in settings.items() for part in ("--set", f"{key}={json.dumps(value)}")]


def invoke(*arguments):
    """A command in this process, for those that start no Ray. Errors are raised."""
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def command(*arguments, status=0, prefix=(), **options):
    """A command as a user runs it."""
    done = subprocess.run(
        [*prefix, *COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=400, **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def plan(methods, dataset, settings=None, **order):
    return Plan(
        make_sweep_spec(methods.split(","), [str(dataset)], {**TOY, **(settings or {})}, **{"seeds": 1, **order})
    )


def train(methods, dataset, settings=None, probed=False, **order):
    """Trains as a trial does, on real ranks but without Ray. Returns each seed's folder and record or failure.

    The probe takes a process of its own, so the seeds get one only if `probed`.
    """
    planned, results = plan(methods, dataset, settings, **order), []
    planned.measure(Room(10**10)) if "zero-shot" in methods else None
    fill_banks(planned.workspace, [item.experiment for item in planned.experiments], lambda *_: None)
    for item in planned.experiments:
        item.has_been_probed |= not probed
        announce(planned, item)
        for seed, folder in enumerate(item.folders):
            run_seed(item.job(seed), TrialResources(order.get("processes", 1)))
            results.append(
                (folder, json.loads((folder.result if folder.result.exists() else folder.failure).read_text()))
            )
    return results


def records(runs="runs"):
    found = [json.loads(path.read_text()) for path in Path(runs).rglob("result.json")]
    return {(record["method"], record["seed"]): record for record in found}


def wait_for(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def supervise_a_sleeper():
    """Supervises, as off Linux, a child that starts a process of its own. Both ids are written to the file `pids`."""
    system.IS_LINUX = False
    Supervisor(str).run(_sleep)


def _sleep(_):
    with subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"]) as sleeper:
        write("pids", f"{os.getpid()} {sleeper.pid} end")


def tagged(tag):
    """The living processes that were started with CZSL_TEST_TAG set to this."""
    found = []
    for process in psutil.process_iter():
        try:
            if process.status() != "zombie" and process.environ().get("CZSL_TEST_TAG") == tag:
                found.append(process)
        except psutil.Error:
            continue
    return found


def tagged_environment(tag):
    # Without the second, Ray's workers write their titles over the environment that `tagged` reads.
    return {**os.environ, "CZSL_TEST_TAG": tag, "SPT_NOENV": "1"}


def banked(methods, toy, settings):
    planned = plan(methods, toy, settings)
    fill_banks(planned.workspace, [planned.experiments[0].experiment], lambda *_: None)
    return planned.experiments[0].experiment, planned.experiments[0].folders[0]


class Interrupt(Callback):
    """Saves a checkpoint after an epoch, and ends the training there."""

    def __init__(self, epoch, path):
        self.epoch, self.path = epoch, path

    def on_epoch_end(self, trainer):
        if len(trainer.history.epochs) == self.epoch:
            trainer.save(self.path)
            trainer.total_epochs = self.epoch


def log_pixels(experiment, log, resources):
    """Trains on one rank, and logs a digest of the pixels that the model gets for each image's key."""

    def note(_, arguments):
        with open(log, "a") as file:
            for key, pixels in zip(arguments[0].key.tolist(), arguments[0].x["pixels"], strict=True):
                print(key, hashlib.sha256(pixels.numpy().tobytes()).hexdigest(), file=file, flush=True)

    with Trainer(experiment, 0, Rank(resources)) as trainer:
        trainer.model.register_forward_pre_hook(note)
        trainer.fit()


def table_rows(*packs):
    return json.loads(invoke("table", *packs, "--format", "json").stdout)


def toy_tasks(entry, config, preset="shapes"):
    """Those of `check`: the closed world's, then the open world's."""
    settings = checks.toy_settings(entry, plugin := Plugin.read(entry), config, preset)
    return [ToyTask(plugin, settings, world) for world in ("closed", "open")]


def check_faults(name):
    return {
        result.name: result.fault
        for result in checks.check(registry.method_entries(name)[0], UserSettings.load())
        if result.fault
    }


NOISE = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 131, 3), dtype=np.uint8))


def without_ray(monkeypatch):
    """`run` then trains its seeds in this process, one after another."""
    from czsl_bench.sweeps import runner

    def run_jobs(jobs, *_):
        for job, _ in jobs:
            assert not run_seed(job, TrialResources()).get("error")
        return []

    monkeypatch.setattr(runner.cluster, "connected", lambda *_: nullcontext())
    monkeypatch.setattr(runner, "_run_jobs", run_jobs)
