"""Training and supervision as Windows and macOS have them: no Ray, no fork, and no signals."""

import json
import multiprocessing
import re
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

from czsl_bench import system
from czsl_bench.cli.main import cli
from czsl_bench.errors import UserError
from czsl_bench.features.augmenting import Augmentation
from czsl_bench.features.crops import Framing
from czsl_bench.features.viewing import Viewing, ViewMaker
from czsl_bench.files import content_key
from czsl_bench.launch.isolation.imports import import_probed
from czsl_bench.plugins import registry
from czsl_bench.plugins.plugin import Plugin
from support import NOISE, PLUGIN, TOY, invoke, records, sets, supervise_a_sleeper, train, wait_for, write

STALL = 4 if sys.platform == "linux" else 30  # a spawned seed still has modules to import


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == "zombie"
    except psutil.NoSuchProcess:
        return True


def test_run_gives_each_seed_a_process_and_a_log_and_the_results_of_a_trial(toy):
    write(
        "methods/sum.py", f"import os\n{PLUGIN}\n    def start_epoch(self, epoch):\n        print('↗', os.getpid())\n"
    )
    arguments = ["run", "--method", "sum", "--dataset", toy, "--seeds", 2, *sets(TOY)]
    assert "seed 1: done" in invoke(*arguments).stderr
    logs = [path.read_text(encoding="utf-8") for path in Path("runs").rglob("train.log")]
    assert len({re.match(r"↗ (\d+)", log)[1] for log in logs}) == 2
    ((folder, alone),) = train("sum", toy, {"paths.runs": "alone"})
    record = records()["sum", 0]
    assert record["probe"] and all(record[key] == alone[key] for key in ("val_curve", "metrics", "weights"))
    assert Path("runs", *folder.result.parts[-4:]).exists()
    assert "2 seeds already done" in invoke(*arguments).stderr


def test_a_seed_that_hangs_is_stopped_and_the_next_one_runs(toy):
    # The probe and the memory estimate start only the first and the last epoch.
    hangs = "    def start_epoch(self, epoch):\n        while epoch == 1 and not os.path.exists('hung'):\n"
    write(
        "methods/sum.py", f"import os, time\n{PLUGIN}\n{hangs}            open('hung', 'w').close(); time.sleep(600)\n"
    )
    arguments = ["run", "--method", "sum", "--dataset", str(toy), "--seeds", "2", "--stall-timeout", str(STALL)]
    result = CliRunner().invoke(cli, [*arguments, *sets(TOY | {"train.epochs": 3})], catch_exceptions=False)
    assert result.exit_code == 1 and list(records()) == [("sum", 1)]
    (failure,) = Path("runs").rglob("failure.json")
    assert re.search("in start_epoch.*no progress", json.loads(failure.read_bytes())["error"], re.DOTALL)


def test_an_import_that_crashes_is_named_with_its_line():
    write("methods/bad.py", f"import faulthandler\n{PLUGIN}\nfaulthandler._read_null()\n")
    with pytest.raises(UserError, match=re.compile(r'bad.py", line \d+, in <module>.*It crashed with', re.DOTALL)):
        import_probed(Plugin.read(registry.method_entries("bad")[0]), 60)


def test_check_needs_no_fork():
    invoke("new", "mine")
    said = invoke("check", "mine").stdout
    assert said.count("ok ") > 5 and "FAIL" not in said


def test_no_process_outlives_a_killed_supervisor():
    parent = multiprocessing.get_context(system.START_METHOD).Process(target=supervise_a_sleeper)
    parent.start()
    wait_for(lambda: Path("pids").exists() and "end" in Path("pids").read_text())
    parent.kill()
    assert wait_for(lambda: all(is_gone(int(pid)) for pid in Path("pids").read_text().split()[:2]), 20)
    parent.join()


def test_an_augmentation_gives_the_same_views_without_a_fork():
    NOISE.save(path := Path("noise.png").absolute())
    key, viewing = content_key(path.read_bytes()), Viewing(Framing.imagenet(32), 2, "mild")
    expected = Augmentation("mild", "", viewing.framing).views(path, key, [3, 4])
    assert np.array_equal(ViewMaker(viewing)(path, key, [3, 4]), expected)


@pytest.mark.parametrize("arguments", [["tune"], ["run", "--processes", 2], ["run", "--address", "auto"]])
def test_what_needs_ray_or_ranks_points_to_wsl(arguments):
    with pytest.raises(UserError, match=r"only on Linux.*WSL2"):
        invoke(*arguments, "--method", "compcos", "--dataset", "shapes")
