"""TESP's parts: the task encoder, its actor, and the buffer of the best episodes."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Shaped

from quickstudy.core.spaces import without_mask
from quickstudy.core.types import AnyArray, Percept, PerTask, Rollout, Spec
from quickstudy.learning.arrays import host_rng
from quickstudy.learning.distributions import Distribution, choose
from quickstudy.learning.layers import GRU, zeros
from quickstudy.learning.normalizer import Normalizer
from quickstudy.learning.policy import Policy, policy_inputs

# An encoder from episodes to a task's embedding, and a policy that reads the embedding.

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


# TESP's actor: one policy for all tasks, which reads the task's embedding.


class EmbeddingActor(eqx.Module):
    policy: Policy
    normalizer: Normalizer
    embedding: Float[Array, " embedding"] | PerTask[Float[Array, "tasks embedding"]]
    deterministic: bool = eqx.field(static=True, default=False)

    def initial_memory(self) -> None:
        return None

    def act(
        self, memory: None, percept: Percept, key: PRNGKeyArray
    ) -> tuple[Array, None, dict[str, Array]]:
        assert not isinstance(self.embedding, PerTask), "the sampler hands each slot its own task's"
        inputs = policy_inputs(self.normalizer, percept.obs, self.policy.mask_span)
        distribution = conditioned(self.policy, self.embedding, inputs)
        action, log_prob = choose(distribution, key, self.deterministic, percept.action_mask)
        return action, None, {"log_prob": log_prob}


# A buffer of the episodes with the highest returns so far on a task.


class BestEpisodes(NamedTuple):
    """In raw units. A place with no valid row is empty."""

    obs: Float[AnyArray, "*tasks episodes time obs"]
    action: Shaped[AnyArray, "*tasks episodes time action"]
    reward: Float[AnyArray, "*tasks episodes time"]
    valid: Bool[AnyArray, "*tasks episodes time"]

    @property
    def rows(self) -> int:
        """Of one task."""
        return self.valid.shape[-2] * self.valid.shape[-1]

    @classmethod
    def empty(cls, spec: Spec, size: int) -> "BestEpisodes":
        shape, (action_shape, action_dtype) = (size, spec.horizon), spec.action.policy_action
        return cls(
            np.zeros((*shape, without_mask(spec.observation).size), np.float32),
            np.zeros((*shape, *action_shape), action_dtype),
            np.zeros(shape, np.float32),
            np.zeros(shape, bool),
        )

    def merged(self, rollout: Rollout) -> "BestEpisodes":
        """Both have a leading axis of tasks."""
        obs = rollout.obs[..., : self.obs.shape[-1]]  # less a mask that came apart
        new = BestEpisodes(obs, rollout.action, rollout.reward, rollout.valid)
        rows = rollout.valid.shape[2]  # another simulator may have another horizon
        both = jax.tree.map(lambda a, b: np.concatenate([_with_rows(a, rows), b], 1), self, new)
        returns = np.where(both.valid[..., 0], both.reward.sum(axis=-1), -np.inf)
        best = np.argsort(-returns, axis=1, kind="stable")[:, : self.valid.shape[1]]
        return jax.tree.map(lambda x: x[np.arange(len(best))[:, None], best], both)


def _with_rows(array: np.ndarray, rows: int) -> np.ndarray:
    resized = np.zeros((*array.shape[:2], rows, *array.shape[3:]), array.dtype)
    resized[:, :, : array.shape[2]] = array[:, :, :rows]
    return resized
