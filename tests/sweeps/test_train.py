"""`train`: one seed in the command's own process, alone and under real launchers."""

import json
import logging
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from czsl_bench.errors import UserError
from support import (
    PLUGIN,
    SANDBOX,
    TOY,
    banked,
    command,
    invoke,
    needs_sandbox,
    records,
    sets,
    table_rows,
    train,
    write,
)


def arguments(method, toy, *more, **settings):
    return ["train", "--method", method, "--dataset", str(toy), *sets(TOY | settings), *more]


def figures(record):
    """A record but for what it says of the machine's state."""
    hardware = {key: value for key, value in record["hardware"].items() if key != "peak_memory"}
    timeless = {"times": None, "probe": None, "inference": record["inference"] | {"latency": None}}
    return {**record, **timeless, "hardware": hardware, "versions": record["versions"] | {"transformers": None}}


def test_it_gives_the_record_and_the_folder_of_a_trial(toy):
    (_, _), (folder, expected) = train("oadis", toy, {"paths.runs": "trials"}, seeds=2)
    result = invoke(*arguments("oadis", toy, "--seed", "1"))
    assert list(records()) == [("oadis", 1)] and figures(records()["oadis", 1]) == figures(expected)
    assert (Path("runs") / folder.result.relative_to(Path("trials").absolute())).exists()
    assert re.search(rf"val +{expected['metrics']['val']['auc@1']:.1f} ", result.stdout)
    assert "already done" in invoke(*arguments("oadis", toy, "--seed", "1")).stderr
    invoke(*arguments("oadis", toy))
    assert [row["n"] for row in table_rows()] == [2]


def test_pdb_stops_in_forward_and_prints_show(toy):
    stop = "        if not hasattr(self, 'met'):\n            self.met = True\n            breakpoint()\n"
    loaded = (
        "\n    def after_step(self):\n        print('loaded:', *sorted({'ray', 'pandas'} & set(sys.modules)), '.')\n"
    )
    write(
        "methods/mine.py",
        "import sys\nprint('imported')\n" + PLUGIN.replace("        scores =", stop + "        scores =") + loaded,
    )
    done = command(*arguments("mine", toy), input="p 'size', len(batch.attr)\nlist\ncontinue\n")
    assert "('size', 16)" in done.stdout and "self.met = True" in done.stdout
    assert "imported" in done.stderr and done.stdout.count("loaded: .") == 6
    assert "Epoch 2/2: ce " in done.stderr and ("mine", 0) in records()


def test_a_methods_error_reaches_the_debugger_and_leaves_a_failure(toy):
    write("methods/mine.py", PLUGIN.replace("        scores =", "        1 / 0\n        scores ="))
    with pytest.raises(ZeroDivisionError):
        invoke(*arguments("mine", toy))
    (failure,) = Path("runs").rglob("failure.json")
    assert "1 / 0" in json.loads(failure.read_text())["error"]
    write("methods/mine.py", PLUGIN.replace("        scores =", "        raise SystemExit(0)\n        scores ="))
    with pytest.raises(RuntimeError, match="before its seed was done"):
        invoke(*arguments("mine", toy))


def test_it_waits_for_a_seed_that_another_command_holds(toy):
    lock = banked("compcos", toy, {})[1].lock()
    taken, waiting = threading.Event(), threading.Event()

    def hold():
        with lock:
            taken.set()
            waiting.wait(60)

    def notice(record):
        if "Waiting for another command" in record.getMessage():
            waiting.set()
        return True

    threading.Thread(target=hold).start()
    taken.wait()
    logging.getLogger("czsl_bench.files").addFilter(notice)
    invoke(*arguments("compcos", toy))
    assert waiting.is_set() and ("compcos", 0) in records()


def test_a_method_with_nothing_to_train_has_one_seed_and_no_training_bank(toy):
    write(
        "methods/fixed.py",
        PLUGIN.replace("\n    def embed_images", "        self.requires_grad_(False)\n\n    def embed_images"),
    )
    result = invoke(*arguments("fixed", toy, "--seed", "3"))
    assert "only seed 0" in result.stderr and "toy train" not in result.stderr
    assert [(key, record["seeds"], record["marks"]["trained"]) for key, record in records().items()] == [
        (("fixed", 0), 1, False)
    ]


def test_it_takes_one_experiment_of_a_suite(toy):
    write("s.toml", "[variants.slow]\ntrain.lr = 1e-4\n[variants.fast]\ntrain.lr = 1e-2\n")
    with pytest.raises(UserError, match="one experiment"):
        invoke(*arguments("compcos", toy, "--suite", "s.toml"))
    with pytest.raises(UserError, match="Did you mean 'fast'"):
        invoke(*arguments("compcos", toy, "--suite", "s.toml", "--variant", "fats"))
    invoke(*arguments("compcos", toy, "--suite", "s.toml", "--variant", "fast"))
    assert [(record["variant"], record["settings"]["train"]["lr"]) for record in records().values()] == [("fast", 1e-2)]


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"ACCELERATE_USE_CPU": "True", "MASTER_ADDR": "127.0.0.1"}, "started only one"),
        ({"ACCELERATE_USE_FSDP": "true"}, "without FSDP"),
        ({"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4"}, "train.micro_batch"),
        ({"ACCELERATE_MIXED_PRECISION": "fp16", "ACCELERATE_USE_CPU": "True"}, "needs a GPU"),
    ],
)
def test_what_a_launcher_asks_in_vain_is_refused(toy, monkeypatch, environment, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=message):
        invoke(*arguments("compcos", toy))


def test_an_address_that_the_job_script_exported_is_no_request_for_ranks():
    exported = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    rank = "from czsl_bench.launch.external import ExternalLaunch; print(ExternalLaunch.of_this_process().processes)"
    write("rank.py", rank)
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1", "rank.py"]
    assert subprocess.run(launcher, env=exported, capture_output=True, text=True).stdout == "1\n"


def test_the_launchers_precision_is_a_setting_of_the_row(toy, monkeypatch):
    ((_, expected),) = train("compcos", toy, {"train.precision": "bf16", "paths.runs": "trials"})
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    invoke(*arguments("compcos", toy))
    assert figures(records()["compcos", 0]) == figures(expected)


@needs_sandbox
def test_two_ranks_under_accelerate_build_the_bank_once_and_equal_a_trials(toy):
    ((_, expected),) = train("oadis", toy, {"paths.runs": "trials", "paths.cache": "other"}, processes=2)
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    done = subprocess.run(
        [*SANDBOX, *launcher, "-m", "czsl_bench", *arguments("oadis", toy)], capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr
    assert figures(records()["oadis", 0]) == figures(expected)
    assert done.stdout.count("AUC@1") == done.stderr.count("Epoch 1/2") == 1
    assert 0 < int(re.findall(r"toy train: \d+ of (\d+) views", done.stderr)[-1]) < 2 * 45  # the first rank's share


@needs_sandbox
def test_two_launchers_that_play_two_nodes_give_the_same_stream(toy):
    ((_, expected),) = train("compcos", toy, {"paths.runs": "trials"}, processes=2)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2", "--master-addr", "127.0.0.1"]
    nodes = [
        [*launcher, "--node-rank", str(node), "-m", "czsl_bench", *arguments("compcos", toy, **{"paths.cache": cache})]
        for node, cache in enumerate(["disk of one", "disk of the other"])
    ]
    both = f"import subprocess, sys; sys.exit(max(abs(p.wait()) for p in [subprocess.Popen(node) for node in {nodes}]))"
    done = subprocess.run([*SANDBOX, sys.executable, "-c", both], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert figures(records()["compcos", 0]) == figures(expected)
