"""Deep deterministic policy gradient (Lillicrap et al. 2015, arXiv 1509.02971).

A deterministic policy climbs a critic, and noise explores. TD3 builds on these functions.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array, Float, Int, PRNGKeyArray

from quickstudy.core.options import option, with_default
from quickstudy.core.protocols import Actor, Capabilities, Collect
from quickstudy.core.types import AnyArray, Metrics, Percept, Spec
from quickstudy.learning.actors import Action, Extras
from quickstudy.learning.updates import Report, TrainState, polyak
from quickstudy.methods.off_policy import loop
from quickstudy.methods.off_policy.batches import Batch, Critics, FeedForward, Memoryless, q_values
from quickstudy.methods.off_policy.loop import OffPolicy, State

_OU_THETA = {"gaussian": 1.0, "ou": 0.15}  # 0.15 is the paper's
_SATURATION_PENALTY = 1e-3


@register_dataclass
@dataclass(frozen=True)
class DeterministicActor(Memoryless):
    def act(self, memory: None, percept: Percept, key: PRNGKeyArray) -> tuple[Action, None, Extras]:
        return jnp.tanh(self.network.perceive(percept, self.normalizer)), None, {}


class Noisy(NamedTuple):
    """Ornstein-Uhlenbeck noise on an actor without memory. With a `theta` of 1 it is Gaussian."""

    actor: Actor
    size: int
    std: float
    theta: float  # the share of the noise that fades in a step

    def initial_memory(self) -> Float[Array, " action"]:
        return jnp.zeros(self.size)

    def act(
        self, noise: Float[Array, " action"], percept: Percept, key: PRNGKeyArray
    ) -> tuple[Action, Float[Array, " action"], Extras]:
        own_key, noise_key = jax.random.split(key)
        action, _, extras = self.actor.act(None, percept, own_key)
        kept = jnp.where(percept.first, 0, (1 - self.theta) * noise)
        noise = kept + self.std * jax.random.normal(noise_key, noise.shape)
        return jnp.clip(action + noise, -1, 1), noise, extras


class Learner(NamedTuple):
    policy: TrainState[FeedForward]
    critics: TrainState[Critics]
    target_policy: FeedForward
    target_critics: Critics
    updates: Int[AnyArray, ""]


@dataclass(frozen=True, kw_only=True)
class Deterministic(OffPolicy):
    """What DDPG and TD3 share."""

    capabilities = Capabilities(actions="continuous", squashes=True, masks=True, samples=False)

    noise: Literal["gaussian", "ou"] = option("gaussian", "in training; ou is Ornstein-Uhlenbeck")
    noise_std: float = option(0.1, "of each step's new noise; the bounds are ±1", at_least=0)

    def actor(self, state: State, deterministic: bool = False) -> Actor:
        return DeterministicActor(state.learner.policy.parameters, state.scales.observations)

    def _explorer(self, state: State) -> Actor:
        size = len(state.learner.policy.parameters.mlp.biases[-1])
        return Noisy(self.actor(state), size, self.noise_std, _OU_THETA[self.noise])


@dataclass(frozen=True, kw_only=True)
class DDPG(Deterministic):
    """Learns a deterministic, continuous policy from replayed steps. It does not adapt."""

    # With one critic, overrated actions would spread too fast through a quicker target.
    target_rate: float = with_default(OffPolicy, "target_rate", 0.005)

    def init(self, spec: Spec, key: PRNGKeyArray) -> State:
        return initial_state(self, spec, key, critic_count=1)

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        return loop.iterate(self, state, collect, key, self._explorer, update)


def update(options: DDPG, learner: Learner, batch: Batch) -> tuple[Learner, Report]:
    next_action = jnp.tanh(learner.target_policy.by_row(batch.successors))
    learner, report = with_fitted_critics(options, learner, batch, next_action)
    return with_improved_policy(options, learner, batch), report


def initial_state(options: OffPolicy, spec: Spec, key: PRNGKeyArray, critic_count: int) -> State:
    task_key, policy_key, *critic_keys = jax.random.split(key, 2 + critic_count)
    critics = tuple(FeedForward(options, spec, spec.action.size, 1, each) for each in critic_keys)
    policy = FeedForward(options, spec, 0, spec.action.size, policy_key)
    learner = Learner(
        TrainState.of(policy), TrainState.of(critics), policy, critics, np.zeros((), "i4")
    )
    return loop.initial_state(options, spec, learner, task_key)


def with_fitted_critics(
    options: OffPolicy,
    learner: Learner,
    batch: Batch,
    next_action: Float[Array, "rows action"],
) -> tuple[Learner, Report]:
    """One step toward the lowest of the target critics' values."""
    targets = batch.targets(
        q_values(learner.target_critics, batch.successors, next_action).min(axis=0)
    )

    def loss(critics: Critics) -> Float[Array, ""]:
        return jnp.mean((q_values(critics, batch.inputs, batch.action) - targets[None]) ** 2)

    error, gradient = jax.value_and_grad(loss)(learner.critics.parameters)
    critics = learner.critics.stepped(gradient, options.learning_rate)
    report = {"critic_loss": error, "value": targets.mean()}
    return learner._replace(critics=critics, updates=learner.updates + 1), report


def with_improved_policy(options: OffPolicy, learner: Learner, batch: Batch) -> Learner:
    """One step of the policy up the first critic's value. Then the target networks move."""
    critics = learner.critics.parameters

    def loss(policy: FeedForward) -> Float[Array, ""]:
        outputs = policy.by_row(batch.inputs)
        value = critics[0].by_row(batch.inputs, jnp.tanh(outputs)).mean()
        # A saturated tanh has no gradient, so without a penalty the policy would stay saturated.
        return _SATURATION_PENALTY * jnp.mean(jax.nn.relu(jnp.abs(outputs) - 2) ** 2) - value

    gradient = jax.grad(loss)(learner.policy.parameters)
    policy = learner.policy.stepped(gradient, options.learning_rate)
    return learner._replace(
        policy=policy,
        target_policy=polyak(learner.target_policy, policy.parameters, options.target_rate),
        target_critics=polyak(learner.target_critics, critics, options.target_rate),
    )
