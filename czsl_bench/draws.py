"""Random numbers that are computed from keys. A draw depends on its purpose, and never on earlier draws."""

import hashlib

import torch
from torch import Tensor

# These are SplitMix64's constants (Steele, Lea and Flood, 2014), as signed integers, which torch computes with.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_FIRST = 0xBF58476D1CE4E5B9 - 2**64
_SECOND = 0x94D049BB133111EB - 2**64


def key_of(*purpose: str | int) -> int:
    """Hashes the parts of a purpose, such as a seed and a name, into a signed 64-bit key."""
    return int.from_bytes(hashlib.sha256(repr(purpose).encode()).digest()[:8], "big", signed=True)


# This has the effect of torch.compiler.assume_constant_result, but does not import the compiler in every command.
key_of._dynamo_marked_constant = True  # type: ignore[attr-defined]


def subkeys(keys: Tensor, *purpose: str | int) -> Tensor:
    """Derives new int64 keys for one purpose. They are independent of `keys`, and of the keys for other purposes."""
    return _mix(keys ^ key_of(*purpose))


def uniform(keys: Tensor, count: int) -> Tensor:
    """Returns `count` float64 numbers in [0, 1) for each key, in a new last dimension."""
    steps = torch.arange(1, count + 1, device=keys.device) * _STEP
    return _shift(_mix(keys[..., None] + steps), 11).double() * 2.0**-53


def below(keys: Tensor, bounds: Tensor | int) -> Tensor:
    """Returns an integer in [0, bound) for each key, or 0 where the bound is 0."""
    return (uniform(keys, 1)[..., 0] * bounds).long()


def _mix(state: Tensor) -> Tensor:
    state = (state ^ _shift(state, 30)) * _FIRST
    state = (state ^ _shift(state, 27)) * _SECOND
    return state ^ _shift(state, 31)


def _shift(state: Tensor, bits: int) -> Tensor:
    """Shifts to the right and fills with zeros. Torch's own `>>` fills with the sign bit."""
    return (state >> bits) & ((1 << (64 - bits)) - 1)
