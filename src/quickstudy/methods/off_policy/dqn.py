"""Double deep Q-learning (van Hasselt et al. 2015, arXiv 1509.06461)."""

import math
from dataclasses import dataclass, field
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from quickstudy.core.errors import InputError
from quickstudy.core.options import option, with_default
from quickstudy.core.protocols import Actor, Capabilities, Collect
from quickstudy.core.spaces import Choices
from quickstudy.core.types import Metrics, Percept, Plan, Spec
from quickstudy.learning.actors import Action, Extras
from quickstudy.learning.distributions import mask_grid
from quickstudy.learning.updates import Report, TrainState, polyak
from quickstudy.methods.off_policy import loop
from quickstudy.methods.off_policy.batches import Batch, FeedForward, Memoryless
from quickstudy.methods.off_policy.loop import OffPolicy, State

_MOST_ACTIONS = 4096
_EPSILON = 0.05
# Hindsight teaches only goals that were reached, and a greedy policy can cycle without reaching
# new ones. So ε grows with the number of actions, and each keeps its chance of being tried.
_EPSILON_PER_ACTION, _MOST_EPSILON = 0.006, 0.3


@register_dataclass
@dataclass(frozen=True)
class GreedyActor(Memoryless):
    """The network gives a value for each combination of the action's parts."""

    counts: tuple[int, ...] = field(metadata={"static": True})

    def act(self, memory: None, percept: Percept, key: PRNGKeyArray) -> tuple[Action, None, Extras]:
        inputs = self.network.layout.read(percept.obs, self.normalizer)
        values = allowed_values(self.network(inputs), inputs.mask, self.counts)
        if percept.action_mask is not None:
            values = _masked(values, percept.action_mask, self.counts)
        best = jnp.argmax(values)
        return jnp.stack(jnp.unravel_index(best, self.counts)).astype(jnp.int32), None, {}


def allowed_values(
    values: Float[Array, " actions"], mask: Float[Array, " flags"] | None, counts: tuple[int, ...]
) -> Float[Array, " actions"]:
    """Masked combinations get −∞. An episode's last mask may be empty, and is then ignored."""
    if mask is None or len(mask) != sum(counts):
        return values
    grid = mask_grid(mask, counts)
    return jnp.where(grid.any(axis=1).all(), _masked(values, grid, counts), values)


def _masked(
    values: Float[Array, " actions"], grid: Bool[Array, "parts choices"], counts: tuple[int, ...]
) -> Float[Array, " actions"]:
    choices = np.array(np.unravel_index(np.arange(len(values)), counts))
    return jnp.where(jnp.take_along_axis(grid, choices, axis=1).all(axis=0), values, -jnp.inf)


class Learner(eqx.Module):
    network: TrainState[FeedForward]
    target: FeedForward
    counts: tuple[int, ...] = eqx.field(
        static=True
    )  # the number of choices of each part of an action


@dataclass(frozen=True, kw_only=True)
class DQN(OffPolicy):
    """Learns the value of each discrete action from replayed steps. It does not adapt."""

    capabilities = Capabilities(actions="discrete", masks=True, samples=False)

    batch_size: int = with_default(OffPolicy, "batch_size", 128)
    updates_per_step: float = with_default(OffPolicy, "updates_per_step", 0.25)
    target_rate: float = with_default(OffPolicy, "target_rate", 0.02)
    epsilon: float | None = option(
        None,
        f"the final chance of a random action (default: {_EPSILON}; with --her "
        f"{_EPSILON_PER_ACTION} for each action, from that to {_MOST_EPSILON})",
        at_least=0,
        at_most=1,
    )
    epsilon_steps: int = option(10_000, "steps over which it falls from 1 to that", at_least=1)

    def plan(self, spec: Spec) -> Plan:
        _counts(spec)
        return super().plan(spec)

    def init(self, spec: Spec, key: PRNGKeyArray) -> State:
        (network_key, task_key), counts = jax.random.split(key), _counts(spec)
        network = FeedForward(self, spec, 0, math.prod(counts), network_key)
        learner = Learner(TrainState.of(network), network, counts)
        return loop.initial_state(self, spec, learner, task_key)

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        for_hindsight = self.her * _EPSILON_PER_ACTION * math.prod(state.learner.counts)
        usual = min(max(for_hindsight, _EPSILON), _MOST_EPSILON)
        epsilon = usual if self.epsilon is None else self.epsilon

        def chance(steps: int) -> float:
            return 1 - (1 - epsilon) * min(steps / self.epsilon_steps, 1)

        return loop.iterate(self, state, collect, key, self.actor, update, chance)

    def actor(self, state: State, deterministic: bool = False) -> Actor:
        learner = state.learner
        return GreedyActor(learner.network.parameters, state.scales.observations, learner.counts)


def update(options: DQN, learner: Learner, batch: Batch) -> tuple[Learner, Report]:
    # The online network selects the action and the target evaluates it, against overestimation.
    values = learner.network.parameters.by_row(batch.successors)
    allowed = jax.vmap(partial(allowed_values, counts=learner.counts))
    choice = allowed(values, batch.successors.mask).argmax(axis=1)
    targets = batch.targets(_of_actions(learner.target.by_row(batch.successors), choice))
    action = jnp.ravel_multi_index(tuple(batch.action.T), learner.counts, mode="clip")

    def loss(network: FeedForward) -> Float[Array, ""]:
        # Not Huber's loss: it caps the pull of the rare terminal steps, and values then run away.
        return jnp.mean((_of_actions(network.by_row(batch.inputs), action) - targets) ** 2)

    error, gradient = jax.value_and_grad(loss)(learner.network.parameters)
    network = learner.network.stepped(gradient, options.learning_rate)
    target = polyak(learner.target, network.parameters, options.target_rate)
    return Learner(network, target, learner.counts), {"critic_loss": error, "value": targets.mean()}


def _of_actions(
    values: Float[Array, "rows actions"], actions: Int[Array, " rows"]
) -> Float[Array, " rows"]:
    return jnp.sum(values * jax.nn.one_hot(actions, values.shape[1]), axis=1)


def _counts(spec: Spec) -> tuple[int, ...]:
    assert isinstance(spec.action, Choices), "the registry refuses other spaces"
    if math.prod(spec.action.counts) > _MOST_ACTIONS:
        raise InputError(
            f"dqn values every combination of an action's parts, and {spec.action} has over "
            f"{_MOST_ACTIONS}. Use ppo."
        )
    return spec.action.counts
