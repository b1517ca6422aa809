"""Whole commands, on the real Ray."""

import contextlib
import ipaddress
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

import czsl_bench
from benchmarks import drill, standin
from support import (
    PLUGIN,
    ROOT,
    SANDBOX,
    TOY,
    command,
    invoke,
    needs_sandbox,
    plan,
    records,
    sets,
    train,
    write,
)


@needs_sandbox
def test_a_short_drill_which_listens_on_loopback_and_contacts_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    home.mkdir()
    calls = "trace=bind,connect,sendto,sendmmsg"
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", calls, "-s", "0", "-o", "trace"] * bool(
        shutil.which("strace")
    )
    report = drill.run(tmp_path, kills=["trial", "rank", "SIGINT"], seed=0, prefix=SANDBOX, watch=trace)
    assert report["identical"] and all(report["resumed"]) and report["kills"] == 3
    assert not list(home.glob("*ray*")) and not re.search(r"\bray\b|pid=", Path("log").read_text(), re.IGNORECASE)
    if not trace:
        pytest.skip("the drill passed, but strace is not installed")
    pattern = r'(bind|connect|send\w+)\(.*?port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"'
    calls = re.findall(pattern, Path("trace").read_text())
    assert {"bind", "connect"} <= {call for call, _, _ in calls}
    assert {call for call in calls if not ipaddress.ip_address(call[2].removeprefix("::ffff:")).is_loopback} == set()
    assert not [call for call in calls if call[1] == "53"]


def test_the_demo_learns_and_a_command_and_a_script_at_once_train_each_seed_once():
    count = "        open('trained', 'a').write('x') if epoch == 1 else None\n"  # the probe starts epoch 0
    write("methods/counted.py", f"{PLUGIN}\n    def start_epoch(self, epoch):\n{count}")
    arguments = ["run", "--method", "oadis,counted", "--dataset", "shapes", "--seeds", "2", "--set", "train.epochs=6"]
    call = "czsl_bench.run(['oadis', 'counted'], 'shapes', seeds=2, settings={'train.epochs': 6})"
    script = f"import czsl_bench; print({call}['n'].tolist())"
    with subprocess.Popen([*SANDBOX, sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as other:
        done = command(*arguments, prefix=SANDBOX)
        assert (other.communicate(timeout=200)[0], other.returncode) == ("[2, 2]\n", 0)
    assert Path("trained").read_text() == "xx"
    assert all(records()["oadis", seed]["metrics"]["test"]["unseen@1"] > 70 for seed in (0, 1))
    assert "AUC@5" in done.stdout and "±" in done.stdout and "\x1b" not in done.stderr
    before = records()
    assert "4 seeds already done" in invoke(*arguments).stderr
    assert records() == before


# Ray is told of a GPU that does not exist. Trials then train on CPUs, with the shares that a GPU would give them.
ON_A_MADE_UP_GPU = """
from czsl_bench.cli.main import main
from czsl_bench.launch.resources import Node

Node.local = lambda _: Node(2, 1, 8e9, 16e9)
main()
"""
# With the whole GPU a trial gets both cores. Memory is measured in the last epoch.
NEEDS_THE_WHOLE_GPU = "if (epoch, torch.get_num_threads()) == (0, 1): raise torch.OutOfMemoryError('Tried 9 GiB')"
# For each method: what it does on import, and at the start of each epoch.
HABITS = {
    "meddles": ("torch.set_default_dtype(torch.float64); print('on import')", "os.write(1, b'in training')"),
    "broken": ("import no_such_module", "pass"),
    "exits": ("os._exit(0)", "pass"),
    "buggy": ("", "print('a try'); 1 / 0"),
    "crashes": ("", "print('a try'); ctypes.string_at(0)"),
    "hangs": ("", "epoch or time.sleep(600)"),
    "unlucky": ("", "if epoch == 0 and not os.path.exists('killed'): open('killed', 'w'); os.kill(os.getpid(), 9)"),
    "hungry": ("", NEEDS_THE_WHOLE_GPU),
    "fine": ("", "print('priority', os.nice(0))"),
}


def write_method(name, on_import, each_epoch):
    epoch = f"    def start_epoch(self, epoch):\n        {each_epoch}\n"
    write(f"methods/{name}.py", f"import ctypes, os, time\n{PLUGIN}\n{epoch}{on_import}\n")


def on_a_made_up_gpu(*arguments):
    line = [*SANDBOX, sys.executable, "-c", ON_A_MADE_UP_GPU, *map(str, arguments)]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "99", "PMI_RANK": "0", "RANK": "0"}  # as under srun
    return subprocess.run(line, capture_output=True, text=True, timeout=400, env=environment)


@pytest.fixture(scope="module")
def sweep(toy, tmp_path_factory):
    """One command for all the habits."""
    with contextlib.chdir(folder := tmp_path_factory.mktemp("sweep")):
        for name, habit in HABITS.items():
            write_method(name, *habit)
        options = ["--seeds", 1, "--stall-timeout", 8, *sets({**TOY, "paths.cache": "cache"})]
        done = on_a_made_up_gpu("run", "--method", ",".join(HABITS), "--dataset", toy, *options)
    logs = {path.parent.parent.name.partition("-")[0]: path for path in folder.rglob("train.log")}
    return SimpleNamespace(**vars(done), folder=folder, records=records(folder), logs=logs)


def test_a_trial_has_the_commands_priority(sweep):
    assert f"priority {os.nice(0)}\n" in sweep.logs["fine"].read_text()


def test_failures_harm_only_themselves(sweep, monkeypatch):
    assert sweep.returncode == 2 and "Traceback" not in sweep.stderr and "site-packages" not in sweep.stderr
    assert (
        "no_such_module" in sweep.stderr
        and "'exits' cannot be loaded:\nThe method ended its own process" in sweep.stderr
    )
    monkeypatch.chdir(sweep.folder)
    rows = {row["method"]: (row["n"], row["failed"]) for row in json.loads(invoke("table", "--format", "json").stdout)}
    assert {name for name, row in rows.items() if row == (1, [])} == {"fine", "unlucky", "hungry"}
    assert {name for name, row in rows.items() if row == (0, [0])} == {"buggy", "crashes", "hangs", "meddles"}
    assert "3 done, 0 running, 4 failed, 0 missing" in invoke("status").stdout


def test_the_results_are_those_of_a_method_that_trains_alone(sweep, toy):
    write_method("fine", *HABITS["fine"])
    ((_, alone),) = train("fine", toy)
    assert (sweep.folder / "killed").exists()
    for name in ("fine", "unlucky"):
        assert all(sweep.records[name, 0][key] == alone[key] for key in ("val_curve", "metrics"))


@pytest.mark.parametrize(
    ("name", "cause"), [("buggy", "ZeroDivisionError"), ("crashes", "SIGSEGV"), ("hangs", "no progress for 8 s")]
)
def test_a_failure_shows_its_line_and_points_to_the_log(sweep, name, cause):
    log = re.escape(str(sweep.logs[name]))
    assert re.search(rf'{name}.py", line 27, in start_epoch\n(.*\n){{1,3}}.*{cause}.*\n.*{log}', sweep.stderr)
    assert sweep.logs[name].read_text().count("a try\n") == (name != "hangs")


def test_nothing_of_a_plugin_reaches_the_results(sweep):
    assert "AUC" in sweep.stdout and not re.search("on import|in training|a try", sweep.stdout)
    assert sweep.logs["meddles"].read_text().startswith("on import\nin training")


def test_trials_share_a_gpu_and_one_that_runs_out_of_memory_is_tried_alone(sweep):
    assert [sweep.records[name, 0]["hardware"]["gpus"] for name in ("fine", "hungry")] == [0.5, 1]
    assert "hungry on toy, seed 0: ran out of memory on a shared GPU" in sweep.stderr


@pytest.mark.parametrize("verb", ["run", "tune"])
@pytest.mark.parametrize(
    ("variable", "launcher"), [("TORCHELASTIC_RUN_ID", "torchrun"), ("ACCELERATE_DYNAMO_MODE", "accelerate launch")]
)
def test_a_launcher_is_sent_to_train(monkeypatch, verb, variable, launcher):
    monkeypatch.setenv(variable, "default")
    with pytest.raises(czsl_bench.UserError, match=f"Use `{launcher} -m czsl_bench train"):
        invoke(verb, "--method", "compcos", "--dataset", "shapes")


@needs_sandbox
def test_a_cluster(toy):
    done = subprocess.run(
        [*SANDBOX, sys.executable, ROOT / "tests" / "two_nodes.py", toy], capture_output=True, text=True, timeout=500
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_tune_sees_val_alone_and_marks_its_experiments(own_toy):
    test_image = next(line for line in own_toy.read_text().splitlines() if line.endswith(",test")).split(",")[0]
    (own_toy.parent / test_image).write_bytes(b"any look at a test image would fail")
    write(
        "bench.toml",
        "[methods.compcos.space]\ntrain.lr = { log = [1e-6, 1e-2] }\nmethod.hidden = { choice = [8, 64] }\n",
    )
    done = command(
        "tune", "--method", "compcos", "--dataset", own_toy, "--trials", 6, "--epochs", 9, *sets(TOY), prefix=SANDBOX
    )
    chosen = tomllib.loads(done.stdout)["methods"]["compcos"]["datasets"]["toy"]
    trials = re.findall(r"val AUC ([\d.]+) by epoch (\d+)", done.stderr)
    assert len(trials) == 6 and min(int(epoch) for _, epoch in trials) < 9
    assert f"best val AUC is {max(float(auc) for auc, _ in trials):.1f}" in done.stderr
    assert not records()

    item = plan("compcos", own_toy, tuned=True).experiments[0]
    assert item.experiment.settings.train.lr == chosen["train"]["lr"]
    write("bench.toml", done.stdout)
    for run in (item.experiment.run, plan("compcos", own_toy).experiments[0].experiment.run):
        assert run.marks.tuned.model_dump() == {"trials": 6, "epochs": 9, "origin": None}
    assert plan("compcos", own_toy, {"train.lr": 0.5}).experiments[0].experiment.run.marks.tuned is None


def test_a_search_tries_a_trial_again_alone_and_keeps_its_logs(toy):
    write_method("hungry", "print('on import')", f"print('an epoch')\n        {NEEDS_THE_WHOLE_GPU}")
    done = on_a_made_up_gpu("tune", "--method", "hungry", "--dataset", toy, "--trials", 2, *sets(TOY))
    assert done.returncode == 0 and "failed" not in done.stderr, done.stderr
    assert list(tomllib.loads(done.stdout)["methods"]) == ["hungry"]
    assert len(set(re.findall(r"train.lr=(\S+).*val AUC", done.stderr))) == 2
    logs = [log.read_text() for log in Path("runs").rglob("train.log")]
    assert [log.count("on import\nan epoch") for log in logs] == [2, 2]  # each trial's log has both of its tries


def test_a_stand_in_has_the_layout_and_vocabulary_of_its_lists():
    pairs = [f"in the air {number % 7}+object {number % 9}\n" for number in range(40)]
    write("lists/train_pairs.txt", "".join(pairs[:30])), write("lists/heldout_pairs.txt", "".join(pairs[30:]))
    standin.write(Path("lists"), Path("data/vaw-czsl"), train_images=60, test_images=20)
    experiment = plan("oadis", "vaw-czsl").experiments[0].experiment
    split = experiment.dataset.split
    assert (len(split.attrs), len(split.objs), len(split.seen), experiment.run.k) == (7, 9, 30, 3)
    assert not experiment.run.published_split
