"""Kills a two-rank sweep's driver, trial or rank at seeded moments, then compares it with an unbroken sweep.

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

VICTIMS = ["SIGKILL", "SIGTERM", "SIGINT", "trial", "rank"]  # the signals go to the driver
ORDERLY = ["SIGTERM", "SIGINT"]


class Sweep:
    def __init__(self, folder, runs, epochs, prefix):
        self.folder, self.runs, self.driver = folder, folder / runs, None
        self.command = [*prefix, sys.executable, "-m", "czsl_bench", "run", "--method", "oadis", "--dataset", "shapes"]
        self.command += ["--seeds", "2", "--processes", "2"]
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

    def wait_for_an_epoch(self):
        def stamps():
            with suppress(OSError):
                return {path.stat().st_mtime_ns for path in self.runs.rglob("checkpoint.safetensors")}
            return set()

        before, deadline = stamps(), time.monotonic() + 300
        while not stamps() - before:
            assert self.driver.poll() is None and time.monotonic() < deadline, (self.folder / "log").read_text()
            time.sleep(0.02)

    def kill(self, victim, chance):
        """Returns how long any process outlived the driver."""
        family = psutil.Process(self.driver.pid).children(recursive=True)
        if victim.startswith("SIG"):
            (os.killpg if victim == "SIGINT" else os.kill)(self.driver.pid, signal.Signals[victim])  # as Ctrl-C does
            assert self.driver.wait(60) != 0
            ended = time.monotonic()
            while survivors := [process for process in family if _alive(process)]:
                assert time.monotonic() - ended < 30, [process.name() for process in survivors]
                time.sleep(0.05)
            return time.monotonic() - ended
        forked = [process for process in family if _alive(process) and "forkserver" in " ".join(process.cmdline())]
        ranks = [process for process in forked if process.parent() in forked]
        if not ranks:  # between two seeds
            self.wait_for_an_epoch()
            return self.kill(victim, chance)
        (chance.choice(ranks) if victim == "rank" else ranks[0].parent().parent()).kill()
        return 0.0

    def finish(self):
        assert self.driver.wait(600) == 0, (self.folder / "log").read_text()
        records = [json.loads(path.read_text()) for path in sorted(self.runs.rglob("result.json"))]
        figures = [[record[key] for key in ("metrics", "val_curve", "stream", "epoch")] for record in records]
        return figures, sum(len(record["resumed"]) for record in records)


def _alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != "zombie"
    return False


def run(folder, kills, seed, prefix=()):
    # Ranks train on for the seconds that an orderly stop takes, and the later kills need epochs too.
    chance, epochs = random.Random(seed), 4 + sum(10 if victim in ORDERLY else 2 for victim in kills[:-1])
    unbroken, broken = (Sweep(folder, runs, epochs, prefix) for runs in ("unbroken", "broken"))
    try:
        unbroken.start()
        expected, _ = unbroken.finish()
        broken.start()
        outlived = []
        for victim in kills:
            broken.wait_for_an_epoch()
            time.sleep(chance.uniform(0, 0.3))
            outlived.append(broken.kill(victim, chance))
            if broken.driver.poll() is not None:
                broken.start()
        figures, resumed = broken.finish()
    finally:
        for sweep in (unbroken, broken):
            if sweep.driver:
                sweep.driver.kill()
    log = (folder / "log").read_text()
    assert "Traceback" not in log and "raylet" not in log, log
    assert log.count("Stopped.") == sum(victim in ORDERLY for victim in kills), log
    identical = figures == expected and len(figures) == 2
    return {"kills": len(outlived), "resumed": resumed, "identical": identical, "seconds outlived": max(outlived)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        order = random.Random(0)
        print(report := run(Path(scratch), [victim for _ in range(4) for victim in order.sample(VICTIMS, 5)], seed=0))
    sys.exit(not report["identical"])
