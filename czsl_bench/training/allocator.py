"""When glibc hands freed memory back to the system. Under any other C library these do nothing."""

import ctypes

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # from malloc.h


def _call(name: str, *arguments: int) -> None:
    if hasattr(library := ctypes.CDLL(None), "gnu_get_libc_version"):
        getattr(library, name)(*arguments)


def keep_freed_memory() -> None:
    """By default large tensors go back at once, and the next step faults every page in again."""
    _call("malloc_trim", 0)  # but not what this worker's last trial freed
    _call("mallopt", _MMAP_THRESHOLD, 32 << 20)
    _call("mallopt", _TRIM_THRESHOLD, 256 << 20)
    _call("mallopt", _TOP_PAD, 16 << 20)


def return_freed_memory() -> None:
    """For a text tower, which frees tensors between those kept for backward: the holes would add half to its memory."""
    _call("mallopt", _MMAP_THRESHOLD, 1 << 20)
