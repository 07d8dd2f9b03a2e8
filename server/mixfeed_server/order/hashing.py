"""The only source of randomness: hashes of counters, which no library release can change."""

import hashlib

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Words = NDArray[np.uint64]

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
_SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)


def make_key(purpose: str, seed: int, name: str = "") -> np.uint64:
    """Return a key unrelated to that of any other (purpose, seed, name)."""
    digest = hashlib.sha256(f"{purpose}:{seed}:{name}".encode()).digest()
    return np.uint64(int.from_bytes(digest[:8], "little"))


def hash_counters(keys: Words | np.uint64, counters: Words | Ints) -> Words:
    """Return SplitMix64's output function of `key + counter * gamma`, modulo 2**64."""
    words = counters.view(np.uint64) * _GOLDEN_GAMMA
    words += keys
    words ^= words >> np.uint64(30)
    words *= _FIRST_MULTIPLIER
    words ^= words >> np.uint64(27)
    words *= _SECOND_MULTIPLIER
    words ^= words >> np.uint64(31)
    return words


def subkeys(keys: Words, label: int) -> Words:
    """Return an unrelated key for each key, one family per label."""
    return hash_counters(keys, np.full(len(keys), label, np.uint64))
