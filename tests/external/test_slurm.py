"""The scripts in examples/, under a real Slurm. Each job is requeued in the middle of its training."""

import os
import re
from pathlib import Path

import pytest

import slurm_cluster
from support import PLUGIN, ROOT, TOY, command, needs_programs, records, sets, tagged, wait_for, write

pytestmark = [
    pytest.mark.external,
    needs_programs(*slurm_cluster.PROGRAMS),
    pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="the cluster needs root"),
]
SETTINGS = sets(TOY | {"train.epochs": 3, "train.checkpoint_every": 1})
# In its second epoch, this method says on which node it is, and waits until the test lets it go on.
WAITING = f"""import os, socket, time
{PLUGIN}
    def start_epoch(self, epoch):
        if epoch == 1:
            open("at-" + socket.gethostname(), "w").close()
            while not os.access("go", os.F_OK):
                time.sleep(0.1)
"""
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")


@pytest.fixture
def slurm():
    write("methods/my-idea.py", WAITING)
    with slurm_cluster.running() as cluster:
        wait_for(lambda: cluster.run("sinfo", "--noheader", "--states=idle", "--format=%D") == "2", seconds=60)
        yield cluster
    for log in Path().glob("slurm-*.out"):
        print(log.read_text())  # pytest shows it if the test has failed


def submit(slurm, script, options, arguments):
    """Submits an example without its request for GPUs, which the cluster does not have."""
    write(script, re.sub(r"#SBATCH --gpus.*\n", "", (ROOT / "examples" / script).read_text()))
    tag = f"--export=ALL,SPT_NOENV=1,CZSL_TEST_TAG={Path.cwd()}"  # by which `tagged` finds the job's processes
    return slurm.run("sbatch", "--parsable", "--cpus-per-task=1", "--mem=8G", tag, *options, script, *arguments)


def states(slurm):
    return slurm.run("squeue", "--noheader", "--states=all", "--array", "--format=%T").split()


def have_ended(slurm):
    return all(state in ENDED for state in states(slurm))


def requeue_when_both_nodes_train(slurm, job):
    def both_nodes_train():
        assert not have_ended(slurm)
        return all(Path(f"at-{node}").exists() for node in slurm_cluster.NODES)

    wait_for(both_nodes_train, seconds=400)
    slurm.run("scontrol", "requeuehold", job)
    wait_for(lambda: set(states(slurm)) == {"PENDING"})
    assert not records()
    wait_for(lambda: not tagged(str(Path.cwd())), seconds=10)  # nothing of the first attempt lives on
    Path("go").touch()
    slurm.run("scontrol", "release", job)
    wait_for(lambda: have_ended(slurm), seconds=400)
    assert set(states(slurm)) == {"COMPLETED"}


def assert_resumed_to_the_unbroken_results(toy):
    found = records()
    assert {key: record["resumed"] for key, record in found.items()} == {("my-idea", 0): [1], ("my-idea", 1): [1]}
    command("train", "--method", "my-idea", "--dataset", toy, "--seed", 1, *SETTINGS, "--set", "paths.runs=unbroken")
    for key in ("val_curve", "metrics"):
        assert found["my-idea", 1][key] == records("unbroken")["my-idea", 1][key]


def test_the_array_resumes_after_a_requeue(slurm, toy):
    job = submit(slurm, "slurm_array.sh", ["--array=10-11"], ["--dataset", toy, *SETTINGS])
    requeue_when_both_nodes_train(slurm, job)
    assert_resumed_to_the_unbroken_results(toy)


def test_ray_uses_both_nodes_and_resumes_after_a_requeue(slurm, toy):
    job = submit(
        slurm, "slurm_ray.sh", ["--nodes=2"], ["--method", "my-idea", "--dataset", toy, "--seeds=2", *SETTINGS]
    )
    requeue_when_both_nodes_train(slurm, job)
    assert_resumed_to_the_unbroken_results(toy)


def test_the_ray_job_fails_at_once_if_ray_cannot_start(slurm):
    write("broken/ray", "#!/bin/sh\nexit 1\n").chmod(0o755)
    slurm.environment["PATH"] = f"{Path('broken').absolute()}:{slurm.environment['PATH']}"
    job = submit(slurm, "slurm_ray.sh", ["--nodes=2"], [])
    wait_for(lambda: have_ended(slurm), seconds=60)
    assert states(slurm) == ["FAILED"]
    assert "Ray stopped on a node" in Path(f"slurm-{job}.out").read_text()
