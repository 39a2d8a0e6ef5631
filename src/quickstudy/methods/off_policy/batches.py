"""What every method with a replay buffer shares, PEARL too: options, networks and batches."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from quickstudy.core.options import option, with_default
from quickstudy.core.types import AnyArray, Percept, Rollout, Spec
from quickstudy.learning import layers
from quickstudy.learning.features import Observation, ObservationLayout
from quickstudy.learning.layers import MLP, Activation
from quickstudy.learning.normalizer import Normalizer
from quickstudy.learning.policy import Encoder
from quickstudy.learning.replay import Transitions
from quickstudy.methods.options import (
    BATCH_SIZE,
    DISCOUNT,
    TARGET_RATE,
    WIDTHS,
    NetworkOptions,
    updated_normalizer,
)

_BLOCK_BYTES = 32 << 20  # of the batches that are gathered for one compiled call


@dataclass(frozen=True, kw_only=True)
class ReplayOptions(NetworkOptions):
    hidden_sizes: tuple[int, ...] = with_default(NetworkOptions, "hidden_sizes", WIDTHS)
    activation: Activation = with_default(NetworkOptions, "activation", "relu")
    gamma: float = option(DISCOUNT, "discount", at_least=0, at_most=1)
    learning_rate: float = option(1e-3, "Adam's", above=0)
    batch_size: int = option(BATCH_SIZE, "replayed steps in an update", at_least=1)
    buffer_size: int = option(1_000_000, "the most steps that are kept for replay", at_least=1)
    updates_per_step: float = option(
        1.0, "updates for each environment step", above=0, at_most=1000
    )
    target_rate: float = option(
        TARGET_RATE, "share of the way that a target network moves in an update", above=0, at_most=1
    )
    reward_scale: float | None = option(
        None, "factor on rewards (default: what brings the warm-up's down to about 1)", above=0
    )


class FeedForward(eqx.Module):
    """A policy or a critic. It reads an observation and `extra` inputs, such as an action."""

    encoder: Encoder
    mlp: MLP
    layout: ObservationLayout = eqx.field(static=True)

    def __init__(
        self, options: NetworkOptions, spec: Spec, extra: int, outputs: int, key: PRNGKeyArray
    ) -> None:
        encoder_key, mlp_key = jax.random.split(key)
        self.layout = ObservationLayout.of(spec.observation)
        self.encoder = Encoder(spec.observation, key=encoder_key)
        sizes = [self.encoder.size + extra, *options.hidden_sizes, outputs]
        self.mlp = MLP(sizes, options.activation, output_scale=0.1, key=mlp_key)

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


Critics = tuple[FeedForward, ...]


@dataclass(frozen=True)
class Memoryless:
    """The base of these actors. One is made for every collection, so it is no slow eqx.Module."""

    network: FeedForward
    normalizer: Normalizer

    def initial_memory(self) -> None:
        return None


class Scales(NamedTuple):
    """Replay holds raw values. These standardize them as they are used."""

    observations: Normalizer
    rewards: Normalizer  # of the warm-up alone, so that the critic's target does not drift

    @classmethod
    def empty(cls, spec: Spec) -> "Scales":
        size = ObservationLayout.of(spec.observation).vector_size
        return cls(Normalizer.empty(size), Normalizer.empty(1))

    def after(
        self, options: ReplayOptions, spec: Spec, rollout: Rollout, warm_up: bool
    ) -> "Scales":
        layout = ObservationLayout.of(spec.observation)
        rewards = self.rewards.updated(rollout.reward, rollout.valid) if warm_up else self.rewards
        return Scales(updated_normalizer(options, self.observations, layout, rollout), rewards)

    def reward_scale(self, options: ReplayOptions) -> Float[AnyArray, ""]:
        # Rewards are never scaled up: a sparse reward that the warm-up missed would become huge.
        size = jnp.sqrt(self.rewards.mean[0] ** 2 + self.rewards.variance[0])
        return options.reward_scale or 1 / jnp.maximum(size, 1)


class Batch(NamedTuple):
    """Replayed steps as an update takes them."""

    inputs: Observation
    action: Shaped[AnyArray, "rows action"]
    reward: Float[Array, " rows"]  # scaled
    successors: Observation
    discount: Float[Array, " rows"]  # zero after a termination, but not after a time limit
    noise: Float[AnyArray, "rows 2 action"]  # standard normal; NumPy draws it faster than XLA
    limits: Float[Array, " 2"]  # that a TD target is clipped to

    def targets(self, successor_values: Float[Array, " rows"]) -> Float[Array, " rows"]:
        targets = self.reward + self.discount * successor_values
        return jax.lax.stop_gradient(jnp.clip(targets, self.limits[0], self.limits[1]))


def batch_of(
    options: ReplayOptions,
    layout: ObservationLayout,
    scales: Scales,
    steps: Transitions,
    noise: Float[AnyArray, "rows 2 action"],
) -> Batch:
    inputs, successors = (
        layout.read(obs, scales.observations) for obs in (steps.obs, steps.final_obs)
    )
    reward = steps.reward * scales.reward_scale(options)
    discount = jnp.where(steps.terminated, 0, options.gamma)
    return Batch(
        inputs, steps.action, reward, successors, discount, noise, jnp.array([-1, 1]) * jnp.inf
    )


def q_values(
    critics: Critics, inputs: Observation, *extra: Float[Array, "rows _"]
) -> Float[Array, "critics rows"]:
    """`extra` begins with the action."""
    return jnp.stack([critic.by_row(inputs, *extra)[:, 0] for critic in critics])


def updates_due(options: ReplayOptions, steps_before: int, steps_after: int) -> int:
    """Counted from the start, so that no fraction of an update is lost between collections."""
    before, after = (options.updates_per_step * max(n, 0) for n in (steps_before, steps_after))
    return math.floor(after + 1e-9) - math.floor(before + 1e-9)


def block_size(options: ReplayOptions, spec: Spec, steps: int, rows: int) -> int:
    """How many updates one compiled call takes, where `steps` are collected at a time."""
    affordable = _BLOCK_BYTES // (8 * rows * (spec.observation.size + spec.action.size))
    return max(min(math.ceil(options.updates_per_step * steps), affordable), 1)


def learner_bytes(options: ReplayOptions, spec: Spec, rows: int) -> int:
    """Roughly: weights with their targets and Adam's state, and one update's activations."""
    layout, actions = ObservationLayout.of(spec.observation), spec.action.size
    inputs = layout.vector_size + layers.FEATURES * len(layout.image_starts) + actions
    sizes = [inputs, *options.hidden_sizes, actions]
    weights = sum(map(math.prod, pairwise(sizes)))
    return 2 * _BLOCK_BYTES + 100 * weights + 40 * rows * (spec.observation.size + sum(sizes))
