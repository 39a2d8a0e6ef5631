"""Between JAX's random keys and NumPy."""

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, UInt

from quickstudy.core.types import AnyArray


def host_rng(key: PRNGKeyArray) -> np.random.Generator:
    """JAX would compile a program for each shape that it draws."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def stored_key(words: UInt[AnyArray, " words"], like: PRNGKeyArray) -> PRNGKeyArray:
    """The key whose `key_data` a state holds, as a checkpoint cannot hold a key itself."""
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(like))
