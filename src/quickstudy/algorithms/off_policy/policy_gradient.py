"""What DDPG and TD3 share: a deterministic policy that climbs a critic, and noise to explore."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from quickstudy.actors.exploration import Noisy
from quickstudy.algorithms.off_policy import cycle
from quickstudy.algorithms.off_policy.cycle import CycleOptions, State
from quickstudy.algorithms.off_policy.learning import Batch, Report, followed
from quickstudy.core.options import option
from quickstudy.core.protocols import Actor
from quickstudy.core.types import Array, Key, Spec
from quickstudy.nets.feed_forward import DeterministicActor, FeedForward
from quickstudy.ops.descent import TrainState

Critics = tuple[FeedForward, ...]

_PULL = {"gaussian": 1.0, "ou": 0.15}  # θ, which for OU is that of the DDPG paper
_SATURATION_PENALTY = 1e-3


@dataclass(frozen=True, kw_only=True)
class NoiseOptions(CycleOptions):
    noise: Literal["gaussian", "ou"] = option("gaussian", "in training; ou is Ornstein-Uhlenbeck")
    noise_std: float = option(0.1, "of each step's new noise; the bounds are ±1", at_least=0)

    _never_samples = True


class Learner(NamedTuple):
    policy: TrainState[FeedForward]
    critics: TrainState[Critics]
    target_policy: FeedForward
    target_critics: Critics
    updates: Array


def initial_state(options: NoiseOptions, spec: Spec, key: Key, critic_count: int) -> State:
    task_key, policy_key, *critic_keys = jax.random.split(key, 2 + critic_count)
    critics = tuple(options.network(spec, spec.action.size, 1, each) for each in critic_keys)
    policy = options.network(spec, 0, spec.action.size, policy_key)
    learner = Learner(
        TrainState.of(policy), TrainState.of(critics), policy, critics, np.zeros((), "i4")
    )
    return cycle.initial_state(options, spec, learner, task_key)


def actor(state: State) -> Actor:
    return DeterministicActor(state.learner.policy.parameters, state.scales.observations)


def explorer(options: NoiseOptions, spec: Spec, state: State) -> Actor:
    return Noisy(actor(state), spec.action.size, options.noise_std, _PULL[options.noise])


def with_fitted_critics(
    options: NoiseOptions, learner: Learner, batch: Batch, next_action: Array
) -> tuple[Learner, Report]:
    """One step toward the lowest of the target critics' values."""
    values = [each.by_row(batch.successors, next_action)[:, 0] for each in learner.target_critics]
    targets = batch.targets(jnp.stack(values).min(axis=0))

    def loss(critics: Critics) -> Array:
        values = jnp.stack([each.by_row(batch.inputs, batch.action)[:, 0] for each in critics])
        return jnp.mean((values - targets[None]) ** 2)

    error, gradient = jax.value_and_grad(loss)(learner.critics.parameters)
    critics = learner.critics.stepped(gradient, options.learning_rate)
    report = {"critic_loss": error, "value": targets.mean()}
    return learner._replace(critics=critics, updates=learner.updates + 1), report


def with_improved_policy(options: NoiseOptions, learner: Learner, batch: Batch) -> Learner:
    """One step up the first critic, which the targets then follow."""
    critics = learner.critics.parameters

    def loss(policy: FeedForward) -> Array:
        outputs = policy.by_row(batch.inputs)
        value = critics[0].by_row(batch.inputs, jnp.tanh(outputs)).mean()
        # Deep in tanh's flat ends there is no gradient, and the policy would stay there for good.
        return _SATURATION_PENALTY * jnp.mean(jax.nn.relu(jnp.abs(outputs) - 2) ** 2) - value

    gradient = jax.grad(loss)(learner.policy.parameters)
    policy = learner.policy.stepped(gradient, options.learning_rate)
    return learner._replace(
        policy=policy,
        target_policy=followed(learner.target_policy, policy.parameters, options.target_rate),
        target_critics=followed(learner.target_critics, critics, options.target_rate),
    )
