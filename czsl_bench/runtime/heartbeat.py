"""Tells a supervisor, if there is one, that this process is making progress."""

import ctypes

_beats = ctypes.c_uint64()


def beat() -> None:
    """Call it after each step, each scored block, and in any long wait that is in order."""
    _beats.value += 1


def count_in(shared: ctypes.c_uint64) -> None:
    global _beats
    _beats = shared
