"""A gated recurrent unit (Cho et al. 2014)."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from quickstudy.nets.memory import Memory
from quickstudy.nets.mlp import xavier, zeros
from quickstudy.ops.host_random import host_rng

Hidden = Float[Array, " memory"]

_INPUT_SCALE = 0.25


class GRU(Memory[Hidden]):
    """Its units start with memories that last from one step to `span` (Tallec and Ollivier 2018).

    With the usual zero bias all of them halve at each step, and a long memory is slow to learn.
    """

    input_weights: Float[Array, "inputs 3*memory"]
    hidden_weights: Float[Array, "memory 3*memory"]
    bias: Float[Array, " 3*memory"]

    def __init__(self, inputs: int, size: int, span: int, *, key: PRNGKeyArray) -> None:
        rng = host_rng(key)
        self.input_weights = xavier(rng, inputs, 3 * size, _INPUT_SCALE)
        self.hidden_weights = xavier(rng, size, 3 * size)
        update_bias = -np.log(rng.uniform(1, max(span, 2), size))
        self.bias = jax.device_put(np.pad(update_bias, (0, 2 * size)).astype(np.float32))

    @property
    def size(self) -> int:
        return len(self.hidden_weights)

    def initial_state(self) -> Hidden:
        return zeros(self.size)

    def step(self, state: Hidden, x: Float[Array, " inputs"]) -> tuple[Hidden, Hidden]:
        state = self(state, x)
        return state, state

    def __call__(
        self, hidden: Hidden, x: Float[Array, " inputs"], extra: Hidden | float = 0.0
    ) -> Hidden:
        """`extra` is a further input to the candidate state."""
        update_x, reset_x, candidate_x = jnp.split(x @ self.input_weights + self.bias, 3)
        update_h, reset_h, candidate_h = jnp.split(hidden @ self.hidden_weights, 3)
        reset = jax.nn.sigmoid(reset_x + reset_h)
        candidate = jnp.tanh(candidate_x + extra + reset * candidate_h)
        return hidden + jax.nn.sigmoid(update_x + update_h) * (candidate - hidden)
