"""Everything that depends on the operating system. No other module checks which system this is."""

import ctypes
import errno
import io
import math
import os
import select
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

if sys.platform == "win32":
    import msvcrt
    from ctypes import wintypes
else:
    import fcntl
    import resource

IS_LINUX = sys.platform == "linux"  # only there do we use Ray, several ranks, and signals between processes
IS_MACOS = sys.platform == "darwin"
IS_WINDOWS = sys.platform == "win32"
# A forked child starts at once, while a spawned one takes seconds to import torch. Windows cannot fork, and on macOS
# a forked child may abort.
START_METHOD = "fork" if IS_LINUX else "spawn"
# For a child that must inherit nothing that this process has imported or started, such as CUDA.
CLEAN_START_METHOD = "forkserver" if IS_LINUX else "spawn"
# The value of CUDA_VISIBLE_DEVICES that hides every GPU. Windows deletes a variable that is set to nothing.
NO_GPUS = "-1" if IS_WINDOWS else ""
if IS_WINDOWS:
    SYSTEM_FOLDERS = [os.environ.get("SYSTEMROOT", "C:/Windows"), f"{sys.base_prefix}/DLLs", f"{sys.prefix}/Library"]
elif IS_MACOS:
    SYSTEM_FOLDERS = ["/dev", "/etc", "/private/etc", "/Library", "/System", "/usr/lib", "/usr/share"]
else:
    SYSTEM_FOLDERS = ["/dev", "/etc", "/proc", "/sys", "/usr/include", "/usr/lib", "/usr/local/cuda", "/usr/share"]
CRASH_SIGNALS = [each for each in signal.Signals if each.name in ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL")]
# Each step allocates its large tensors again, and huge pages make those page faults cheap. glibc reads this variable
# when a process starts.
HUGE_PAGES = "GLIBC_TUNABLES", "glibc.malloc.hugetlb=1"
LOOPBACK_INTERFACE = "lo"
# Lustre without its flock option gives the first error, and NFS without a lock daemon the second.
NO_LOCKS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP
_PROC_SELF = Path("/proc/self")
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # from malloc.h
_LOCK_AT_ONCE, _LOCK_EXCLUSIVELY, _LOCK_VIOLATION = 1, 2, 33  # from Windows' headers
_FIRST_WINDOWS_CRASH_CODE = 0xC0000000
_SECONDS_FOR_A_READER = 10
_seeking = threading.Lock()


def _cgroups(controller: str) -> Iterator[Path]:
    """Yields this process's control groups (v1 and v2) and their ancestors, where Slurm sets the job's limits."""
    if not IS_LINUX or not (_PROC_SELF / "cgroup").exists():
        return
    own = {}  # v2 names no controller
    for line in (_PROC_SELF / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        own.update(dict.fromkeys(controllers.split(","), Path(path)))
    for line in (_PROC_SELF / "mountinfo").read_text().splitlines():
        mount_fields, file_system_fields = line.split(" - ", 1)
        root, mount = mount_fields.split()[3:5]
        kind, *_, options = file_system_fields.split()
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            group = own.get("" if kind == "cgroup2" else controller, Path(root))
            below = group.relative_to(root) if group.is_relative_to(root) else Path()
            yield from (mount / level for level in (below, *below.parents))


def _limit(group: Path, *names: str) -> list[int]:
    """Returns the numbers in those of the named files that exist, or an empty list if there is no limit."""
    words = []
    for name in names:
        with suppress(OSError):
            words += (group / name).read_text().split()
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def usable_cores() -> int:
    """Returns the number of cores that this process may use, given its affinity and its control groups."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = (_limit(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for group in _cgroups("cpu"))
    return min([cores, *(math.ceil(quota / period) for quota, period in filter(None, quotas))])


def usable_memory() -> int:
    """Returns the bytes of memory that are left for other processes, within the limits of the control groups."""
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    own = psutil.Process().memory_info().rss
    limits = [limit for group in _cgroups("memory") for name in names for limit in _limit(group, name)]
    return min([psutil.virtual_memory().available, *(max(limit - own, 0) for limit in limits)])


def end_group_with(lifeline: int) -> None:
    """Starts a process group that Linux kills when the other end of the pipe `lifeline` closes.

    This needs no thread, so it also works while the GIL is held.
    """
    os.setpgid(0, 0)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    closed = select.poll()
    closed.register(lifeline, select.POLLIN)
    if closed.poll(0):
        os._exit(1)


def kill_descendants(pid: int) -> None:
    """Kills all processes that `pid` has started, directly or indirectly."""
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                process.kill()


def crash_name(exit_code: int) -> str | None:
    """Names the crash that a child's exit code stands for. Returns None if the child exited or was killed."""
    if exit_code >= _FIRST_WINDOWS_CRASH_CODE:
        return f"the Windows exception 0x{exit_code:X}"
    return signal_name(-exit_code) if -exit_code in CRASH_SIGNALS else None


def signal_name(number: int) -> str:
    """Returns a signal's name and description, for a message."""
    name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
    return f"{name} ({signal.strsignal(number)})"


def peak_memory() -> int:
    """Returns this process's peak resident memory in bytes, since it started or since `reset_peak_memory`."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, getrusage would count the process that started this one too
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def reset_peak_memory() -> None:
    """Resets the value of `peak_memory`. This works only on Linux."""
    if IS_LINUX:
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def read_at(descriptor: int, offset: int, target: memoryview) -> bool:
    """Fills `target` from a file that threads may share. Returns False if the file ends too early."""
    while target.nbytes:
        done = _read_some(descriptor, offset, target)
        if not done:
            return False
        target = target[done:]
        offset += done
    return True


def _read_some(descriptor: int, offset: int, target: memoryview) -> int:
    if IS_LINUX:
        return os.preadv(descriptor, [target], offset)
    with _seeking, io.FileIO(descriptor, closefd=False) as file:
        file.seek(offset)
        return file.readinto(target) or 0


def bytes_on_disk(path: Path) -> int:
    """Returns the space that a file takes. Its unwritten parts take none, except on Windows."""
    status = path.stat()
    return status.st_size if IS_WINDOWS else status.st_blocks * 512


def replace_file(source: Path, target: Path) -> None:
    """Renames a file over another. Windows refuses that while any process reads either file, so there it waits."""
    deadline = time.monotonic() + _SECONDS_FOR_A_READER
    while IS_WINDOWS and not target.is_dir() and time.monotonic() < deadline:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(0.02)
    source.replace(target)


def supports_locks(folder: Path) -> bool:
    """Tries a lock on a temporary file. A folder that cannot be written to passes, as nothing is locked there."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            try_lock(file.fileno(), shared=False)
    except OSError as error:
        return error.errno not in NO_LOCKS
    return True


def try_lock(descriptor: int, shared: bool) -> bool:
    """Takes a lock that lasts until the file is closed, or returns False if another holder prevents that.

    filelock has no shared lock on a plain file, and it cannot look at a lock without write access.
    """
    if sys.platform == "win32":
        lock_file = ctypes.WinDLL("kernel32", use_last_error=True).LockFileEx
        handle = wintypes.HANDLE(msvcrt.get_osfhandle(descriptor))
        flags = _LOCK_AT_ONCE if shared else _LOCK_AT_ONCE | _LOCK_EXCLUSIVELY
        position = ctypes.create_string_buffer(32)  # an OVERLAPPED of zeros: filelock too locks the first byte
        if lock_file(handle, flags, 0, 1, 0, position):
            return True
        if ctypes.get_last_error() == _LOCK_VIOLATION:
            return False
        raise OSError(errno.ENOLCK, ctypes.FormatError(ctypes.get_last_error()))
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _call_glibc(name: str, *arguments: int | None) -> None:
    if IS_LINUX and hasattr(library := ctypes.CDLL(None), "gnu_get_libc_version"):
        getattr(library, name)(*arguments)


def flush_output() -> None:
    """Flushes Python's output buffers, and those of C's printf."""
    for stream in filter(None, (sys.stdout, sys.stderr, sys.__stdout__)):
        stream.flush()
    _call_glibc("fflush", None)


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory for reuse.

    By default, it returns large tensors to the system at once, and the next step has a page fault for every page.
    """
    _call_glibc("malloc_trim", 0)  # first, release what the previous trial in this process has freed
    _call_glibc("mallopt", _MMAP_THRESHOLD, 32 << 20)
    _call_glibc("mallopt", _TRIM_THRESHOLD, 256 << 20)
    _call_glibc("mallopt", _TOP_PAD, 16 << 20)


def return_freed_memory() -> None:
    """Makes glibc return large freed blocks to the system.

    A text tower frees tensors that lie between those kept for the backward pass. These gaps would add 50% to its
    memory.
    """
    _call_glibc("mallopt", _MMAP_THRESHOLD, 1 << 20)
