"""Older simulators draw from the global generators of NumPy and Python, so we seed those too."""

# ruff: noqa: NPY002

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def seed_globals(seed: int) -> None:
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seed them for a while, and leave the caller's own streams as they were."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    seed_globals(seed)
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
