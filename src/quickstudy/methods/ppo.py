"""Proximal policy optimization (Schulman et al. 2017, arXiv 1707.06347)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from quickstudy.core.errors import InputError
from quickstudy.core.options import option, with_default
from quickstudy.core.protocols import Actor, Capabilities, Collect
from quickstudy.core.tasks import Task
from quickstudy.core.types import Metrics, Plan, Spec
from quickstudy.learning.arrays import masked_mean
from quickstudy.learning.distributions import entropy_by_row, log_prob_by_row
from quickstudy.learning.updates import annealed, minibatch_order
from quickstudy.methods import on_policy
from quickstudy.methods.actor_critic import Batch, distributions, fit
from quickstudy.methods.on_policy import Start, State
from quickstudy.methods.options import DISCOUNT, SPREAD, PolicyOptions
from quickstudy.methods.policy_gradient import clipped_surrogate, importance_ratios

_MEMORY_SIZE = 64


@dataclass(frozen=True, kw_only=True)
class PPO(PolicyOptions):
    """Learns one policy for one environment, or for all of a family's tasks. It does not adapt."""

    capabilities = Capabilities(masks=True, teams="any", starts_from="init")

    gamma: float = with_default(PolicyOptions, "gamma", DISCOUNT)
    initial_std: float = with_default(PolicyOptions, "initial_std", SPREAD)
    num_envs: int = option(16, "environments that run side by side", at_least=1, at_most=100_000)
    rollout_steps: int = option(128, "steps of each environment in a batch", at_least=1)
    learning_rate: float = option(1e-3, "Adam's, at the start", above=0)
    entropy_weight: float = option(0.0, "bonus for random actions, at the start", at_least=0)
    max_grad_norm: float = option(0.5, "a longer gradient is scaled down to this", above=0)
    anneal_iterations: int = option(
        500, "iterations over which the rate and the bonus fall to a twentieth", at_least=1
    )
    clip_range: float = option(0.2, "how far from 1 a probability ratio may gain", above=0)
    anneal_clip_range: bool = option(False, "let the clip range fall with the rate")
    epochs: int = option(10, "passes over each batch", at_least=1, at_most=1000)
    minibatch_size: int = option(256, "steps in a minibatch", at_least=1)
    recurrent: bool = option(False, "remember the episode's observations, in a GRU")
    memory_size: int | None = option(None, f"of that GRU (default: {_MEMORY_SIZE})", at_least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.memory_size and not self.recurrent:
            raise InputError("--memory-size needs --recurrent.")

    def plan(self, spec: Spec) -> Plan:
        return on_policy.plan(self, spec, memory_size=self._memory_size)

    def init(self, spec: Spec, key: PRNGKeyArray) -> State:
        return on_policy.initial_state(self, spec, key, self._memory_size)

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        sample_key, order_key = jax.random.split(key)
        tasks = on_policy.current_tasks(state, collect, self.plan(collect.spec), key)
        rollout = on_policy.sample(self, state, collect, tasks, sample_key)
        learned, batch = on_policy.batch_of(self, state, rollout)
        learned, step_metrics = update(self, learned, batch, order_key)
        state, metrics = on_policy.finish_iteration(self, state, learned, rollout, collect.spec)
        return state, metrics | step_metrics

    def adapt(
        self, state: State, collect: Collect, tasks: Sequence[Task], key: PRNGKeyArray
    ) -> State:
        return state

    def actor(self, state: State, deterministic: bool = False) -> Actor:
        return on_policy.actor(state, deterministic)

    def _started_from(self, state: State, start: Start) -> State:
        return on_policy.started_from(state, start)

    @property
    def _memory_size(self) -> int:
        return (self.memory_size or _MEMORY_SIZE) if self.recurrent else 0


def policy_loss(
    policy: Any, batch: Batch, clip_range: Float[Array, ""], entropy_weight: Float[Array, ""]
) -> tuple[Float[Array, ""], dict[str, Array]]:
    """Equation 9, without the critic's term: that has a network of its own."""
    current, rows = distributions(policy, batch), batch.rows()
    ratios = importance_ratios(log_prob_by_row(current, rows.action), rows.log_prob, rows.valid)
    entropy = masked_mean(entropy_by_row(current), rows.valid)
    loss = clipped_surrogate(ratios, rows.advantage, rows.valid, clip_range)
    kl = masked_mean(ratios - 1 - jnp.log(ratios + 1e-30), rows.valid)
    return loss - entropy_weight * entropy, {"kl": kl, "entropy": entropy}


def update(options: PPO, state: State, batch: Batch, key: PRNGKeyArray) -> tuple[State, Metrics]:
    """Several epochs of Adam on minibatches."""
    if options.recurrent:  # a minibatch is then whole sequences, each replayed from its start
        size = max(options.minibatch_size // options.rollout_steps, 1)
    else:
        batch, size = on_policy.single_rows(batch), options.minibatch_size
    share = annealed(state.iteration, options.anneal_iterations)
    rate = options.learning_rate * share
    clip_range = options.clip_range * (share if options.anneal_clip_range else 1)
    weights = (clip_range, options.entropy_weight * share)
    order = minibatch_order(key, len(batch.valid), size, options.epochs)
    learner, metrics = fit(
        policy_loss, weights, state.learner, batch, order, rate, options.max_grad_norm
    )
    return state._replace(learner=learner), metrics | {
        "learning_rate": rate,
        "clip_range": clip_range,
    }
