"""What every off-policy method shares: options, batches, targets, and a loop of updates."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from quickstudy.algorithms.options import RewardOptions
from quickstudy.core import activity
from quickstudy.core.options import option, with_default
from quickstudy.core.types import Array, Key, Metrics, Rollout, Spec
from quickstudy.data.replay import Transitions
from quickstudy.nets import cnn
from quickstudy.nets.feed_forward import FeedForward
from quickstudy.nets.mlp import Activation
from quickstudy.nets.normalizer import Normalizer
from quickstudy.nets.senses import Inputs, Senses

Learner = TypeVar("Learner")
Report = dict[str, Array]

_BLOCK_BYTES = 32 << 20  # of the batches that are gathered for one compiled call


@dataclass(frozen=True, kw_only=True)
class ReplayOptions(RewardOptions):
    hidden_sizes: tuple[int, ...] = with_default(RewardOptions, "hidden_sizes", (256, 256))
    activation: Activation = with_default(RewardOptions, "activation", "relu")
    learning_rate: float = option(1e-3, "Adam's", above=0)
    batch_size: int = option(256, "replayed steps in an update", at_least=1)
    buffer_size: int = option(1_000_000, "the most steps that are kept for replay", at_least=1)
    updates_per_step: float = option(
        1.0, "updates for each environment step", above=0, at_most=1000
    )
    target_rate: float = option(
        0.005, "share of the way that a target network moves in an update", above=0, at_most=1
    )
    reward_scale: float | None = option(
        None, "factor on rewards (default: what brings the warm-up's down to about 1)", above=0
    )

    def network(self, spec: Spec, extra: int, outputs: int, key: Key) -> FeedForward:
        sizes = [*self.hidden_sizes, outputs]
        return FeedForward(spec.observation, extra, sizes, self.activation, key=key)


class Scales(NamedTuple):
    """Replay holds raw values. These bring them to a network's size as they are used."""

    observations: Normalizer
    rewards: Normalizer  # of the warm-up alone, so that the critic's aim stays put

    @classmethod
    def empty(cls, spec: Spec) -> "Scales":
        return cls(Normalizer.empty(Senses.of(spec.observation).vector_size), Normalizer.empty(1))

    def after(
        self, options: ReplayOptions, spec: Spec, rollout: Rollout, warm_up: bool
    ) -> "Scales":
        observations, rewards = self
        if options.normalize_observations:
            vector = Senses.of(spec.observation).vector(rollout.obs, np)
            observations = observations.updated(vector, rollout.valid)
        if warm_up:
            rewards = rewards.updated(rollout.reward, rollout.valid)
        return Scales(observations, rewards)

    def reward_scale(self, options: ReplayOptions) -> Array:
        # Never up: a sparse reward that the warm-up missed would become huge.
        size = jnp.sqrt(self.rewards.mean[0] ** 2 + self.rewards.variance[0])
        return options.reward_scale or 1 / jnp.maximum(size, 1)


class Batch(NamedTuple):
    """Replayed steps as an update takes them."""

    inputs: Inputs
    action: Array
    reward: Array  # scaled
    successors: Inputs
    discount: Array  # zero after a termination, but not after a time limit
    noise: Array  # standard normal, [rows, 2, action size]; NumPy draws it faster than XLA
    limits: Array  # of a target

    def targets(self, successor_values: Array) -> Array:
        targets = self.reward + self.discount * successor_values
        return jax.lax.stop_gradient(jnp.clip(targets, self.limits[0], self.limits[1]))


def batch_of(
    options: ReplayOptions, senses: Senses, scales: Scales, steps: Transitions, noise: Array
) -> Batch:
    inputs, successors = (
        senses.read(obs, None, scales.observations) for obs in (steps.obs, steps.final_obs)
    )
    reward = steps.reward * scales.reward_scale(options)
    discount = jnp.where(steps.terminated, 0, options.gamma)
    return Batch(
        inputs, steps.action, reward, successors, discount, noise, jnp.array([-1, 1]) * jnp.inf
    )


def followed(target: Learner, online: Learner, rate: float) -> Learner:
    return jax.tree.map(lambda old, new: old + rate * (new - old), target, online)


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
    senses, actions = Senses.of(spec.observation), spec.action.size
    inputs = senses.vector_size + cnn.FEATURES * len(senses.image_starts) + actions
    sizes = [inputs, *options.hidden_sizes, actions]
    weights = sum(map(math.prod, pairwise(sizes)))
    return 2 * _BLOCK_BYTES + 100 * weights + 40 * rows * (spec.observation.size + sum(sizes))


@jax.jit
def working_copy(learner: Learner) -> Learner:
    """For `learn` to overwrite, so that the state before an iteration can still be saved."""
    return jax.tree.map(jnp.copy, learner)


def learn(
    update: Callable[..., tuple[Learner, Report]],
    settings: Any,
    learner: Learner,
    shared: Any,
    gather: Callable[[], Any],
    block: int,
    count: int,
) -> tuple[Learner, list[Report]]:
    """Take `count` updates: `update(settings, learner, shared, sample)`, compiled for `settings`.

    `gather` gives `block` samples at a time. The reports are totals, for `mean_report`.
    `learner` is used up: it must be a `working_copy`, or what this gave before.
    """
    reports = []
    for done in range(0, count, block):
        activity.advance()
        samples, taken = gather(), np.int32(min(block, count - done))
        learner, report = _updates(update, settings, learner, shared, samples, taken)
        reports.append({"updates": taken} | {name: float(x) for name, x in report.items()})
    return learner, reports


def mean_report(reports: list[Report]) -> Metrics:
    if not reports:
        return {"updates": 0}
    totals = {name: float(np.sum([each[name] for each in reports])) for name in reports[0]}
    updates = totals.pop("updates")
    return {"updates": updates, **{name: total / updates for name, total in totals.items()}}


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _updates(
    update: Callable[..., Any], settings: Any, learner: Any, shared: Any, samples: Any, count: Array
) -> tuple[Any, Report]:
    def one(number: Array, learner: Any) -> tuple[Any, Report]:
        return update(settings, learner, shared, jax.tree.map(lambda x: x[number], samples))

    def step(number: Array, carry: tuple[Any, Report]) -> tuple[Any, Report]:
        learner, report = one(number, carry[0])
        return learner, jax.tree.map(jnp.add, carry[1], report)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, 0, learner)[1])
    return jax.lax.fori_loop(0, count, step, (learner, zeros))
