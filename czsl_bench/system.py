"""All that is particular to Linux and glibc. On other systems each function falls back, or does nothing."""

import ctypes
import errno
import fcntl
import math
import os
import resource
import select
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# Each step faults its large tensors in anew, which huge pages make cheap. glibc reads this as a process starts.
HUGE_PAGES = "GLIBC_TUNABLES", "glibc.malloc.hugetlb=1"
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
# Lustre without its flock option gives the first error, and NFS without a lock daemon the second.
NO_LOCKS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP
_PROC_SELF = Path("/proc/self")
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # from malloc.h


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's control groups, v1 and v2, and all above them: Slurm limits the job, two or three levels up."""
    if not (_PROC_SELF / "cgroup").exists():
        return
    own = {}  # v2 names no controller
    for line in (_PROC_SELF / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        own.update(dict.fromkeys(controllers.split(","), Path(path)))
    for line in (_PROC_SELF / "mountinfo").read_text().splitlines():
        (_, _, _, root, mount, *_), (kind, *_, options) = (half.split() for half in line.split(" - ", 1))
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            group = own.get("" if kind == "cgroup2" else controller, Path(root))
            below = group.relative_to(root) if group.is_relative_to(root) else Path()
            yield from (mount / level for level in (below, *below.parents))


def _limit(group: Path, *names: str) -> list[int]:
    """The numbers in those of the files that exist, or none if there is no limit."""
    words = []
    for name in names:
        with suppress(OSError):
            words += (group / name).read_text().split()
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = (_limit(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for group in _cgroups("cpu"))
    return min([cores, *(math.ceil(quota / period) for quota, period in filter(None, quotas))])


def usable_memory() -> int:
    """What is left for other processes, beside this one."""
    names, own = ("memory.max", "memory.high", "memory.limit_in_bytes"), psutil.Process().memory_info().rss
    limits = [limit for group in _cgroups("memory") for name in names for limit in _limit(group, name)]
    return min([psutil.virtual_memory().available, *(max(limit - own, 0) for limit in limits)])


def end_group_with(lifeline: int) -> None:
    """Starts a process group, which the kernel kills when the pipe's other end closes. It needs no thread or GIL."""
    os.setpgid(0, 0)
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    else:
        threading.Thread(target=lambda: (os.read(lifeline, 1), os.killpg(0, signal.SIGKILL)), daemon=True).start()
    closed = select.poll()
    closed.register(lifeline, select.POLLIN)
    if closed.poll(0):
        os._exit(1)


def peak_memory() -> int:
    """This process's peak resident bytes, since it started or since `reset_peak_memory`."""
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, getrusage would count the process that started this one too
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def reset_peak_memory() -> None:
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def read_at(descriptor: int, offset: int, target: memoryview) -> bool:
    """Fills `target` from a file that threads may share. Returns False if the file ends too early."""
    while target.nbytes:
        done = os.preadv(descriptor, [target], offset)
        if not done:
            return False
        target = target[done:]
        offset += done
    return True


def supports_locks(folder: Path) -> bool:
    """Tries a lock on a temporary file. A folder that cannot be written to passes, as nothing is locked there."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in NO_LOCKS
    return True


def try_lock(descriptor: int, shared: bool) -> bool:
    """Takes a lock that lasts until the file is closed, or returns False if another holder prevents that.

    filelock has no shared lock on a plain file, and it cannot look at a lock without write access.
    """
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _call_glibc(name: str, *arguments: int | None) -> None:
    if hasattr(library := ctypes.CDLL(None), "gnu_get_libc_version"):
        getattr(library, name)(*arguments)


def flush_output() -> None:
    """Python's buffers, and those of C's printf."""
    for stream in filter(None, (sys.stdout, sys.stderr, sys.__stdout__)):
        stream.flush()
    _call_glibc("fflush", None)


def keep_freed_memory() -> None:
    """By default large tensors go back to the system at once, and the next step faults every page in again."""
    _call_glibc("malloc_trim", 0)  # but not what this process's last trial freed
    _call_glibc("mallopt", _MMAP_THRESHOLD, 32 << 20)
    _call_glibc("mallopt", _TRIM_THRESHOLD, 256 << 20)
    _call_glibc("mallopt", _TOP_PAD, 16 << 20)


def return_freed_memory() -> None:
    """For a text tower, which frees tensors between those kept for backward: the holes would add half to its memory."""
    _call_glibc("mallopt", _MMAP_THRESHOLD, 1 << 20)
