"""NumPy's generator under a JAX key. JAX would compile a program for each shape that it draws."""

import jax
import numpy as np

from quickstudy.core.types import Key


def host_rng(key: Key) -> np.random.Generator:
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))
