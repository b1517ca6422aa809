"""Reads, sets and restores the process-wide settings that can change a result."""

import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch

_Access = tuple[Callable[[], Any], Callable[[Any], object]]
THREADS = "torch.set_num_threads"
FOR_TRAINING = {
    "torch.set_flush_denormal": True,  # weight decay makes unused weights denormal, and CPUs are slow on such numbers
    "torch.use_deterministic_algorithms": (True, True),  # an operation without a deterministic kernel only warns
    "torch.utils.deterministic.fill_uninitialized_memory": False,
    "torch.set_float32_matmul_precision": "highest",  # an environment variable can make torch start with TF32
    "torch.backends.cudnn.allow_tf32": False,
    "torch.backends.cuda.enable_cudnn_sdp": False,  # its backward pass is not deterministic
}
_HALF_OF_THE_SMALLEST_NORMAL = sys.float_info.min, 0.5


def _attribute(path: str) -> _Access:
    *above, name = path.split(".")[1:]
    owner = functools.reduce(getattr, above, torch)
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _precision(backend: str, operation: str) -> _Access:
    return (
        functools.partial(torch._C._get_fp32_precision_getter, backend, operation),
        functools.partial(torch._C._set_fp32_precision_setter, backend, operation),
    )


def _autocast(device: str) -> _Access:
    return functools.partial(torch.is_autocast_enabled, device), functools.partial(torch.set_autocast_enabled, device)


def _set_default_device(device: torch.device) -> None:
    torch.set_default_device(None if device.type == "cpu" else device)
    if device.type == "cpu":  # torch 2.9 leaves a None there, on which its own getter fails
        vars(torch._GLOBAL_DEVICE_CONTEXT).pop("device_context")


# The getter and setter of each setting. The order matters, as torch's older precision flags also change its newer ones.
_SETTINGS: dict[str, _Access] = {
    "torch.set_default_dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "torch.set_default_device": (torch.get_default_device, _set_default_device),
    THREADS: (torch.get_num_threads, torch.set_num_threads),
    "torch.set_grad_enabled": (torch.is_grad_enabled, torch.set_grad_enabled),
    "torch.autograd.set_detect_anomaly": (torch.is_anomaly_enabled, torch.autograd.set_detect_anomaly),
    "torch.set_flush_denormal": (
        lambda: float.__mul__(*_HALF_OF_THE_SMALLEST_NORMAL) == 0,  # torch has no getter
        torch.set_flush_denormal,
    ),
    "torch.use_deterministic_algorithms": (
        lambda: (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        # The public function imports the compiler, which takes a second.
        lambda mode: torch._C._set_deterministic_algorithms(mode[0], warn_only=mode[1]),
    ),
    **{f"torch.set_autocast_enabled('{device}')": _autocast(device) for device in ("cpu", "cuda")},
    "torch.set_float32_matmul_precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    **{
        path: _attribute(path)
        for path in (
            "torch.utils.deterministic.fill_uninitialized_memory",
            *(f"torch.backends.cudnn.{name}" for name in ("allow_tf32", "benchmark", "deterministic", "enabled")),
            *(f"torch.backends.mkldnn.{name}" for name in ("deterministic", "enabled")),
            *(f"torch.backends.cuda.matmul.allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")),
        )
    },
    **{
        f"torch.backends.cuda.enable_{kernel}_sdp": (
            getattr(torch.backends.cuda, f"{kernel}_sdp_enabled"),
            getattr(torch.backends.cuda, f"enable_{kernel}_sdp"),
        )
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    },
    "torch.backends.fp32_precision": _precision("generic", "all"),
    "torch.backends.cudnn.fp32_precision": _precision("cuda", "all"),
    "torch.backends.cuda.matmul.fp32_precision": _precision("cuda", "matmul"),
    **{f"torch.backends.cudnn.{name}.fp32_precision": _precision("cuda", name) for name in ("conv", "rnn")},
    "torch.backends.mkldnn.fp32_precision": _precision("mkldnn", "all"),
    **{
        f"torch.backends.mkldnn.{name}.fp32_precision": _precision("mkldnn", name) for name in ("matmul", "conv", "rnn")
    },
}


def _read(name: str) -> Any:
    with suppress(RuntimeError):  # an older precision flag cannot be read once a newer one contradicts it
        return _SETTINGS[name][0]()
    return None


def global_settings() -> dict[str, Any]:
    """Returns the current global settings, by the name that a method would use to set each."""
    return {name: value for name in _SETTINGS if (value := _read(name)) is not None}


def set_globals(values: Mapping[str, Any]) -> None:
    """Sets the global settings that `values` names."""
    for name, (_, change) in _SETTINGS.items():
        if name in values and _read(name) != values[name]:
            change(values[name])


@contextmanager
def restoring_globals() -> Iterator[None]:
    """Restores torch's settings, the environment variables and the working folder when the block ends."""
    settings = global_settings()
    environment = dict(os.environ)
    folder = os.getcwd()
    try:
        yield
    finally:
        set_globals(settings)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        os.chdir(folder)
