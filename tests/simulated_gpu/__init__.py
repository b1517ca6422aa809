"""A simulated GPU: tensors that say they are on cuda:0, and hold a CPU's values.

CUDA's autocast rules apply to them, and to mix devices raises. It shows nothing about real kernels, fused attention,
NCCL, CUDA graphs or speed. It rests on private symbols of torch and cannot be undone, so it gets a process of its own.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

# Loaded before torch's libraries, so that their C++ finds a driver and a device.
_DRIVER = """
int simulated_devices;
signed char _ZN3c104cuda12device_countEv(void) { return simulated_devices; }  /* c10::cuda::device_count() */
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *flags = 0; *active = 1; return 0; }
"""


def environment(folder):
    """For a process that will call `device.install()`."""
    if not (torch.version.cuda and sys.platform == "linux" and shutil.which("cc")):
        pytest.skip("the simulated GPU needs Linux, a C compiler and a CUDA build of torch")
    library = Path(folder, "driver.so")
    compiler = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-x", "c", "-"]
    subprocess.run(compiler, input=_DRIVER, text=True, check=True)
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "LD_PRELOAD": str(library), "PYTHONPATH": path}
