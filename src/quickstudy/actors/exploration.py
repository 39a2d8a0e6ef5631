"""Actors that add exploration to another. What they remember is their own slot's alone.

They are made afresh for every collection, and a named tuple is far cheaper to make than a module.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from quickstudy.actors.basic import Action, Extras, RandomActor
from quickstudy.core.protocols import Actor
from quickstudy.core.types import AnyArray, Percept


class SometimesRandom(NamedTuple):
    """ε-greedy. With a `chance` of 1 it is the random warm-up."""

    actor: Actor
    random: RandomActor
    chance: Float[AnyArray, ""]

    def initial_memory(self) -> Any:
        return self.actor.initial_memory()

    def act(self, memory: Any, percept: Percept, key: PRNGKeyArray) -> tuple[Action, Any, Extras]:
        own_key, random_key, coin_key = jax.random.split(key, 3)
        action, memory, extras = self.actor.act(memory, percept, own_key)
        random, *_ = self.random.act(None, percept, random_key)
        return jnp.where(jax.random.uniform(coin_key) < self.chance, random, action), memory, extras


class Noisy(NamedTuple):
    """Ornstein-Uhlenbeck noise on an actor without memory. With a `pull` of 1 it is Gaussian."""

    actor: Actor
    size: int
    std: float
    pull: float  # the share of the noise that fades in a step

    def initial_memory(self) -> Float[Array, " action"]:
        return jnp.zeros(self.size)

    def act(
        self, noise: Float[Array, " action"], percept: Percept, key: PRNGKeyArray
    ) -> tuple[Action, Float[Array, " action"], Extras]:
        own_key, noise_key = jax.random.split(key)
        action, _, extras = self.actor.act(None, percept, own_key)
        kept = jnp.where(percept.first, 0, (1 - self.pull) * noise)
        noise = kept + self.std * jax.random.normal(noise_key, noise.shape)
        return jnp.clip(action + noise, -1, 1), noise, extras
