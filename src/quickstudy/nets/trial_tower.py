"""RL²'s network: a GRU that is told what each action brought, and keeps it for a whole trial."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from quickstudy.core.spaces import ActionSpace
from quickstudy.core.types import Spec
from quickstudy.nets.gru import GRU
from quickstudy.nets.mlp import xavier, zeros
from quickstudy.nets.normalizer import Normalizer
from quickstudy.nets.senses import Inputs, Senses, action_feature_size
from quickstudy.nets.tower import Eyes, Head
from quickstudy.ops.host_random import host_rng

_MOST_QUERIES = 16


class History(NamedTuple):
    """The previous step, also across the end of an episode, and the clock."""

    obs: Array  # its vector part
    action: Array  # as features
    reward: Array  # [1]
    clock: Array  # the shares of the trial's episodes and of the horizon that have passed

    def normalized(self, observations: Normalizer, rewards: Normalizer) -> "History":
        has_previous = jnp.any(self.clock > 0, axis=-1, keepdims=True)
        obs = jnp.where(has_previous, observations(self.obs), 0)
        reward = jnp.where(has_previous, rewards(self.reward), 0)
        return History(obs, self.action, reward, 2 * self.clock - 1)


class TrialTower(eqx.Module, Generic[Head]):
    """Two products join the usual layers.

    To adapt is to store "this action paid in that state", and to look it up when the state comes
    back. Sums of inputs express neither, so a plain GRU starts on a plateau. The memory is thus
    also written with state × action × reward, and read with memory × state.
    """

    eyes: Eyes
    gru: GRU
    write_state: Array
    write_action: Array
    query: Array
    read: Array
    head: Head
    senses: Senses = eqx.field(static=True)
    action_space: ActionSpace = eqx.field(static=True)

    def __init__(
        self,
        spec: Spec,
        make_head: Callable[[int, Array], Head],
        memory_size: int,
        span: int,
        *,
        key: Array,
    ) -> None:
        eyes_key, gru_key, head_key, own_key = jax.random.split(key, 4)
        self.senses = senses = Senses.of(spec.observation)
        self.eyes = Eyes(senses, spec.observation.size, key=eyes_key)
        self.action_space = spec.action
        actions = action_feature_size(spec.action)
        inputs = self.eyes.size + senses.vector_size + actions + 4
        self.gru = GRU(inputs, memory_size, span, key=gru_key)
        self.head = make_head(memory_size + inputs, head_key)

        rng, queries = host_rng(own_key), min(self.eyes.size + 1, _MOST_QUERIES)
        self.write_state = xavier(rng, senses.vector_size + 1, memory_size, 2)
        self.write_action = xavier(rng, actions, memory_size, 2)
        self.query = xavier(rng, self.eyes.size + 1, queries)
        self.read = zeros(memory_size, queries * len(self.head.network.biases[-1]))

    def step(self, hidden: Array, inputs: Inputs) -> tuple[Array, Any]:
        history: History = inputs.history
        seen, one = self.eyes(inputs), jnp.ones(1)
        x = jnp.concatenate([seen, *history, inputs.first[None]])
        state = jnp.concatenate([history.obs, one]) @ self.write_state
        hidden = self.gru(hidden, x, state * (history.action @ self.write_action) * history.reward)

        query = jnp.concatenate([seen, one]) @ self.query
        recalled = jnp.sum((hidden @ self.read).reshape(-1, len(query)) * query[None], axis=1)
        outputs = self.head.network(jnp.concatenate([hidden, x])) + recalled
        return hidden, self.head.from_outputs(outputs, inputs.mask)
