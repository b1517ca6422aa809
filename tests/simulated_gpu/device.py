"""The simulated tensors, and the parts of torch.cuda that answer for them."""

import contextlib
import ctypes
import threading
from types import SimpleNamespace

import torch
import torch._dynamo  # its import asks about the device, and must get the real answer
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _push_mode

aten, GPU, CPU = torch.ops.aten, torch.device("cuda", 0), torch.device("cpu")
NAME, MEMORY = "simulated GPU", 24 * 10**9
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
calls = []  # of torch.cuda's functions that manage memory


class Simulated(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        form = values.shape, values.stride(), values.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(cls, *form, dtype=values.dtype, device=GPU)
        tensor.on_cpu = values
        return tensor

    def __tensor_flatten__(self):
        return ["on_cpu"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Simulated(inner["on_cpu"])

    def __repr__(self):
        return f"Simulated({self.on_cpu})"

    def tolist(self):
        return self.on_cpu.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


class _MakingSimulated(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


def _on_cpu(value):
    return value.on_cpu if isinstance(value, Simulated) else CPU if isinstance(value, torch.device) else value


def _mapped(function, value):
    """An operator's arguments and results nest only so, and torch's pytree would take half of all the time."""
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, each) for each in value])
    if isinstance(value, dict):
        return {key: _mapped(function, each) for key, each in value.items()}
    return function(value)


def _run(func, args, kwargs):
    if kwargs.get("pin_memory"):
        kwargs = {**kwargs, "pin_memory": False}
    values = []
    _mapped(values.append, (args, kwargs))
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    simulated, target = any(isinstance(tensor, Simulated) for tensor in tensors), kwargs.get("device")
    if not simulated and not (target and target.type == "cuda"):
        return func(*args, **kwargs)
    if simulated:
        _refuse_mixed_devices(func, args, tensors)
    result = _as_cuda_computes(func, *_mapped(_on_cpu, (args, kwargs)))
    if target and target.type == "cpu":
        return result
    if torch.Tag.inplace_view in func.tags:
        _reshape_the_wrapper(func, args, kwargs)
    changed = {id(_on_cpu(tensor)): tensor for tensor in tensors} if func._schema.is_mutable else {}

    def wrapped(value):
        if not isinstance(value, torch.Tensor):
            return value
        return changed[id(value)] if id(value) in changed else Simulated(value)

    return _mapped(wrapped, result)


def _refuse_mixed_devices(func, args, tensors):
    """CUDA takes from the CPU only single numbers, indices, and what it is told to copy."""
    indices = args[1] if func.overloadpacket in _INDEXING and isinstance(args[0], Simulated) else ()
    for tensor in tensors:
        excused = isinstance(tensor, Simulated) or not tensor.dim() or any(tensor is index for index in indices)
        if not excused and func.overloadpacket is not aten.copy_:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {func} has cuda:0 and cpu.")


def _as_cuda_computes(func, args, kwargs):
    """The kernels whose rules for types differ between the devices."""
    operation = func.overloadpacket
    if operation is aten.native_layer_norm and args[2] is not None and args[0].dtype != args[2].dtype:
        raise RuntimeError("CUDA's layer_norm takes no mixed types.")
    if operation in (aten._softmax, aten._log_softmax) and args[2]:
        return func(args[0].float(), args[1], False)
    if operation in (aten._softmax_backward_data, aten._log_softmax_backward_data):
        return func(*args[:3], args[0].dtype).to(args[3])
    return func(*args, **kwargs)


def _reshape_the_wrapper(func, args, kwargs):
    before = torch._C._meta_in_tls_dispatch_include()
    torch._C._set_meta_in_tls_dispatch_include(True)
    try:
        with no_dispatch():
            func(*args, **kwargs)
    finally:
        torch._C._set_meta_in_tls_dispatch_include(before)


def install():
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    ctypes.c_int.in_dll(ctypes.CDLL(None), "simulated_devices").value = 16
    properties = SimpleNamespace(name=NAME, total_memory=MEMORY, uuid="0", major=8, minor=0)
    answers = {
        **dict.fromkeys(["_lazy_init", "set_device", "synchronize", "set_rng_state", "manual_seed_all"]),
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "_is_in_bad_fork": False,
        "device_count": 1,
        "current_device": 0,
        "max_memory_allocated": 0,
        "mem_get_info": (MEMORY, MEMORY),
        "get_device_name": NAME,
        "get_device_properties": properties,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    for name in ("empty_cache", "reset_peak_memory_stats"):
        setattr(torch.cuda, name, lambda *_, name=name: calls.append(name))
    torch.cuda.get_rng_state = lambda *_: torch.get_rng_state()
    torch.cuda.Event, torch.cuda.device = torch.cpu.Event, type("device", (contextlib.nullcontext,), {})
    torch.accelerator.is_available = lambda: False
    torch.inference_mode = torch.no_grad  # inference tensors would pass the wrapper by
    torch.backends.cudnn.enabled = False
    for kernel in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(False)
    _MakingSimulated().__enter__()
    run = threading.Thread.run

    def run_simulated(thread):  # a dispatch mode belongs to its thread
        _push_mode(_MakingSimulated())
        run(thread)

    threading.Thread.run = run_simulated
