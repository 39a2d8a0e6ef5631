"""Advantage actor-critic (Mnih et al. 2016, arXiv 1602.01783).

A3C's actors sample on while the learner updates. Here the sampler does that, with parameters
that are exactly one update old, so a run still repeats. V-trace corrects for the lag.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from quickstudy.algorithms.actor_critic import stream
from quickstudy.algorithms.actor_critic.learner import Batch, Learner, critic_loss, distributions
from quickstudy.algorithms.actor_critic.stream import Start, State, StreamOptions
from quickstudy.algorithms.options import AdamOptions
from quickstudy.core.errors import InputError
from quickstudy.core.options import option, with_default
from quickstudy.core.protocols import Actor, Collect
from quickstudy.core.types import Array, Key, Metrics, Plan, Rollout, Spec, Task
from quickstudy.nets.distributions import entropy_by_row, log_prob_by_row
from quickstudy.ops.descent import annealed
from quickstudy.ops.masked import masked_mean
from quickstudy.ops.task_groups import in_background


@dataclass(frozen=True, kw_only=True)
class A2C(AdamOptions, StreamOptions):
    """Takes one gradient step on every few rows of all environments. It does not adapt."""

    rollout_steps: int = with_default(StreamOptions, "rollout_steps", 8)
    learning_rate: float = with_default(AdamOptions, "learning_rate", 2e-3)
    updates: int = option(16, "batches, and so updates, in an iteration", at_least=1, at_most=1000)
    asynchronous: bool = option(False, "go on sampling while the learner updates")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.asynchronous and self.updates == 1:
            raise InputError("--asynchronous needs --updates of at least 2, to overlap them.")

    def plan(self, spec: Spec) -> Plan:
        return stream.plan(self, spec, self.updates)

    def init(self, spec: Spec, key: Key) -> State:
        return stream.initial_state(self, spec, key)

    def iterate(self, state: State, collect: Collect, key: Key) -> tuple[State, Metrics]:
        tasks = stream.current_tasks(state, collect, self.plan(collect.spec), key)
        first_key, *keys = jax.random.split(key, self.updates)
        learned, rollouts = state, [stream.sample(self, state, collect, tasks, first_key)]
        for sample_key in keys:
            if self.asynchronous:
                updating = in_background(self._update, learned, rollouts[-1])
                rollouts.append(stream.sample(self, learned, collect, tasks, sample_key))
                learned, _ = updating.result()
            else:
                learned, _ = self._update(learned, rollouts[-1])
                rollouts.append(stream.sample(self, learned, collect, tasks, sample_key))
        # The last update overlaps nothing, so that a checkpoint has no batch waiting.
        learned, step_metrics = self._update(learned, rollouts[-1])

        learned = learned._replace(learner=learned.learner.with_std_floor())
        rows = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *rollouts)
        state, metrics = stream.finish_iteration(self, state, learned, rows, collect.spec)
        return state, metrics | {name: float(value) for name, value in step_metrics.items()}

    def adapt(self, state: State, collect: Collect, tasks: Sequence[Task], key: Key) -> State:
        return state

    def actor(self, state: State, deterministic: bool = False) -> Actor:
        return stream.actor(state, deterministic)

    def _started_from(self, state: State, start: Start) -> State:
        return stream.started_from(state, start)

    def _update(self, state: State, rollout: Rollout) -> tuple[State, dict[str, Any]]:
        # The mean of so few advantages is mostly signal, so it is not taken off.
        state, batch = stream.batch_of(
            self, state, rollout, centred=False, lagged=self.asynchronous
        )
        share = annealed(state.iteration, self.anneal_iterations)
        rate = self.learning_rate * share
        weights = np.array([rate, self.entropy_weight * share, self.max_grad_norm], np.float32)
        learner, report = _step(state.learner, batch, weights)
        return state._replace(learner=learner), report | {"learning_rate": rate}


@jax.jit
def _step(learner: Learner, batch: Batch, weights: Array) -> tuple[Learner, dict[str, Array]]:
    (rate, entropy_weight, max_grad_norm), rows = weights, batch.rows()

    def policy_loss(tower: Any) -> tuple[Array, Array]:
        current = distributions(tower, batch)
        gain = masked_mean(log_prob_by_row(current, rows.action) * rows.advantage, rows.valid)
        entropy = masked_mean(entropy_by_row(current), rows.valid)
        return -gain - entropy_weight * entropy, entropy

    gradient, entropy = jax.grad(policy_loss, has_aux=True)(learner.policy.parameters)
    critic_gradient, report = jax.grad(critic_loss, has_aux=True)(learner.critic.parameters, batch)
    policy = learner.policy.stepped(gradient, rate, max_grad_norm)
    critic = learner.critic.stepped(critic_gradient, rate, max_grad_norm)
    return learner._replace(policy=policy, critic=critic), report | {"entropy": entropy}
