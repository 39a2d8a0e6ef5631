"""Two memories for a trial. They take and give the same, so either can stand for the other."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from quickstudy.nets.gru import GRU, Hidden
from quickstudy.nets.memory import Memory
from quickstudy.nets.mlp import xavier, zeros
from quickstudy.ops.host_random import host_rng

_MOST_QUERIES = 16


class Experience(NamedTuple):
    """What is known before an action. "Last" reaches across the end of an episode."""

    features: Float[Array, " features"]  # the encoded observation
    last_obs: Float[Array, " vector"]
    last_action: Float[Array, " action"]
    last_reward: Float[Array, " 1"]
    clock: Float[Array, " 2"]  # how much of the trial and of the episode has passed
    done: Bool[Array, " 1"]  # the observation begins an episode


class Readout(NamedTuple):
    features: Float[Array, " readout"]  # for the head
    shortcut: Float[Array, " outputs"] | float  # added to the head's outputs


class GRUMemory(Memory[Hidden]):
    """The RL² paper's: a GRU on the observation, the last action and reward, and the done flag."""

    gru: GRU

    def __init__(
        self, features: int, actions: int, size: int, span: int, *, key: PRNGKeyArray
    ) -> None:
        self.gru = GRU(features + actions + 2, size, span, key=key)

    def initial_state(self) -> Hidden:
        return self.gru.initial_state()

    def step(self, state: Hidden, x: Experience) -> tuple[Hidden, Readout]:
        inputs = jnp.concatenate([x.features, x.last_action, x.last_reward, x.done])
        state = self.gru(state, inputs)
        return state, Readout(jnp.concatenate([state, inputs]), 0.0)


class TrialMemory(Memory[Hidden]):
    """A GRU on all of the experience, with two products.

    To adapt is to store "this action paid in that state", and to look it up when the state comes
    back. Sums of inputs express neither, so a plain GRU starts on a plateau. This memory is thus
    also written with state × action × reward, and read with memory × state.
    """

    gru: GRU
    write_state: Float[Array, "vector+1 memory"]
    write_action: Float[Array, "action memory"]
    query: Float[Array, "features+1 queries"]
    read: Float[Array, "memory outputs*queries"]

    def __init__(
        self,
        features: int,
        actions: int,
        size: int,
        span: int,
        *,
        vector: int,
        outputs: int,
        key: PRNGKeyArray,
        product_key: PRNGKeyArray,
    ) -> None:
        self.gru = GRU(features + vector + actions + 4, size, span, key=key)
        rng, queries = host_rng(product_key), min(features + 1, _MOST_QUERIES)
        self.write_state = xavier(rng, vector + 1, size, 2)
        self.write_action = xavier(rng, actions, size, 2)
        self.query = xavier(rng, features + 1, queries)
        self.read = zeros(size, queries * outputs)

    def initial_state(self) -> Hidden:
        return self.gru.initial_state()

    def step(self, state: Hidden, x: Experience) -> tuple[Hidden, Readout]:
        inputs, one = jnp.concatenate(x), jnp.ones(1)
        place = jnp.concatenate([x.last_obs, one]) @ self.write_state
        state = self.gru(state, inputs, place * (x.last_action @ self.write_action) * x.last_reward)

        query = jnp.concatenate([x.features, one]) @ self.query
        recalled = jnp.sum((state @ self.read).reshape(-1, len(query)) * query[None], axis=1)
        return state, Readout(jnp.concatenate([state, inputs]), recalled)
