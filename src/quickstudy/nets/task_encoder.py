"""TESP's networks: an encoder from episodes to a task's embedding, and an actor that takes it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quickstudy.core.types import Percept, PerTask
from quickstudy.nets.distributions import Distribution, choose
from quickstudy.nets.gru import GRU
from quickstudy.nets.mlp import zeros
from quickstudy.nets.normalizer import Normalizer
from quickstudy.nets.policy import Policy, policy_inputs
from quickstudy.ops.host_random import host_rng

_COLUMN_NORM = 0.01


class TaskEncoder(eqx.Module):
    """A GRU reads each episode. The embedding is the mean of their projected last states."""

    gru: GRU
    projection: Array
    bias: Array

    def __init__(self, inputs: int, size: int, outputs: int, span: int, *, key: Array) -> None:
        gru_key, projection_key = jax.random.split(key)
        self.gru = GRU(inputs, size, span, key=gru_key)
        weights = host_rng(projection_key).normal(size=(size, outputs))
        weights *= _COLUMN_NORM / np.linalg.norm(weights, axis=0)
        self.projection, self.bias = jax.device_put(weights.astype(np.float32)), zeros(outputs)

    def __call__(self, steps: Array, valid: Array) -> Array:
        """`steps` are [episodes, T, D]. With no valid episode the embedding is zero."""

        def read(hidden: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
            return jnp.where(row[1], self.gru(hidden, row[0]), hidden), None

        def embed(*episode: Array) -> Array:
            start = jnp.zeros(self.gru.size, steps.dtype)
            last, _ = jax.lax.scan(jax.checkpoint(read, prevent_cse=False), start, episode)
            return last @ self.projection + self.bias

        present = valid[:, :1]
        total = jnp.where(present, jax.vmap(embed)(steps, valid), 0).sum(axis=0)
        return total / jnp.maximum(present.sum(), 1)


def conditioned(policy: Policy, embedding: Array, obs: Array) -> Distribution:
    features, mask = policy.split(obs)
    return policy.from_outputs(policy.network(jnp.concatenate([features, embedding])), mask)


class EmbeddingActor(eqx.Module):
    policy: Policy
    normalizer: Normalizer
    embedding: Array | PerTask[Array]
    deterministic: bool = eqx.field(static=True, default=False)

    def initial_memory(self) -> None:
        return None

    def act(
        self, memory: None, percept: Percept, key: Array
    ) -> tuple[Array, None, dict[str, Array]]:
        assert not isinstance(self.embedding, PerTask), "the sampler hands each slot its own task's"
        inputs = policy_inputs(self.normalizer, percept.obs, self.policy.mask_span)
        distribution = conditioned(self.policy, self.embedding, inputs)
        action, log_prob = choose(distribution, key, self.deterministic, percept.action_mask)
        return action, None, {"log_prob": log_prob}
