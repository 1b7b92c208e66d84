"""64-bit hashes that are the same on every machine and in every version."""

from collections.abc import Sequence

import farmhash
import numpy as np


def fingerprints(contents: Sequence[bytes]) -> np.ndarray:
    """FarmHash's Fingerprint64, which `tf.fingerprint` computes too."""
    return np.fromiter(map(farmhash.Fingerprint64, contents), np.uint64, len(contents))


def scramble(numbers: np.ndarray, seed: int) -> np.ndarray:
    """SplitMix64. Unlike NumPy's generators, it will give the same bytes in every version."""
    state = (numbers.astype(np.uint64) + np.uint64((seed << 40) % 2**64)) * 0x9E3779B97F4A7C15
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return state ^ (state >> 31)
