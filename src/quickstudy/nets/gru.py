"""A gated recurrent unit (Cho et al. 2014)."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quickstudy.nets.mlp import xavier
from quickstudy.ops.host_random import host_rng

_INPUT_SCALE = 0.25


class GRU(eqx.Module):
    """Its units start with memories that last from one step to `span` (Tallec and Ollivier 2018).

    With the usual zero bias all of them halve at each step, and a long memory is slow to learn.
    """

    input_weights: Array
    hidden_weights: Array
    bias: Array

    def __init__(self, inputs: int, size: int, span: int, *, key: Array) -> None:
        rng = host_rng(key)
        self.input_weights = xavier(rng, inputs, 3 * size, _INPUT_SCALE)
        self.hidden_weights = xavier(rng, size, 3 * size)
        update_bias = -np.log(rng.uniform(1, max(span, 2), size))
        self.bias = jax.device_put(np.pad(update_bias, (0, 2 * size)).astype(np.float32))

    @property
    def size(self) -> int:
        return len(self.hidden_weights)

    def __call__(self, hidden: Array, x: Array, extra: Array | float = 0.0) -> Array:
        """`extra` is a further input to the candidate state."""
        update_x, reset_x, candidate_x = jnp.split(x @ self.input_weights + self.bias, 3)
        update_h, reset_h, candidate_h = jnp.split(hidden @ self.hidden_weights, 3)
        reset = jax.nn.sigmoid(reset_x + reset_h)
        candidate = jnp.tanh(candidate_x + extra + reset * candidate_h)
        return hidden + jax.nn.sigmoid(update_x + update_h) * (candidate - hidden)
