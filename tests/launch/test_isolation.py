"""A method cannot disturb the harness or another method. Real child processes, but no Ray."""

import json
import logging
import multiprocessing
import os
import pdb
import re
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch  # noqa: F401 (the statements use it)

from czsl_bench.errors import UserError
from czsl_bench.experiments.job import Job
from czsl_bench.launch import worker
from czsl_bench.launch.isolation.global_state import global_settings, restoring_globals
from czsl_bench.launch.isolation.imports import import_method, import_probed
from czsl_bench.launch.isolation.supervisor import Supervisor
from czsl_bench.plugins import registry
from czsl_bench.plugins.plugin import Plugin
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.runtime import heartbeat
from czsl_bench.runtime.rank import TrialResources
from support import PLUGIN, banked, train, wait_for, write

IMPORTS = "import ctypes, os, sys, time\n"


@pytest.fixture(autouse=True)
def plain_pdb(monkeypatch):
    monkeypatch.setattr(pdb, "set_trace", lambda: pdb.Pdb().set_trace())  # pytest's own writes to the terminal


def method(name, each_epoch="pass", on_import=""):
    """A method that runs a statement at the start of each epoch."""
    write(
        f"methods/{name}.py", f"{IMPORTS}{PLUGIN}\n    def start_epoch(self, epoch):\n        {each_epoch}\n{on_import}"
    )
    return name


def supervised(name, toy, settings=None, processes=1, timeout=60):
    """As a Ray worker trains a seed. Returns its record or failure, and its log."""
    experiment, folder = banked(name, toy, settings)
    worker.supervised_seed(Job(experiment, 0, folder), TrialResources(processes), timeout)
    stored = json.loads((folder.result if folder.result.exists() else folder.failure).read_text())
    return stored, (folder.path / "train.log").read_text()


def plugin(name):
    return Plugin.read(registry.method_entries(name)[0])


def gone(pid):
    try:
        return psutil.Process(pid).status() == "zombie"
    except psutil.NoSuchProcess:
        return True


def test_results_do_not_depend_on_what_ran_before(toy):
    ((_, alone),) = train("compcos", toy, {"paths.runs": "alone"})
    meddling = "torch.set_default_dtype(torch.float64); torch.set_grad_enabled(False); F.cross_entropy = None"
    for runs in ("first", "again"):
        assert supervised("compcos", toy, {"paths.runs": runs})[0]["val_curve"] == alone["val_curve"]
    assert "TypeError" in supervised(method("meddles", meddling), toy)[0]["error"]
    assert supervised("compcos", toy)[0]["val_curve"] == alone["val_curve"]


def test_what_an_import_sets_reaches_its_own_training_alone(toy, capfd):
    sets = "torch.set_float32_matmul_precision('medium'); os.environ['MINE'] = 'set'; os.write(1, b'imported')"
    look = "open('seen', 'a').write(torch.get_float32_matmul_precision() + os.environ.get('MINE', '') + ' ')"
    before = global_settings()
    assert import_method(plugin(method("sets", look, sets)))["torch.set_float32_matmul_precision"] == "medium"
    assert global_settings() == before and "MINE" not in os.environ
    assert capfd.readouterr() == ("", "imported")
    train(f"sets,{method('looks', look)}", toy, {"train.epochs": 1})
    assert Path("seen").read_text() == "mediumset highest "


@pytest.mark.parametrize(
    "statement",
    [
        "torch.set_default_dtype(torch.float64)",
        "torch.set_default_device('meta')",
        "torch.set_flush_denormal(True)",
        "torch.set_grad_enabled(False)",
        "torch.set_autocast_enabled('cpu', True)",
        "torch.backends.mkldnn.enabled = False",
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.mkldnn.conv.fp32_precision = 'bf16'",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
    ],
)
def test_a_global_setting_is_seen_and_put_back(statement):
    before = global_settings()
    with restoring_globals():
        exec(statement)
        assert global_settings() != before
    assert global_settings() == before


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("os._exit(0)", "ended its own process, with exit status 0"),
        ("ctypes.string_at(0)", r"bad.py\", line \d+, in <module>.*crashed with SIGSEGV"),
        ("time.sleep(60)", r"in <module>\n    time.sleep\(60\)\nThe method made no progress for 1 s"),
        ("breakpoint()", "czsl-bench train"),
    ],
)
def test_an_import_that_would_end_the_driver_is_refused(statement, expected):
    with pytest.raises(UserError, match=re.compile(f"'bad' cannot be loaded.*{expected}", re.DOTALL)):
        import_probed(plugin(method("bad", on_import=statement)), 1)


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("ctypes.string_at(0)", r"bad.py\", line \d+, in start_epoch.*crashed with SIGSEGV \(Segmentation fault\).$"),
        ("os.abort()", r"in start_epoch.*crashed with SIGABRT"),
        ("os._exit(0)", "ended its own process, with exit status 0"),
        ("sys.exit(0)", "in start_epoch.*SystemExit"),
        ("breakpoint()", "in start_epoch.*Debug one seed with `czsl-bench train`"),
        ("import pdb; pdb.set_trace()", "czsl-bench train"),
    ],
)
def test_a_fault_is_named_after_one_try(toy, statement, expected):
    failure, log = supervised(method("bad", f"print('a try'); {statement}"), toy)
    assert re.search(expected, failure["error"], re.DOTALL) and "site-packages" not in failure["error"]
    assert log.count("a try\n") == 1


def test_a_killed_seed_is_tried_six_times_and_the_signal_is_named(toy):
    failure, log = supervised(method("killed", "print('a try'); os.kill(os.getpid(), 9)"), toy)
    assert "ended by SIGKILL" in failure["error"] and log == "a try\n" * 6


def test_all_that_every_rank_prints_is_in_the_log(toy, capfd):
    prints = (
        "rank = os.environ['RANK']; print('py' + rank); print('err' + rank, file=sys.stderr); "
        "ctypes.CDLL(None).puts(b'c' + rank.encode()); os.system('echo shell' + rank)"
    )
    record, log = supervised(method("prints", prints), toy, {"train.epochs": 1}, processes=2)
    assert {kind + rank for kind in ("py", "err", "c", "shell") for rank in "01"} <= set(re.findall(r"[a-z]+\d", log))
    assert "metrics" in record and capfd.readouterr().out == ""


def test_a_crashed_rank_is_blamed_and_not_its_partner(toy):
    failure, _ = supervised(method("bad", "os.environ['RANK'] == '1' and ctypes.string_at(0)"), toy, processes=2)
    assert "in start_epoch" in failure["error"] and "SIGSEGV" in failure["error"]


def test_ranks_that_disagree_fail_with_each_ones_stack(toy):
    name = method("disagrees", "os.environ['RANK'] == '0' and torch.distributed.recv(torch.zeros(1), 1)")
    error = supervised(name, toy, processes=2, timeout=2)[0]["error"]
    assert re.search(r"Rank 0:.*in start_epoch.*Rank 1:.*no progress for 2 s.*if they disagree", error, re.DOTALL)


def test_a_hang_is_told_from_slow_work():
    def live(_):
        for _ in range(15):
            time.sleep(0.1)
            heartbeat.beat()

    def spin(_):
        while True:
            pass

    supervisor = Supervisor(str, 1)
    assert supervisor.run(live) is None
    assert re.search(r"in spin.*no progress for 1 s", supervisor.run(spin), re.DOTALL)


def test_no_process_outlives_a_killed_supervisor():
    def work(_):
        write("pids", f"{os.getpid()} {os.spawnlp(os.P_NOWAIT, 'sleep', 'sleep', '60')} end")
        re.match("(a*)*b", "a" * 64)  # it never gives up the GIL

    parent = multiprocessing.get_context("fork").Process(target=Supervisor(str).run, args=(work,))
    parent.start()
    wait_for(lambda: Path("pids").exists() and "end" in Path("pids").read_text())
    os.kill(parent.pid, signal.SIGKILL)
    assert wait_for(lambda: all(gone(int(pid)) for pid in Path("pids").read_text().split()[:2]), 10)
    parent.join()


def test_a_search_trial_reports_and_can_be_stopped(toy, tmp_path):
    experiment, reports = (
        banked(method("prints", "print(epoch)"), toy, {"train.epochs": 5, "train.eval_every": 1})[0],
        [],
    )

    def report(figures):
        reports.append(figures["epoch"])
        return len(reports) < 2

    log = tmp_path / "trial" / "train.log"
    assert not worker.supervised_search(Job(experiment, 0, SeedFolder(log.parent)), TrialResources(), 60, report)
    assert (reports, log.read_text()) == ([1, 2], "0\n1\n")


def test_the_harness_warnings_are_passed_on():
    supervisor = Supervisor(str, log=Path("log"))
    supervisor.run(lambda _: logging.getLogger("czsl_bench.training").warning("Take care."))
    assert supervisor.warnings == ["Take care."] and Path("log").read_text() == "Take care.\n"
