"""The networks and the actors of SAC, DDPG, TD3, DQN and PEARL, and how they explore.

One may be made for every step, and a plain dataclass is far cheaper to make than a module.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from quickstudy.core.protocols import Actor
from quickstudy.core.spaces import Space
from quickstudy.core.types import AnyArray, Percept, PerTask
from quickstudy.learning.actors import Action, Extras, RandomActor
from quickstudy.learning.distributions import Gaussian, SquashedGaussian, mask_grid
from quickstudy.learning.features import Observation, ObservationLayout
from quickstudy.learning.layers import MLP, Activation
from quickstudy.learning.normalizer import Normalizer
from quickstudy.learning.policy import Encoder

# The network that off-policy methods use for policies and critics.


class FeedForward(eqx.Module):
    """From an observation and some `extra` inputs, such as an action."""

    encoder: Encoder
    mlp: MLP
    layout: ObservationLayout = eqx.field(static=True)

    def __init__(
        self,
        observation: Space,
        extra: int,
        sizes: Sequence[int],
        activation: Activation,
        *,
        key: PRNGKeyArray,
    ) -> None:
        encoder_key, mlp_key = jax.random.split(key)
        self.layout = ObservationLayout.of(observation)
        self.encoder = Encoder(observation, key=encoder_key)
        self.mlp = MLP(
            [self.encoder.size + extra, *sizes], activation, output_scale=0.1, key=mlp_key
        )

    def __call__(self, inputs: Observation, *extra: Float[Array, " _"]) -> Float[Array, " outputs"]:
        return self.mlp(jnp.concatenate([self.encoder(inputs), *extra]))

    def by_row(
        self, inputs: Observation, *extra: Float[Array, "rows _"]
    ) -> Float[Array, "rows outputs"]:
        return jax.vmap(self)(inputs, *extra)

    def perceive(
        self, percept: Percept, normalizer: Normalizer, *extra: Float[Array, " _"]
    ) -> Float[Array, " outputs"]:
        return self(self.layout.read(percept.obs, normalizer), *extra)


# The actors of SAC, DDPG, TD3 and DQN.


@dataclass(frozen=True)
class _Memoryless:
    network: FeedForward
    normalizer: Normalizer

    def initial_memory(self) -> None:
        return None


@register_dataclass
@dataclass(frozen=True)
class SquashedActor(_Memoryless):
    deterministic: bool = field(metadata={"static": True})

    def act(self, memory: None, percept: Percept, key: PRNGKeyArray) -> tuple[Action, None, Extras]:
        distribution = SquashedGaussian.of(self.network.perceive(percept, self.normalizer))
        return distribution.mode() if self.deterministic else distribution.sample(key), None, {}


@register_dataclass
@dataclass(frozen=True)
class DeterministicActor(_Memoryless):
    def act(self, memory: None, percept: Percept, key: PRNGKeyArray) -> tuple[Action, None, Extras]:
        return jnp.tanh(self.network.perceive(percept, self.normalizer)), None, {}


@register_dataclass
@dataclass(frozen=True)
class GreedyActor(_Memoryless):
    """The network gives a value for each combination of the action's parts."""

    counts: tuple[int, ...] = field(metadata={"static": True})

    def act(self, memory: None, percept: Percept, key: PRNGKeyArray) -> tuple[Action, None, Extras]:
        inputs = self.network.layout.read(percept.obs, self.normalizer)
        values = allowed_values(self.network(inputs), inputs.mask, self.counts)
        if percept.action_mask is not None:
            values = _within(values, percept.action_mask, self.counts)
        best = jnp.argmax(values)
        return jnp.stack(jnp.unravel_index(best, self.counts)).astype(jnp.int32), None, {}


def allowed_values(
    values: Float[Array, " actions"], mask: Float[Array, " flags"] | None, counts: tuple[int, ...]
) -> Float[Array, " actions"]:
    """Masked combinations get −∞. An episode's last mask may be empty, and then bars none."""
    if mask is None or len(mask) != sum(counts):
        return values
    grid = mask_grid(mask, counts)
    return jnp.where(grid.any(axis=1).all(), _within(values, grid, counts), values)


def _within(
    values: Float[Array, " actions"], grid: Bool[Array, "parts choices"], counts: tuple[int, ...]
) -> Float[Array, " actions"]:
    choices = np.array(np.unravel_index(np.arange(len(values)), counts))
    return jnp.where(jnp.take_along_axis(grid, choices, axis=1).all(axis=0), values, -jnp.inf)


# Actors that add exploration to another. What they remember is their own slot's alone.
# They are made afresh for every collection, and a named tuple is far cheaper to make than a module.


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


# PEARL's actor: posterior sampling.


class PosteriorActor(eqx.Module):
    """Draws a latent as each episode begins, and acts as if that were the task."""

    policy: FeedForward
    normalizer: Normalizer
    posterior: Gaussian | PerTask[Gaussian]
    deterministic: bool = eqx.field(static=True)

    def initial_memory(self) -> Float[Array, " latent"]:
        assert isinstance(self.posterior, Gaussian), "the sampler hands each slot its own task's"
        return jnp.zeros_like(self.posterior.mean)

    def act(
        self, latent: Float[Array, " latent"], percept: Percept, key: PRNGKeyArray
    ) -> tuple[Action, Float[Array, " latent"], Extras]:
        assert isinstance(self.posterior, Gaussian)
        (latent_key, action_key), posterior = jax.random.split(key), self.posterior
        drawn = posterior.mode() if self.deterministic else posterior.sample(latent_key)
        latent = jnp.where(percept.first, drawn, latent)
        actions = SquashedGaussian.of(self.policy.perceive(percept, self.normalizer, latent))
        return actions.mode() if self.deterministic else actions.sample(action_key), latent, {}
