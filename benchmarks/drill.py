"""Kills the driver, a trial or a rank of a sweep at random moments, and compares it with an uninterrupted sweep.

python -m benchmarks.drill
"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from czsl_bench.system import usable_cores

VICTIMS = ["SIGKILL", "SIGTERM", "SIGINT", "trial", "rank"]  # the signals go to the driver
ORDERLY = ["SIGTERM", "SIGINT"]
# Together, the two variants use every kind of state that training must save and restore.
SUITE = """
methods = "oadis"
datasets = "shapes"
seeds = 1
settings.protocol.views = 1

[variants.adamw.train]
optimizer = "adamw"
schedule = "cosine"
warmup_epochs = 1
clip_norm = 1
ema = 0.9
micro_batch = 16

[variants.sgd.train]
optimizer = "sgd"
momentum = 0.9
"""


class Sweep:
    """One sweep with two ranks, which can be started, killed and started again."""

    def __init__(self, folder, runs, epochs, prefix):
        self.folder = folder
        self.runs = folder / runs
        self.driver = None
        self.command = [*prefix, sys.executable, "-m", "czsl_bench", "run", "--suite", "drill.toml", "--processes", "2"]
        cores = max(usable_cores() // 2 + 1, 2)  # over half of the cores, so that the seeds train one after the other
        self.command += ["--cpus-per-trial", str(cores)]
        (folder / "drill.toml").write_text(SUITE)
        for setting in (
            f"train.epochs={epochs}",
            "train.checkpoint_every=1",
            f"paths.runs={runs}",
            "paths.cache=cache",
        ):
            self.command += ["--set", setting]

    def start(self):
        with (self.folder / "log").open("a") as log:
            self.driver = subprocess.Popen(
                self.command, cwd=self.folder, stdout=log, stderr=log, start_new_session=True
            )

    def wait_for_an_epoch(self, finished=0):
        """Waits until `finished` seeds are done, and then until the next checkpoint is written."""

        def stamps():
            with suppress(OSError):
                return {path.stat().st_mtime_ns for path in self.runs.rglob("checkpoint.safetensors")}
            return set()

        self._wait(lambda: len(list(self.runs.glob("*/*/*/result.json"))) >= finished)
        before = stamps()
        self._wait(lambda: stamps() - before)

    def _wait(self, condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert self.driver.poll() is None and time.monotonic() < deadline, (self.folder / "log").read_text()
            time.sleep(0.02)

    def kill(self, victim, generator):
        """Kills the victim. Returns the seconds until all ranks had ended, and then until all other processes had."""
        family = psutil.Process(self.driver.pid).children(recursive=True)
        workers = [process for process in family if _title(process).startswith("ray::")]
        ranks = [process for process in workers if _alive(process) and process.parent() in workers]
        if not ranks:  # between two seeds
            self.wait_for_an_epoch()
            return self.kill(victim, generator)
        if not victim.startswith("SIG"):
            (generator.choice(ranks) if victim == "rank" else ranks[0].parent()).kill()
            return _seconds_until_ended(ranks), 0.0
        (os.killpg if victim == "SIGINT" else os.kill)(self.driver.pid, signal.Signals[victim])  # as Ctrl-C does
        ranks_lived = _seconds_until_ended(ranks)
        if victim in ORDERLY:
            assert any("raylet" in _title(process) for process in family), "Ray ended before the trials did"
        assert self.driver.wait(60) != 0
        return ranks_lived, _seconds_until_ended(family)

    def finish(self):
        assert self.driver.wait(600) == 0, (self.folder / "log").read_text()
        records = [json.loads(path.read_text()) for path in sorted(self.runs.rglob("result.json"))]
        results = [[record[key] for key in ("metrics", "val_curve", "stream", "epoch")] for record in records]
        return results, [len(record["resumed"]) for record in records]


def _alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != "zombie"
    return False


def _title(process):
    with suppress(psutil.Error):
        return "".join(process.cmdline()[:1])
    return ""


def _seconds_until_ended(processes):
    started = time.monotonic()
    while survivors := [process for process in processes if _alive(process)]:
        assert time.monotonic() - started < 30, [process.name() for process in survivors]
        time.sleep(0.01)
    return time.monotonic() - started


def run(folder, kills, seed, prefix=(), watch=()):
    """Runs an uninterrupted and an interrupted sweep, and compares their results.

    Both run under the command `prefix`, and the uninterrupted one also runs under `watch`.
    """
    generator = random.Random(seed)
    epochs = 2 + 3 * len(kills) // 2
    unbroken = Sweep(folder, "unbroken", epochs, (*prefix, *watch))
    broken = Sweep(folder, "broken", epochs, prefix)
    try:
        unbroken.start()
        expected, _ = unbroken.finish()
        broken.start()
        outlived = []
        for number, victim in enumerate(kills):
            broken.wait_for_an_epoch(finished=2 * number // len(kills))
            time.sleep(generator.uniform(0, 0.3))
            outlived.append(broken.kill(victim, generator))
            if broken.driver.poll() is not None:
                broken.start()
        results, resumed = broken.finish()
    finally:
        for sweep in (unbroken, broken):
            if sweep.driver:
                sweep.driver.kill()
    log = (folder / "log").read_text()
    assert "Traceback" not in log and "raylet" not in log, log
    assert log.count("Stopped.") == sum(victim in ORDERLY for victim in kills), log
    identical = results == expected and len(results) == 2
    ranks_lived, others_lived = (round(max(seconds), 2) for seconds in zip(*outlived, strict=True))
    report = {"kills": len(outlived), "resumed": resumed, "identical": identical}
    return report | {"seconds that a rank outlived a kill": ranks_lived, "and any process its driver": others_lived}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        order = random.Random(0)
        victims = [victim for _ in range(4) for victim in order.sample(VICTIMS, 5)]
        report = run(Path(scratch), victims, seed=0)
        print(report)
    sys.exit(not report["identical"])
