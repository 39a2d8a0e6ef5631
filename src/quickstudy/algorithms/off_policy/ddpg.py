"""Deep deterministic policy gradient (Lillicrap et al. 2015, arXiv 1509.02971)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp

from quickstudy.algorithms.off_policy import cycle, policy_gradient
from quickstudy.algorithms.off_policy.cycle import State
from quickstudy.algorithms.off_policy.learning import Batch, Report
from quickstudy.algorithms.off_policy.policy_gradient import Learner, NoiseOptions
from quickstudy.core.protocols import Actor, Collect
from quickstudy.core.types import Key, Metrics, Plan, Spec, Task


@dataclass(frozen=True, kw_only=True)
class DDPG(NoiseOptions):
    """Learns a deterministic, continuous policy from replayed steps. It does not adapt."""

    def plan(self, spec: Spec) -> Plan:
        return cycle.plan(self, spec)

    def init(self, spec: Spec, key: Key) -> State:
        return policy_gradient.initial_state(self, spec, key, critic_count=1)

    def iterate(self, state: State, collect: Collect, key: Key) -> tuple[State, Metrics]:
        explorer = partial(policy_gradient.explorer, self, collect.spec)
        return cycle.iterate(self, state, collect, key, explorer, update)

    def adapt(self, state: State, collect: Collect, tasks: Sequence[Task], key: Key) -> State:
        return state

    def actor(self, state: State, deterministic: bool = False) -> Actor:
        return policy_gradient.actor(state)


def update(options: DDPG, learner: Learner, batch: Batch) -> tuple[Learner, Report]:
    next_action = jnp.tanh(learner.target_policy.by_row(batch.successors))
    learner, report = policy_gradient.with_fitted_critics(options, learner, batch, next_action)
    return policy_gradient.with_improved_policy(options, learner, batch), report
