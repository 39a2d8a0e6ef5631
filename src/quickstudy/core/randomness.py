"""Seeded random numbers that need no JAX."""

# ruff: noqa: NPY002

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

_INCREMENT = np.uint64(0x9E3779B97F4A7C15)  # of SplitMix64


def seed_globals(seed: int) -> None:
    """Many simulators draw from the global generators of NumPy and Python."""
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seed the global generators in a block, and leave the caller's own streams as they were."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    seed_globals(seed)
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def keyed_bits(seeds: np.ndarray, counters: np.ndarray) -> np.ndarray:
    """Output number `counters` of SplitMix64 (Steele et al. 2014) from each uint64 seed."""
    z = seeds + (counters.astype(np.uint64) + np.uint64(1)) * _INCREMENT
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def keyed_uniform(seeds: np.ndarray, count: int) -> np.ndarray:
    """[seeds, count] in [0, 1), without a generator for each seed."""
    return (keyed_bits(seeds[:, None], np.arange(count)[None]) >> np.uint64(11)) / 2.0**53


def keyed_normal(seeds: np.ndarray, count: int) -> np.ndarray:
    radius, angle = np.split(keyed_uniform(seeds, 2 * count), 2, axis=1)
    return np.sqrt(-2 * np.log1p(-radius)) * np.cos(2 * np.pi * angle)
