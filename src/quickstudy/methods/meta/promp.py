"""ProMP: proximal meta-policy search (Rothfuss et al. 2019, arXiv 1810.06784, algorithm 1).

MAML with PPO's outer step. Each batch of tasks serves several Adam steps, and each adapts θ anew:

    θ′ᵢ = θ − α ∇Lᵢ(θ)     with L weighted by π_θ / π_old, so it stays right as θ moves
    J(θ) = mean [ PPO-loss(θ′ᵢ) on the query + η KL(π_old ‖ π_θ) on the support ]

The state, the sampling and adaptation are `maml.py`'s, and differ from the paper as they do there.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from quickstudy.core.options import option
from quickstudy.core.protocols import Collect
from quickstudy.core.types import Metrics, Plan, Spec
from quickstudy.learning.distributions import Distribution
from quickstudy.learning.policy import Policy
from quickstudy.learning.updates import TrainState, adam_step
from quickstudy.methods.meta import maml
from quickstudy.methods.meta.maml import State
from quickstudy.methods.meta.rounds import Round
from quickstudy.methods.policy_gradient import (
    Batch,
    clipped_surrogate,
    importance_weighted,
    mean_kl,
    ratios,
)
from quickstudy.methods.task_groups import map_tasks, task_mean


class Coefficients(NamedTuple):
    inner_lr: float  # α
    clip_range: float  # ε
    kl_penalty: float  # η


def outer_loss(
    policy: Policy,
    coefficients: Coefficients,
    supports: list[Batch],
    query: Batch,
    old: list[Distribution],
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """J on one task, and its KL. `old` is π_old on each support."""
    inner_lr, clip_range, kl_penalty = coefficients
    kl = jnp.zeros(())
    for support, sampled_by in zip(supports, old, strict=True):
        step = maml.inner_step(policy, inner_lr, support, loss=importance_weighted)
        policy = step.policy
        kl += mean_kl(sampled_by, step.before, support) / len(supports)
    query_ratios = ratios(jax.vmap(policy)(query.obs), query)
    loss = clipped_surrogate(query_ratios, query.advantage, query.valid, clip_range)
    return loss + kl_penalty * kl, kl


meta_gradient = jax.grad(outer_loss, has_aux=True)


def distributions(policy: Policy, batch: Batch) -> Distribution:
    return jax.vmap(policy)(batch.obs)


def update(
    options: "ProMP", train_state: TrainState[Policy], rounds: list[Round]
) -> tuple[TrainState[Policy], Metrics]:
    *supports, query = (each.batch for each in rounds)
    old = [map_tasks(distributions, (), (x.policy, x.batch), query.rows) for x in rounds[:-1]]
    coefficients = Coefficients(options.inner_lr, options.clip_range, options.kl_penalty)
    for _ in range(options.outer_steps):
        shared, tasks = (train_state.parameters, coefficients), (supports, query, old)
        gradient, kl = task_mean(map_tasks(meta_gradient, shared, tasks, query.rows))
        train_state = adam_step(train_state, gradient, np.float32(options.learning_rate))
    return train_state, {"kl": float(kl)}


@dataclass(frozen=True, kw_only=True)
class ProMP(maml.GradientMethod):
    """Learns a policy to adapt from, as MAML does, but reuses each batch for several steps."""

    learning_rate: float = option(1e-3, "Adam's, in the outer step", above=0)
    outer_steps: int = option(5, "Adam steps in each iteration", at_least=1, at_most=1000)
    clip_range: float = option(0.3, "how far from 1 a probability ratio may gain", above=0)
    kl_penalty: float = option(5e-4, "on the change of the policy before it adapts", at_least=0)

    def plan(self, spec: Spec) -> Plan:
        return maml.plan(self, spec, self.inner_steps + 1)

    def init(self, spec: Spec, key: PRNGKeyArray) -> State:
        state = super().init(spec, key)
        return state._replace(adam=TrainState.of(state.policy).adam)

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        _, rounds = maml.sample_trial(self, state, collect, key)
        (policy, adam), step_metrics = update(self, TrainState(state.policy, state.adam), rounds)
        state, metrics = maml.finish_iteration(self, state, policy, rounds, collect.spec)
        return state._replace(adam=adam), metrics | step_metrics
