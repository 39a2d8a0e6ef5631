"""What every off-policy method shares: scales, batches and their targets."""

import math
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from quickstudy.core.types import AnyArray, Rollout, Spec
from quickstudy.learning import layers
from quickstudy.learning.features import Observation, ObservationLayout
from quickstudy.learning.normalizer import Normalizer
from quickstudy.learning.replay import Transitions
from quickstudy.methods.off_policy.actors import FeedForward
from quickstudy.methods.off_policy.options import OffPolicyOptions

Critics = tuple[FeedForward, ...]

_BLOCK_BYTES = 32 << 20  # of the batches that are gathered for one compiled call


class Scales(NamedTuple):
    """Replay holds raw values. These bring them to a network's size as they are used."""

    observations: Normalizer
    rewards: Normalizer  # of the warm-up alone, so that the critic's aim stays put

    @classmethod
    def empty(cls, spec: Spec) -> "Scales":
        return cls(
            Normalizer.empty(ObservationLayout.of(spec.observation).vector_size),
            Normalizer.empty(1),
        )

    def after(
        self, options: OffPolicyOptions, spec: Spec, rollout: Rollout, warm_up: bool
    ) -> "Scales":
        observations, rewards = self
        if options.normalize_observations:
            vector = ObservationLayout.of(spec.observation).vector(rollout.obs, np)
            observations = observations.updated(vector, rollout.valid)
        if warm_up:
            rewards = rewards.updated(rollout.reward, rollout.valid)
        return Scales(observations, rewards)

    def reward_scale(self, options: OffPolicyOptions) -> Float[AnyArray, ""]:
        # Never up: a sparse reward that the warm-up missed would become huge.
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
    limits: Float[Array, " 2"]  # of a target

    def targets(self, successor_values: Float[Array, " rows"]) -> Float[Array, " rows"]:
        targets = self.reward + self.discount * successor_values
        return jax.lax.stop_gradient(jnp.clip(targets, self.limits[0], self.limits[1]))


def batch_of(
    options: OffPolicyOptions,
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


def updates_due(options: OffPolicyOptions, steps_before: int, steps_after: int) -> int:
    """Counted from the start, so that no fraction of an update is lost between collections."""
    before, after = (options.updates_per_step * max(n, 0) for n in (steps_before, steps_after))
    return math.floor(after + 1e-9) - math.floor(before + 1e-9)


def block_size(options: OffPolicyOptions, spec: Spec, steps: int, rows: int) -> int:
    """How many updates one compiled call takes, where `steps` are collected at a time."""
    affordable = _BLOCK_BYTES // (8 * rows * (spec.observation.size + spec.action.size))
    return max(min(math.ceil(options.updates_per_step * steps), affordable), 1)


def learner_bytes(options: OffPolicyOptions, spec: Spec, rows: int) -> int:
    """Roughly: weights with their targets and Adam's state, and one update's activations."""
    layout, actions = ObservationLayout.of(spec.observation), spec.action.size
    inputs = layout.vector_size + layers.FEATURES * len(layout.image_starts) + actions
    sizes = [inputs, *options.hidden_sizes, actions]
    weights = sum(map(math.prod, pairwise(sizes)))
    return 2 * _BLOCK_BYTES + 100 * weights + 40 * rows * (spec.observation.size + sum(sizes))
