"""A cluster of two nodes on loopback, each with one core and one logical GPU. It runs in the sandbox."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from support import COMMAND, PLUGIN, TOY, command, records, sets, tagged, tagged_environment, train, wait_for, write

ADDRESS = "127.0.0.1:6399"
# It waits in its second epoch until the test has killed a node.
WAITING = f"""import os, time
{PLUGIN}
    def start_epoch(self, epoch):
        if epoch == 1 and "NODE" in os.environ:
            open("at-" + os.environ["NODE"], "w").close()
            while not os.access("go", os.F_OK):  # which does not count as a read
                time.sleep(0.1)
"""


def kill(tag):
    while processes := tagged(tag):
        for process in processes:
            with suppress(psutil.Error):
                process.kill()


def main(toy, scratch, tag):
    home = write(scratch / "home" / "ray_bootstrap_config.yaml", "{}").parent  # so Ray asks no metadata address
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32), HOME=str(home))
    os.environ.update(CUDA_VISIBLE_DEVICES="99", RAY_worker_niceness="0")  # a GPU that only Ray knows
    hidden = Path("unshared").absolute()
    hidden.mkdir()
    start = [
        Path(sys.executable).with_name("ray"),
        "start",
        "--node-ip-address=127.0.0.1",
        "--num-cpus=1",
        "--num-gpus=1",
    ]
    start += ["--object-store-memory=200000000", "--disable-usage-stats"]
    own_disk = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hidden]
    head = [*start, "--head", "--port=6399", "--include-dashboard=false", f"--temp-dir={scratch}"]
    for node, line in (("head", head), ("other", [*own_disk, *start, f"--address={ADDRESS}"])):
        environment = {**tagged_environment(tag + node), "NODE": node}
        subprocess.run(line, env=environment, cwd=scratch, check=True, stdout=subprocess.DEVNULL)

    write("methods/local.py", WAITING)
    run = [
        "run",
        "--method",
        "local",
        "--dataset",
        toy,
        "--address",
        ADDRESS,
        *sets(TOY),
        "--set",
        "train.checkpoint_every=1",
    ]
    assert "Put paths.runs on shared storage" in command(*run, "--set", f"paths.runs={hidden}", status=2).stderr
    assert "none has more than 1" in command(*run, "--processes", 2, status=2).stderr

    with subprocess.Popen([*COMMAND, *map(str, run), "--seeds", "3", "--gpus-per-trial", "0.5"]) as driver:
        try:
            wait_for(lambda: driver.poll() is not None or (Path("at-head").exists() and Path("at-other").exists()))
            kill(tag + "other")
            Path("go").touch()
            assert driver.wait(200) == 0
        finally:
            driver.kill()
    found = records()
    assert [1] in [record["resumed"] for record in found.values()]
    assert all(
        (record["hardware"]["gpus"], record["hardware"]["gpu_ids"]) == (0.5, ["99"]) for record in found.values()
    )
    for _, unbroken in train("local", toy, {"paths.runs": "unbroken"}, seeds=3):
        assert found["local", unbroken["seed"]]["val_curve"] == unbroken["val_curve"]


if __name__ == "__main__":
    scratch, tag = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp")), secrets.token_hex(8)
    try:
        main(sys.argv[1], scratch, tag)
    finally:
        kill(tag + "other")
        kill(tag + "head")
        shutil.rmtree(scratch, ignore_errors=True)
