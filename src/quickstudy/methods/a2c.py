"""Advantage actor-critic (Mnih et al. 2016, arXiv 1602.01783).

A3C's actors sample on while the learner updates. Here the sampler does that, with parameters
that are exactly one update old, so a run still repeats. V-trace corrects for the lag.
"""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from quickstudy.core.errors import InputError
from quickstudy.core.options import option, with_default
from quickstudy.core.protocols import Collect
from quickstudy.core.types import Metrics, Plan, Rollout, Spec
from quickstudy.learning.arrays import masked_mean
from quickstudy.learning.distributions import entropy_by_row
from quickstudy.learning.updates import annealed
from quickstudy.methods import on_policy
from quickstudy.methods.actor_critic import (
    AdamOptions,
    Learner,
    Sequences,
    critic_loss,
    distributions,
)
from quickstudy.methods.on_policy import OnPolicy, State
from quickstudy.methods.policy_gradient import reinforce
from quickstudy.methods.task_groups import in_thread


@dataclass(frozen=True, kw_only=True)
class A2C(AdamOptions, OnPolicy):
    """Takes one gradient step on every few rows of all environments. It does not adapt."""

    rollout_steps: int = with_default(OnPolicy, "rollout_steps", 8)
    learning_rate: float = with_default(AdamOptions, "learning_rate", 2e-3)
    updates: int = option(16, "batches, and so updates, in an iteration", at_least=1, at_most=1000)
    asynchronous: bool = option(False, "go on sampling while the learner updates")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.asynchronous and self.updates == 1:
            raise InputError("--asynchronous needs --updates of at least 2, to overlap them.")

    def plan(self, spec: Spec) -> Plan:
        return on_policy.plan(self, spec, self.updates)

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        tasks = on_policy.current_tasks(state, collect, self.plan(collect.spec), key)
        first_key, *keys = jax.random.split(key, self.updates)
        learned, rollouts = state, [on_policy.sample(self, state, collect, tasks, first_key)]
        for sample_key in keys:
            if self.asynchronous:
                updating = in_thread(self._update, learned, rollouts[-1])
                rollouts.append(on_policy.sample(self, learned, collect, tasks, sample_key))
                learned, _ = updating.result()
            else:
                learned, _ = self._update(learned, rollouts[-1])
                rollouts.append(on_policy.sample(self, learned, collect, tasks, sample_key))
        # The last update overlaps nothing, so that a checkpoint has no batch waiting.
        learned, step_metrics = self._update(learned, rollouts[-1])

        learned = learned._replace(
            learner=learned.learner.with_policy(learned.learner.policy.parameters)
        )
        rows = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *rollouts)
        state, metrics = on_policy.finish_iteration(self, state, learned, rows, collect.spec)
        return state, metrics | {name: float(value) for name, value in step_metrics.items()}

    def _update(self, state: State, rollout: Rollout) -> tuple[State, dict[str, Any]]:
        # The mean of so few advantages is mostly signal, so they are not centred.
        state, batch = on_policy.batch_of(
            self, state, rollout, centred=False, lagged=self.asynchronous
        )
        share = annealed(state.iteration, self.anneal_iterations)
        rate = self.learning_rate * share
        weights = np.array([rate, self.entropy_weight * share, self.max_grad_norm], np.float32)
        learner, report = _step(state.learner, batch, weights)
        return state._replace(learner=learner), report | {"learning_rate": rate}


def policy_loss(
    policy: Any, batch: Sequences, entropy_weight: Float[Array, ""]
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The loss, and the entropy."""
    current, rows = distributions(policy, batch), batch.rows()
    entropy = masked_mean(entropy_by_row(current), rows.valid)
    return reinforce(current, rows) - entropy_weight * entropy, entropy


@jax.jit
def _step(
    learner: Learner, batch: Sequences, weights: Float[Array, " 3"]
) -> tuple[Learner, dict[str, Array]]:
    rate, entropy_weight, max_grad_norm = weights
    gradient, entropy = jax.grad(policy_loss, has_aux=True)(
        learner.policy.parameters, batch, entropy_weight
    )
    critic_gradient, report = jax.grad(critic_loss, has_aux=True)(learner.critic.parameters, batch)
    policy = learner.policy.stepped(gradient, rate, max_grad_norm)
    critic = learner.critic.stepped(critic_gradient, rate, max_grad_norm)
    return learner._replace(policy=policy, critic=critic), report | {"entropy": entropy}
