"""Meta-SGD (Li et al. 2017, arXiv 1707.09835): MAML that also learns each parameter's step size."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

from quickstudy.algorithms.meta import inner_loop
from quickstudy.algorithms.meta.inner_loop import State
from quickstudy.algorithms.meta.outer_step import OuterOptions, outer_step
from quickstudy.core.protocols import Actor, Collect
from quickstudy.core.types import Key, Metrics, Plan, Spec, Task


@dataclass(frozen=True, kw_only=True)
class MetaSGD(OuterOptions):
    """MAML with a learned step size for every parameter, starting from the inner rate."""

    def plan(self, spec: Spec) -> Plan:
        return inner_loop.plan(self, spec, self.inner_steps + 1, self.curvature_fraction)

    def init(self, spec: Spec, key: Key) -> State:
        # The rates join the policy in the outer step's vector. They may turn negative.
        state = inner_loop.initial_state(self, spec, key)
        rates = jax.tree.map(lambda x: np.full(x.shape, self.inner_lr, x.dtype), state.policy)
        return state._replace(rates=rates)

    def iterate(self, state: State, collect: Collect, key: Key) -> tuple[State, Metrics]:
        _, rounds = inner_loop.trial(self, state, collect, key, with_query=True)
        state, step_metrics = outer_step(self, state, rounds)

        rates = np.concatenate([np.ravel(rate) for rate in jax.tree.leaves(state.rates)])
        step_metrics |= {"inner_lr_mean": float(rates.mean()), "inner_lr_std": float(rates.std())}
        state, metrics = inner_loop.finish_iteration(self, state, rounds, collect.spec)
        return state, metrics | step_metrics

    def adapt(self, state: State, collect: Collect, tasks: Sequence[Task], key: Key) -> State:
        return inner_loop.adapt(self, state, collect, tasks, key)[0]

    def actor(self, state: State, deterministic: bool = False) -> Actor:
        return inner_loop.actor(state, deterministic)
