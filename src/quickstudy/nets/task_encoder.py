"""An encoder from episodes to a task's embedding, and a policy that reads the embedding."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from quickstudy.nets.distributions import Distribution
from quickstudy.nets.gru import GRU
from quickstudy.nets.mlp import zeros
from quickstudy.nets.policy import Policy
from quickstudy.ops.host_random import host_rng

_COLUMN_NORM = 0.01


class TaskEncoder(eqx.Module):
    """A GRU reads each episode. The embedding is the mean of their projected last states."""

    gru: GRU
    projection: Float[Array, "hidden embedding"]
    bias: Float[Array, " embedding"]

    def __init__(
        self, inputs: int, size: int, outputs: int, span: int, *, key: PRNGKeyArray
    ) -> None:
        gru_key, projection_key = jax.random.split(key)
        self.gru = GRU(inputs, size, span, key=gru_key)
        weights = host_rng(projection_key).normal(size=(size, outputs))
        weights *= _COLUMN_NORM / np.linalg.norm(weights, axis=0)
        self.projection, self.bias = jax.device_put(weights.astype(np.float32)), zeros(outputs)

    def __call__(
        self, steps: Float[Array, "episodes time inputs"], valid: Bool[Array, "episodes time"]
    ) -> Float[Array, " embedding"]:
        """With no valid episode the embedding is zero."""

        def read(hidden: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
            return jnp.where(row[1], self.gru(hidden, row[0]), hidden), None

        def embed(*episode: Array) -> Array:
            start = jnp.zeros(self.gru.size, steps.dtype)
            last, _ = jax.lax.scan(jax.checkpoint(read, prevent_cse=False), start, episode)
            return last @ self.projection + self.bias

        present = valid[:, :1]
        total = jnp.where(present, jax.vmap(embed)(steps, valid), 0).sum(axis=0)
        return total / jnp.maximum(present.sum(), 1)


def conditioned(
    policy: Policy, embedding: Float[Array, " embedding"], obs: Float[Array, " inputs"]
) -> Distribution:
    features, mask = policy.split(obs)
    return policy.from_outputs(policy.network(jnp.concatenate([features, embedding])), mask)
