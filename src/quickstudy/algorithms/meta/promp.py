"""ProMP (Rothfuss et al. 2019, arXiv 1810.06784): MAML with a proximal outer step.

It takes a few Adam steps on the mean over tasks of

    PPO-loss(π_θ′ against the policy that sampled the query)  +  η KL(π_old ‖ π_θ)

and adapts θ′(θ) anew for each. The inner loss weighs its rows by importance ratios, so it stays
right as θ moves away from the policy that sampled them. The KL is before adaptation.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from quickstudy.algorithms.meta import inner_loop
from quickstudy.algorithms.meta.inner_loop import InnerOptions, State, descend
from quickstudy.algorithms.rounds import Batch, ratios
from quickstudy.core.options import option
from quickstudy.core.protocols import Actor, Collect
from quickstudy.core.types import Array, Key, Metrics, Plan, Spec, Task
from quickstudy.nets.distributions import Distribution, kl_by_row
from quickstudy.nets.policy import Policy
from quickstudy.ops.descent import TrainState, adam_step
from quickstudy.ops.masked import masked_mean
from quickstudy.ops.surrogates import clipped_surrogate, surrogate
from quickstudy.ops.task_groups import group_tasks, mean_over_tasks, per_task


class Weights(NamedTuple):
    inner_lr: Array
    clip_range: Array
    kl_penalty: Array


@dataclass(frozen=True, kw_only=True)
class ProMP(InnerOptions):
    """Learns a policy to adapt from, as MAML does, but reuses each batch for several steps."""

    learning_rate: float = option(1e-3, "Adam's, in the outer step", above=0)
    outer_steps: int = option(5, "Adam steps in each iteration", at_least=1, at_most=1000)
    clip_range: float = option(0.3, "how far from 1 a probability ratio may gain", above=0)
    kl_penalty: float = option(5e-4, "on the change of the policy before it adapts", at_least=0)

    def plan(self, spec: Spec) -> Plan:
        return inner_loop.plan(self, spec, self.inner_steps + 1)

    def init(self, spec: Spec, key: Key) -> State:
        state = inner_loop.initial_state(self, spec, key)
        return state._replace(adam=TrainState.of(state.policy).adam)

    def iterate(self, state: State, collect: Collect, key: Key) -> tuple[State, Metrics]:
        _, rounds = inner_loop.trial(self, state, collect, key, with_query=True)
        batches = [each.batch for each in rounds]
        groups = group_tasks(batches, batches[0].valid.shape[1])
        weights = Weights(*np.array([self.inner_lr, self.clip_range, self.kl_penalty], np.float32))
        old = _before_adapting((state.policy, weights), groups)

        trainee, tasks = TrainState(state.policy, state.adam), list(zip(groups, old, strict=True))
        for _ in range(self.outer_steps):
            gradient, kl = mean_over_tasks(_gradient((trainee.parameters, weights), tasks))
            trainee = adam_step(trainee, gradient, np.float32(self.learning_rate))

        state = state._replace(policy=trainee.parameters.with_std_floor(), adam=trainee.adam)
        state, metrics = inner_loop.finish_iteration(self, state, rounds, collect.spec)
        return state, metrics | {"kl": float(kl)}

    def adapt(self, state: State, collect: Collect, tasks: Sequence[Task], key: Key) -> State:
        return inner_loop.adapt(self, state, collect, tasks, key)[0]

    def actor(self, state: State, deterministic: bool = False) -> Actor:
        return inner_loop.actor(state, deterministic)


def adapted(policy: Policy, inner_lr: Array, supports: list[Batch]) -> tuple[Policy, list[Any]]:
    """Redo the inner steps, differentiably. Also gives the distributions before each."""

    def inner_loss(policy: Policy, support: Batch) -> tuple[Array, Distribution]:
        current = jax.vmap(policy)(support.obs)
        return surrogate(ratios(current, support), support.advantage, support.valid), current

    before = []
    for support in supports:
        gradient, distributions = jax.grad(inner_loss, has_aux=True)(policy, support)
        policy = descend(policy, inner_lr, gradient)
        before.append(distributions)
    return policy, before


def outer_loss(
    policy: Policy, weights: Weights, batches: list[Batch], old: list[Distribution]
) -> tuple[Array, Array]:
    """Of one task, with its KL."""
    *supports, query = batches
    policy, before = adapted(policy, weights.inner_lr, supports)
    query_ratios = ratios(jax.vmap(policy)(query.obs), query)
    loss = clipped_surrogate(query_ratios, query.advantage, query.valid, weights.clip_range)
    steps = zip(old, before, supports, strict=True)
    kl = sum(masked_mean(kl_by_row(was, now), support.valid) for was, now, support in steps)
    return loss + weights.kl_penalty * kl / len(supports), kl / len(supports)


@per_task
def _before_adapting(shared: tuple[Policy, Weights], batches: list[Batch]) -> list[Distribution]:
    return adapted(shared[0], shared[1].inner_lr, batches[:-1])[1]


@per_task
def _gradient(shared: tuple[Policy, Weights], task: tuple[list[Batch], list[Any]]) -> Any:
    return jax.grad(outer_loss, has_aux=True)(*shared, *task)
