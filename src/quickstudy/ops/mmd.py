"""Maximum mean discrepancy (Gretton et al. 2012) between two sets of (state, action) pairs."""

import jax.numpy as jnp
from jax import Array


def squared_mmd(states: Array, actions: Array, other_actions: Array) -> Array:
    """Both sets have the states [n, S]. `actions` are [draws, n, A], and the others [n, A].

    The kernel is Gaussian with σ = 1. Its diagonals are kept, so with one draw the result is
    never negative, and is zero for equal sets.
    """
    near = _kernel(states, states)

    def mean_kernel(first: Array, second: Array) -> Array:
        return jnp.mean(near * _kernel(first, second))

    # Each draw meets the next, which is linear in the draws and does not penalize their spread.
    pairs = list(zip(actions, jnp.roll(actions, 1, axis=0), strict=True))
    own = sum(mean_kernel(a, b) - 2 * mean_kernel(a, other_actions) for a, b in pairs) / len(pairs)
    return own + mean_kernel(other_actions, other_actions)


def _kernel(first: Array, second: Array) -> Array:
    squares = (first**2).sum(axis=1)[:, None] + (second**2).sum(axis=1)[None]
    return jnp.exp(first @ second.T - 0.5 * squares)
