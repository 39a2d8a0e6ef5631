"""Proximal policy optimization (Schulman et al. 2017, arXiv 1707.06347)."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from quickstudy.core.errors import InputError
from quickstudy.core.options import option, with_default
from quickstudy.core.protocols import Collect
from quickstudy.core.types import AnyArray, Metrics, Plan, Spec
from quickstudy.learning.arrays import masked_mean
from quickstudy.learning.distributions import entropy_by_row
from quickstudy.learning.updates import annealed, descend, minibatch_order
from quickstudy.methods import on_policy
from quickstudy.methods.actor_critic import (
    AdamOptions,
    Learner,
    Sequences,
    distributions,
    fit_critic,
)
from quickstudy.methods.on_policy import OnPolicy, State
from quickstudy.methods.options import DISCOUNT, SPREAD, PolicyOptions
from quickstudy.methods.policy_gradient import clipped_surrogate, ratios
from quickstudy.methods.task_groups import in_thread

_MEMORY_SIZE = 64


@dataclass(frozen=True, kw_only=True)
class ClipOptions(AdamOptions):
    """The options of `update`, which RL² shares."""

    gamma: float = with_default(PolicyOptions, "gamma", DISCOUNT)
    initial_std: float = with_default(PolicyOptions, "initial_std", SPREAD)
    clip_range: float = option(0.2, "how far from 1 a probability ratio may gain", above=0)
    anneal_clip_range: bool = option(False, "let the clip range fall with the rate")
    epochs: int = option(10, "passes over each batch", at_least=1, at_most=1000)


@dataclass(frozen=True, kw_only=True)
class PPO(ClipOptions, OnPolicy):
    """Learns one policy for one environment, or for all of a family's tasks. It does not adapt."""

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
        return on_policy.initial_state(
            self, spec, key, self.num_envs, self._memory_size, self.rollout_steps
        )

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        sample_key, order_key = jax.random.split(key)
        tasks = on_policy.current_tasks(state, collect, self.plan(collect.spec), key)
        rollout = on_policy.sample(self, state, collect, tasks, sample_key)
        learned, batch = on_policy.batch_of(self, state, rollout)
        if self.recurrent:  # a minibatch is then whole sequences, each replayed from its start
            size = max(self.minibatch_size // self.rollout_steps, 1)
        else:
            batch, size = on_policy.single_rows(batch), self.minibatch_size
        learner, step_metrics = update(
            self, learned.learner, batch, size, state.iteration, order_key
        )
        learned = learned._replace(learner=learner)
        state, metrics = on_policy.finish_iteration(self, state, learned, rollout, collect.spec)
        return state, metrics | step_metrics

    @property
    def _memory_size(self) -> int:
        return (self.memory_size or _MEMORY_SIZE) if self.recurrent else 0


def policy_loss(
    policy: Any, batch: Sequences, clip_range: Float[Array, ""], entropy_weight: Float[Array, ""]
) -> tuple[Float[Array, ""], dict[str, Array]]:
    """Equation 9, without the value loss, since the critic is a separate network."""
    current, rows = distributions(policy, batch), batch.rows()
    ratio = ratios(current, rows)
    entropy = masked_mean(entropy_by_row(current), rows.valid)
    loss = clipped_surrogate(ratio, rows.advantage, rows.valid, clip_range)
    kl = masked_mean(ratio - 1 - jnp.log(ratio + 1e-30), rows.valid)
    return loss - entropy_weight * entropy, {"kl": kl, "entropy": entropy}


def update(
    options: ClipOptions,
    learner: Learner,
    batch: Sequences,
    minibatch_size: int,
    iteration: Int[AnyArray, ""],
    key: PRNGKeyArray,
) -> tuple[Learner, Metrics]:
    """Several epochs of Adam on minibatches, for the policy and the critic side by side."""
    share = annealed(iteration, options.anneal_iterations)
    rate = options.learning_rate * share
    clip_range = options.clip_range * (share if options.anneal_clip_range else 1)
    weights = np.array([clip_range, options.entropy_weight * share], np.float32)
    order = minibatch_order(key, len(batch.valid), minibatch_size, options.epochs)
    steps = (batch, order, np.float32(rate), np.float32(options.max_grad_norm))
    fitting = in_thread(fit_critic, learner.critic, *steps)
    policy, report = _fit_policy(weights, learner.policy, *steps)
    critic, critic_report = fitting.result()
    metrics = {name: float(value) for name, value in (report | critic_report).items()}
    learner = Learner(policy, critic, learner.returns).with_policy(policy.parameters)
    return learner, metrics | {"learning_rate": rate, "clip_range": clip_range}


@jax.jit
def _fit_policy(weights: Float[Array, " 2"], *steps: Any) -> Any:
    return descend(lambda policy, minibatch: policy_loss(policy, minibatch, *weights), *steps)
