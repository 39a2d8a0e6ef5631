"""Soft actor-critic, with a tuned temperature (Haarnoja et al. 2018, arXiv 1812.05905).

The losses take `extra` inputs for every network, so that PEARL can condition them on a task.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array, Float, PRNGKeyArray

from quickstudy.core.options import option
from quickstudy.core.protocols import Actor, Capabilities, Collect
from quickstudy.core.types import AnyArray, Metrics, Percept, Spec
from quickstudy.learning.actors import Action, Extras
from quickstudy.learning.distributions import SquashedGaussian
from quickstudy.learning.features import Observation
from quickstudy.learning.updates import Report, TrainState, polyak
from quickstudy.methods.off_policy import loop
from quickstudy.methods.off_policy.batches import (
    Batch,
    Critics,
    FeedForward,
    Memoryless,
    ReplayOptions,
    q_values,
)
from quickstudy.methods.off_policy.loop import OffPolicy, State


@dataclass(frozen=True, kw_only=True)
class SoftOptions(ReplayOptions):
    """The temperature's options, in SAC and PEARL."""

    initial_temperature: float = option(0.1, "the first weight of entropy against reward", above=0)
    target_entropy: float = option(
        -1.0, "for each component of the action; the temperature is tuned to keep it", at_most=0.69
    )


@register_dataclass
@dataclass(frozen=True)
class SquashedActor(Memoryless):
    deterministic: bool = field(metadata={"static": True})

    def act(self, memory: None, percept: Percept, key: PRNGKeyArray) -> tuple[Action, None, Extras]:
        distribution = SquashedGaussian.of(self.network.perceive(percept, self.normalizer))
        return distribution.mode() if self.deterministic else distribution.sample(key), None, {}


class Learner(NamedTuple):
    policy: TrainState[FeedForward]
    critics: TrainState[Critics]
    target_critics: Critics
    log_temperature: TrainState[Float[AnyArray, ""]]

    @classmethod
    def new(cls, options: SoftOptions, spec: Spec, key: PRNGKeyArray, extra: int = 0) -> "Learner":
        size, (policy_key, *critic_keys) = spec.action.size, jax.random.split(key, 3)
        critics = tuple(FeedForward(options, spec, size + extra, 1, each) for each in critic_keys)
        policy = FeedForward(options, spec, extra, 2 * size, policy_key)
        log_temperature = np.array(math.log(options.initial_temperature), np.float32)
        return cls(
            TrainState.of(policy), TrainState.of(critics), critics, TrainState.of(log_temperature)
        )


@dataclass(frozen=True, kw_only=True)
class SAC(SoftOptions, OffPolicy):
    """Learns a random policy of continuous actions from replayed steps. It does not adapt."""

    capabilities = Capabilities(actions="continuous", squashes=True, masks=True)

    def init(self, spec: Spec, key: PRNGKeyArray) -> State:
        learner_key, task_key = jax.random.split(key)
        return loop.initial_state(self, spec, Learner.new(self, spec, learner_key), task_key)

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        return loop.iterate(self, state, collect, key, self.actor, update)

    def actor(self, state: State, deterministic: bool = False) -> Actor:
        policy = state.learner.policy.parameters
        return SquashedActor(policy, state.scales.observations, deterministic)


def update(options: SAC, learner: Learner, batch: Batch) -> tuple[Learner, Report]:
    loss, gradient = jax.value_and_grad(critic_loss)(learner.critics.parameters, learner, batch)
    learner, report = apply_gradients(options, learner, gradient, batch)
    return learner, {"critic_loss": loss, **report}


def critic_loss(
    critics: Critics, learner: Learner, batch: Batch, *extra: Float[Array, "rows _"]
) -> Float[Array, ""]:
    """Equation 5. The target is not clipped to `batch.limits`, which ignore the entropy bonus."""
    policy = learner.policy.parameters
    action, log_prob = _sample(policy, batch.successors, batch.noise[:, 0], *extra)
    values = q_values(learner.target_critics, batch.successors, action, *extra).min(axis=0)
    soft_values = values - jnp.exp(learner.log_temperature.parameters) * log_prob
    targets = jax.lax.stop_gradient(batch.reward + batch.discount * soft_values)
    return jnp.mean((q_values(critics, batch.inputs, batch.action, *extra) - targets[None]) ** 2)


def apply_gradients(
    options: SoftOptions,
    learner: Learner,
    critic_gradient: Critics,
    batch: Batch,
    *extra: Float[Array, "rows _"],
) -> tuple[Learner, Report]:
    """Step the critics, and then the policy (equation 7) and the temperature (18)."""
    rate, temperature = options.learning_rate, jnp.exp(learner.log_temperature.parameters)
    critics = learner.critics.stepped(critic_gradient, rate)

    def policy_loss(policy: FeedForward) -> tuple[Float[Array, ""], Any]:
        action, log_prob = _sample(policy, batch.inputs, batch.noise[:, 1], *extra)
        value = q_values(critics.parameters, batch.inputs, action, *extra).min(axis=0).mean()
        return temperature * log_prob.mean() - value, (-log_prob.mean(), value)

    gradient, (entropy, value) = jax.grad(policy_loss, has_aux=True)(learner.policy.parameters)
    excess_entropy = entropy - options.target_entropy * batch.action.shape[1]
    learner = Learner(
        learner.policy.stepped(gradient, rate),
        critics,
        polyak(learner.target_critics, critics.parameters, options.target_rate),
        learner.log_temperature.stepped(excess_entropy, rate),
    )
    return learner, {"value": value, "entropy": entropy, "temperature": temperature}


def _sample(
    policy: FeedForward,
    inputs: Observation,
    noise: Float[Array, "rows action"],
    *extra: Float[Array, "rows _"],
) -> tuple[Float[Array, "rows action"], Float[Array, " rows"]]:
    return SquashedGaussian.of(policy.by_row(inputs, *extra)).with_noise(noise)
