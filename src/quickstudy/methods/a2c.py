"""Advantage actor-critic (Mnih et al. 2016, arXiv 1602.01783).

A3C's actors sample on while the learner updates. Here the sampler does that, with parameters
that are exactly one update old, so a run still repeats. V-trace corrects for the lag.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from quickstudy.core.errors import InputError
from quickstudy.core.options import option
from quickstudy.core.protocols import Actor, Capabilities, Collect
from quickstudy.core.tasks import Task
from quickstudy.core.types import Metrics, Plan, Rollout, Spec
from quickstudy.learning.arrays import masked_mean
from quickstudy.learning.distributions import entropy_by_row, log_prob_by_row
from quickstudy.learning.updates import annealed
from quickstudy.methods import on_policy
from quickstudy.methods.actor_critic import Batch, Learner, critic_loss, distributions
from quickstudy.methods.on_policy import Start, State
from quickstudy.methods.options import PolicyOptions
from quickstudy.methods.task_groups import in_background


@dataclass(frozen=True, kw_only=True)
class A2C(PolicyOptions):
    """Takes one gradient step on every few rows of all environments. It does not adapt."""

    capabilities = Capabilities(masks=True, teams="any", starts_from="init")

    num_envs: int = option(16, "environments that run side by side", at_least=1, at_most=100_000)
    rollout_steps: int = option(8, "steps of each environment in a batch", at_least=1)
    learning_rate: float = option(2e-3, "Adam's, at the start", above=0)
    entropy_weight: float = option(0.0, "bonus for random actions, at the start", at_least=0)
    max_grad_norm: float = option(0.5, "a longer gradient is scaled down to this", above=0)
    anneal_iterations: int = option(
        500, "iterations over which the rate and the bonus fall to a twentieth", at_least=1
    )
    updates: int = option(16, "batches, and so updates, in an iteration", at_least=1, at_most=1000)
    asynchronous: bool = option(False, "go on sampling while the learner updates")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.asynchronous and self.updates == 1:
            raise InputError("--asynchronous needs --updates of at least 2, to overlap them.")

    def plan(self, spec: Spec) -> Plan:
        return on_policy.plan(self, spec, self.updates)

    def init(self, spec: Spec, key: PRNGKeyArray) -> State:
        return on_policy.initial_state(self, spec, key)

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        tasks = on_policy.current_tasks(state, collect, self.plan(collect.spec), key)
        first_key, *keys = jax.random.split(key, self.updates)
        learned, rollouts = state, [on_policy.sample(self, state, collect, tasks, first_key)]
        for sample_key in keys:
            if self.asynchronous:
                updating = in_background(self._update, learned, rollouts[-1])
                rollouts.append(on_policy.sample(self, learned, collect, tasks, sample_key))
                learned, _ = updating.result()
            else:
                learned, _ = self._update(learned, rollouts[-1])
                rollouts.append(on_policy.sample(self, learned, collect, tasks, sample_key))
        # The last update overlaps nothing, so that a checkpoint has no batch waiting.
        learned, step_metrics = self._update(learned, rollouts[-1])

        learned = learned._replace(learner=learned.learner.with_std_floor())
        rows = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *rollouts)
        state, metrics = on_policy.finish_iteration(self, state, learned, rows, collect.spec)
        return state, metrics | {name: float(value) for name, value in step_metrics.items()}

    def adapt(
        self, state: State, collect: Collect, tasks: Sequence[Task], key: PRNGKeyArray
    ) -> State:
        return state

    def actor(self, state: State, deterministic: bool = False) -> Actor:
        return on_policy.actor(state, deterministic)

    def _started_from(self, state: State, start: Start) -> State:
        return on_policy.started_from(state, start)

    def _update(self, state: State, rollout: Rollout) -> tuple[State, dict[str, Any]]:
        # The mean of so few advantages is mostly signal, so it is not taken off.
        state, batch = on_policy.batch_of(
            self, state, rollout, centred=False, lagged=self.asynchronous
        )
        share = annealed(state.iteration, self.anneal_iterations)
        rate = self.learning_rate * share
        weights = np.array([rate, self.entropy_weight * share, self.max_grad_norm], np.float32)
        learner, report = _step(state.learner, batch, weights)
        return state._replace(learner=learner), report | {"learning_rate": rate}


def policy_loss(
    policy: Any, batch: Batch, entropy_weight: Float[Array, ""]
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The loss, and the entropy."""
    current, rows = distributions(policy, batch), batch.rows()
    gain = masked_mean(log_prob_by_row(current, rows.action) * rows.advantage, rows.valid)
    entropy = masked_mean(entropy_by_row(current), rows.valid)
    return -gain - entropy_weight * entropy, entropy


@jax.jit
def _step(
    learner: Learner, batch: Batch, weights: Float[Array, " 3"]
) -> tuple[Learner, dict[str, Array]]:
    rate, entropy_weight, max_grad_norm = weights
    gradient, entropy = jax.grad(policy_loss, has_aux=True)(
        learner.policy.parameters, batch, entropy_weight
    )
    critic_gradient, report = jax.grad(critic_loss, has_aux=True)(learner.critic.parameters, batch)
    policy = learner.policy.stepped(gradient, rate, max_grad_norm)
    critic = learner.critic.stepped(critic_gradient, rate, max_grad_norm)
    return learner._replace(policy=policy, critic=critic), report | {"entropy": entropy}
