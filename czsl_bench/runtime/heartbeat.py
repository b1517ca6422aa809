"""Tells a supervisor, if there is one, that this process is making progress."""

import ctypes

_beats = ctypes.c_uint64()


def beat() -> None:
    """Reports progress. Call it after each step, after each scored block, and during any expected long wait."""
    _beats.value += 1


def count_in(shared: ctypes.c_uint64) -> None:
    """Makes `beat` count in this shared memory, which the supervisor reads."""
    global _beats
    _beats = shared
