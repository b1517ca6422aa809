"""What containers, shared file systems and loaded nodes do to a run, played by stand-ins."""

import errno
import fcntl
import json
import logging
import os
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner
from torch.utils._python_dispatch import TorchDispatchMode

from czsl_bench.cli.main import cli
from czsl_bench.doctor import tiny_seed
from czsl_bench.errors import UserError
from czsl_bench.features.backbones.base import Backbone
from czsl_bench.features.bank import remove_banks
from czsl_bench.features.bank_builder import exact_and_single_threaded
from czsl_bench.files import Lock
from czsl_bench.launch import external, ranks, slow_start
from czsl_bench.launch.isolation.global_state import restoring_globals
from czsl_bench.launch.process import prepared_process
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.runtime.rank import TrialResources
from support import TOY, invoke, sets, train, write


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK], ids=["Lustre", "NFS"])
def no_locks(request, monkeypatch):
    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.mark.parametrize("command", ["train", "run", "tune"])
def test_a_file_system_without_locks_is_refused_before_anything_is_written(toy, no_locks, command):
    with pytest.raises(UserError, match=r"does not support file locks.*Move paths\.runs"):
        invoke(command, "--method", "compcos", "--dataset", toy, *sets(TOY))
    assert not list(Path().rglob("*.f16")) and not Path("runs").exists()


def test_no_lock_falls_back_to_a_marker_file(no_locks):
    with pytest.raises(UserError, match="does not support file locks"), SeedFolder(Path("seed-0")).lock():
        pass
    with pytest.raises(UserError, match="does not support file locks"):
        remove_banks([Path("banks/one")])
    assert not [path for path in Path().rglob("*") if path.is_file()]


def test_doctor_faults_folders_without_locks(no_locks, monkeypatch):
    monkeypatch.setattr(tiny_seed, "seed_findings", list)
    result = CliRunner().invoke(cli, ["doctor", "--json"], catch_exceptions=False)
    faults = {finding["subject"]: finding["cure"] for finding in json.loads(result.stdout) if finding["fault"]}
    assert result.exit_code == 1 and list(faults) == ["locks in paths.runs", "locks in paths.cache"]
    assert "Move paths.cache" in faults["locks in paths.cache"]


def test_a_wait_for_a_lock_says_for_what(caplog, monkeypatch):
    monkeypatch.setattr("czsl_bench.files._SECONDS_OF_SILENT_WAITING", 0)
    announced, taken = threading.Event(), threading.Event()

    def hold():
        with Lock(Path("lock"), ""):
            taken.set()
            announced.wait(30)

    caplog.set_level(logging.INFO, "czsl_bench")
    caplog.handler.addFilter(lambda _: announced.set() or True)
    threading.Thread(target=hold).start()
    taken.wait()
    with Lock(Path("lock"), "sorting socks"):
        assert caplog.messages == ["Waiting for another command, which is sorting socks."]


def test_a_container_cannot_turn_fp32_into_tf32(monkeypatch):
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    with restoring_globals():
        torch.set_float32_matmul_precision("high")  # as torch starts under the first variable
        with prepared_process(TrialResources()):
            assert not torch.backends.cuda.matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32
            assert not [name for name in os.environ if "TF32" in name]
        assert torch.backends.cuda.matmul.allow_tf32 and os.environ["NVIDIA_TF32_OVERRIDE"] == "1"


def test_the_frozen_backbone_stays_in_fp32_under_tf32_with_fresh_views(toy, monkeypatch):
    allowed, call = set(), Backbone.__call__

    def noted(backbone, pixels, *more):
        if pixels.any():  # planning tries the backbone on a black image
            allowed.add((len(pixels), torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32))
        return call(backbone, pixels, *more)

    monkeypatch.setattr(Backbone, "__call__", noted)
    settings = {"train.precision": "tf32", "protocol.views": "fresh", "train.epochs": 1, "train.batch_size": 15}
    train("compcos", toy, settings)
    assert {flags[1:] for flags in allowed if flags[0] == 15} == {(False, False)}


def bmm_goes_to_python():
    kernels = torch._C._dispatch_dump("aten::bmm").splitlines()
    return any(line.startswith("CUDA:") and "_native" in line for line in kernels)


@pytest.mark.skipif(not bmm_goes_to_python(), reason="this torch compiles no kernel in eager mode")
@pytest.mark.parametrize("context", [lambda: prepared_process(TrialResources()), exact_and_single_threaded])
def test_no_kernel_is_compiled_in_training_or_for_a_bank(context):
    with context():
        assert not bmm_goes_to_python()
    assert bmm_goes_to_python()


def test_doctors_seed_has_a_batched_outer_product(tmp_path, monkeypatch):
    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.bmm.default:
                inner_sizes.add(args[0].shape[2])
            return func(*args, **(kwargs or {}))

    def backward_once(self, *arguments, **options):
        with Products():
            backward(self, *arguments, **options)
        raise KeyboardInterrupt

    inner_sizes, backward = set(), torch.Tensor.backward
    monkeypatch.setattr(torch.Tensor, "backward", backward_once)
    with pytest.raises(KeyboardInterrupt):
        tiny_seed._train(tmp_path, SimpleNamespace(index=0, send=pytest.fail))
    assert 1 in inner_sizes


@pytest.mark.parametrize(("driver", "expected"), [("535.104", "1"), ("550.54", None)])
def test_ranks_on_rtx_40_gpus_get_the_variables_that_accelerate_demands(driver, expected, tmp_path, monkeypatch):
    listing = "echo '2, NVIDIA GeForce RTX 4090'; echo '2, NVIDIA GeForce RTX 4090'"
    script = f'#!/bin/sh\ncase "$1" in *driver*) echo {driver};; *) {listing};; esac\n'
    write(tmp_path / "bin/nvidia-smi", script).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("LOCAL_RANK", "0")
    at_the_start = []

    def start_nccl(*_, **__):
        at_the_start.append((os.environ.get("NCCL_P2P_DISABLE"), os.environ.get("NCCL_IB_DISABLE")))

    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.distributed, "init_process_group", start_nccl)
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: None)
    two_gpus = SimpleNamespace(processes=2, uses_gpu=True)
    with restoring_globals():
        ranks._join(0, two_gpus, tmp_path)
    with restoring_globals(), external.ExternalLaunch(processes=2).joined(two_gpus):
        pass
    assert at_the_start == [(expected, expected)] * 2


class SlowNode:
    """A node of Ray's that registers, or loses its raylet, after so many seconds of a made-up clock."""

    def __init__(self, monkeypatch, registers=10**6, dies=10**6):
        self.now, self.registers, self.dies, self.killed = 0, registers, dies, False
        self._ray_params = SimpleNamespace()
        monkeypatch.setattr(slow_start, "time", SimpleNamespace(monotonic=lambda: self.now, sleep=self.sleep))

    def sleep(self, _):
        self.now += 1

    def get_gcs_client(self):
        return SimpleNamespace(get_all_node_info=lambda: self.now >= self.registers)

    def dead_processes(self):
        return [("raylet", None)] if self.now >= self.dies else []

    def kill_all_processes(self, **_):
        self.killed = True


def test_a_slow_ray_is_waited_for_with_a_message(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "czsl_bench")
    node = SlowNode(monkeypatch, registers=100)
    slow_start.start_and_wait(node, lambda _: None, choose_port=True)
    assert node.now == 100 and not node.killed and node._ray_params.runtime_env_agent_port
    assert caplog.messages == ["Waiting for Ray to start, for up to 300 seconds."]


@pytest.mark.parametrize(("dies", "cause"), [(15, "'raylet' ended"), (10**6, "not ready after 300 seconds")])
def test_a_ray_that_does_not_start_is_ended(monkeypatch, dies, cause):
    node = SlowNode(monkeypatch, dies=dies)
    with pytest.raises(RuntimeError, match=cause):
        slow_start.start_and_wait(node, lambda _: None, choose_port=False)
    assert node.killed and node.now == min(dies, 301)
