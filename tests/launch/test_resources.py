"""What a trial asks of a machine."""

from types import SimpleNamespace

import pytest

from czsl_bench import system
from czsl_bench.errors import UserError
from czsl_bench.launch.memory import MemoryEstimate, Room, estimate_memory
from czsl_bench.launch.resources import Node, ResourceOptions, base_request, gpu_share, with_memory
from czsl_bench.sweeps.runner import requests_for
from support import PLUGIN, plan, write


def test_training_that_cannot_fit_is_refused_before_it_starts(toy):
    planned = plan("tmn,compcos", toy, {"methods.tmn.method.negatives": 5_000, "train.batch_size": 64})
    requests = requests_for(planned, ResourceOptions(), [Node(2, 0, 8e8)])
    assert [item.entry.name for item, _ in requests] == ["compcos"]
    assert "tmn on toy needs about" in planned.refused[0]


@pytest.mark.parametrize(
    ("options", "node", "expected"),
    [
        (ResourceOptions(), Node(8, 0, 1e10), (1, 0)),
        (ResourceOptions(2), Node(8, 0, 1e10), (2, 0)),
        (ResourceOptions(), Node(8, 2, 1e10), (4, 1)),
        (ResourceOptions(2), Node(8, 2, 1e10), (8, 2)),
        (ResourceOptions(gpus_per_trial=0.25), Node(8, 1, 1e10), (2, 0.25)),
        (ResourceOptions(gpus_per_trial=0), Node(8, 1, 1e10), (1, 0)),
        (ResourceOptions(3), Node(2, 0, 1e10), "3 cores"),
        (ResourceOptions(gpus_per_trial=1), Node(2, 0, 1e10), "none has more than 0"),
        (ResourceOptions(gpus_per_trial=1.5), Node(2, 2, 1e10), "does not go with"),
        (ResourceOptions(2, gpus_per_trial=0.5), Node(2, 2, 1e10), "does not go with"),
        (ResourceOptions(2, cpus_per_trial=1), Node(2, 0, 1e10), "too few"),
    ],
)
def test_requests(options, node, expected):
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            base_request(options, [node])
    else:
        request = base_request(options, [node])
        assert (request.cores, request.gpus) == expected


def test_large_trials_do_not_share_memory_that_is_not_there():
    nodes = [Node(8, 0, 1e10)]
    light, heavy = (
        with_memory(base_request(ResourceOptions(), nodes), MemoryEstimate(memory=need), nodes, "")
        for need in (10**6, 4 * 10**9)
    )
    assert (1e10 // light.memory, 1e10 // heavy.memory) == (8, 2)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, 0.125),
        ({"model_bytes": 3e9}, 0.25),  # two thirds of 24 GB hold four of 3 + 1 GB
        ({"model_bytes": 9e9}, 1),
        ({"model_bytes": 0}, 1),  # it could not be measured
        ({"trials": 5}, 0.2),
        ({"trials": 1}, 1),
        ({"trials": 3, "nodes": [Node(16, 4, 1e11, 24e9)]}, 1),  # no GPU is left idle
        ({"nodes": [Node(3, 1, 1e11, 24e9)]}, 0.333),
        ({"nodes": [Node(16, 1, 1e11)]}, 1),
        ({"nodes": [Node(16, 0, 1e11)]}, 1),
        ({"decodes": True}, 0.25),
        ({"options": ResourceOptions(cpus_per_trial=8)}, 0.5),
        ({"options": ResourceOptions(gpus_per_trial=1)}, 1),
        ({"options": ResourceOptions(processes=2)}, 1),
    ],
)
def test_the_share_of_a_gpu(change, expected):
    usual = {"options": ResourceOptions(), "nodes": [Node(16, 1, 1e11, 24e9)], "model_bytes": 1e8, "decodes": False}
    assert gpu_share(**{**usual, "trials": 20, **change}) == expected


@pytest.mark.parametrize(("asked", "gpus", "alone"), [(None, 0.333, 1), (1, 1, None), (0.5, 0.5, None), (0, 0, None)])
def test_only_a_share_that_we_chose_has_a_whole_gpu_behind_it(toy, asked, gpus, alone):
    options = ResourceOptions(gpus_per_trial=asked)
    ((_, request),) = requests_for(plan("compcos", toy, seeds=3), options, [Node(6, 1, 1e10, 16e9)])
    assert (request.gpus, request.alone and request.alone.gpus) == (gpus, alone)
    assert request.cores == {0.333: 2, 1: 6, 0.5: 3, 0: 1}[gpus]


def estimate(toy, name, build="pass", step="pass", **options):
    built, forward = "        self.image = nn", "    def forward(self, batch):\n"
    source = PLUGIN.replace(built, f"        {build}\n{built}").replace(forward, f"{forward}        {step}\n")
    write(f"methods/{name}.py", source)
    return estimate_memory(plan(name, toy).experiments[0].experiment.model_spec, 1, Room(10**10), **options).memory


@pytest.mark.parametrize(
    ("build", "step", "megabytes"),
    [
        ("self.more = nn.Parameter(torch.ones(10**6))", "self.more.sum()", 6 * 4),
        (
            "self.tower = nn.Linear(1000, 1000).requires_grad_(False)",
            "self.tower(self.attrs.repeat(1, 63)[:, :1000])",
            4,
        ),
        ("self.hidden = [torch.ones(10**6)]", "self.hidden[0].sum()", 4),
        ("pass", "torch.ones(len(batch.x), 250_000).sum()", 1.2 * 16),  # a frozen pass, at the batch size of 16
        ("pass", "kept = [(self.attrs[0, 0] * torch.ones(len(batch.x), 250_000)).sum() for _ in 'ab']", 1.2 * 3 * 16),
    ],
)
def test_the_estimate_counts_each_tensor_as_often_as_it_is_held(toy, build, step, megabytes):
    assert estimate(toy, "grown", build, step) / 1e6 == pytest.approx(megabytes, abs=0.3)


def test_fresh_views_add_the_frozen_backbone(toy):
    banked, fresh = (
        estimate_memory(plan("compcos", toy, settings).experiments[0].experiment.model_spec, 1, Room(10**10)).memory
        for settings in ({"protocol.image_size": 128}, {"protocol.image_size": 128, "protocol.views": "fresh"})
    )
    assert fresh - banked > 32 * 128 * 128 * 3 * 4


def test_a_method_that_hangs_or_prints_while_it_is_measured_disturbs_nothing(toy, capfd):
    step = "import os, time; os.write(1, b'measured'); time.sleep(60)"
    assert estimate(toy, "hangs", step=step, timeout=0.5) == 0
    assert "measured" not in str(capfd.readouterr())


SLURM_V1 = {
    "memory/memory.limit_in_bytes": 2**63 - 4096,
    "memory/slurm/job_7/memory.limit_in_bytes": 8 * 10**9,
    "memory/slurm/job_7/step_0/memory.limit_in_bytes": 2**63 - 4096,
    "memory/slurm/job_8/memory.limit_in_bytes": 10**9,
    "cpu/slurm/job_7/cpu.cfs_quota_us": 250_000,
    "cpu/slurm/job_7/cpu.cfs_period_us": 100_000,
    "cpu/slurm/job_7/step_0/cpu.cfs_quota_us": -1,
    "cpu/slurm/job_7/step_0/cpu.cfs_period_us": 100_000,
}
SLURM_V2 = {
    "slurm/job_7/memory.max": 8 * 10**9,
    "slurm/job_7/step_0/memory.max": "max",
    "slurm/job_8/memory.max": 10**9,
    "slurm/job_7/cpu.max": "250000 100000",
    "slurm/job_7/step_0/cpu.max": "max 100000",
}
V1_MOUNTS = "1 0 0:1 / {0}/memory rw - cgroup cgroup rw,memory\n2 0 0:2 / {0}/cpu rw - cgroup cgroup rw,cpu,cpuacct"


@pytest.mark.parametrize(
    ("groups", "mounts", "files"),
    [
        ("4:memory:/slurm/job_7/step_0\n2:cpu,cpuacct:/slurm/job_7/step_0\n0::/", V1_MOUNTS, SLURM_V1),
        ("0::/slurm/job_7/step_0", "1 0 0:1 / {0} rw shared:9 - cgroup2 cgroup2 rw", SLURM_V2),
        (
            "0::/slurm/job_7/step_0",
            "1 0 0:1 /slurm/job_7 {0}/slurm/job_7 rw - cgroup2 none rw",
            SLURM_V2,
        ),  # a container
    ],
)
def test_a_jobs_own_limits_count(tmp_path, monkeypatch, groups, mounts, files):
    for name, value in files.items():
        write(tmp_path / "groups" / name, f"{value}\n")
    write("self/cgroup", groups), write("self/mountinfo", mounts.format(tmp_path / "groups"))
    monkeypatch.setattr(system, "_PROC_SELF", tmp_path / "self")
    monkeypatch.setattr(system.os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(system.psutil, "virtual_memory", lambda: SimpleNamespace(available=512e9))
    assert system.usable_cores() == 3
    assert system.usable_memory() == pytest.approx(8e9 - system.psutil.Process().memory_info().rss, abs=1e7)
