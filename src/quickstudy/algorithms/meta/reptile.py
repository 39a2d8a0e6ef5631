"""Reptile (Nichol, Achiam and Schulman 2018, arXiv 1803.02999), with policy-gradient steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

from quickstudy.algorithms.meta import inner_loop
from quickstudy.algorithms.meta.inner_loop import InnerOptions, State
from quickstudy.core.options import option
from quickstudy.core.protocols import Actor, Collect
from quickstudy.core.types import Key, Metrics, Plan, Spec, Task

_LOWEST_RATE_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class Reptile(InnerOptions):
    """Moves the policy toward where adapting to each task takes it. No second derivatives."""

    # With one step this would be plain joint training on all tasks.
    inner_steps: int = option(
        3, "gradient steps of adaptation in training", at_least=2, at_most=100
    )
    learning_rate: float = option(1.0, "share of the way to the adapted policies' mean", above=0)
    anneal_iterations: int = option(
        200, "iterations over which that share falls to a tenth, where it stays", at_least=1
    )

    def plan(self, spec: Spec) -> Plan:
        return inner_loop.plan(self, spec, self.inner_steps)._replace(rounds=self.inner_steps)

    def init(self, spec: Spec, key: Key) -> State:
        return inner_loop.initial_state(self, spec, key)

    def iterate(self, state: State, collect: Collect, key: Key) -> tuple[State, Metrics]:
        # There is no query round, so `return` is that of the round before the last step.
        adapted, rounds = inner_loop.trial(self, state, collect, key, with_query=False)

        progress = min(int(state.iteration) / self.anneal_iterations, 1)
        rate = self.learning_rate * (1 - (1 - _LOWEST_RATE_SHARE) * progress)
        policy = jax.tree.map(
            lambda start, ends: (
                np.asarray(start) + rate * np.mean(ends - np.asarray(start), axis=0)
            ),
            state.policy,
            adapted.policy.value,
        )
        state = state._replace(policy=policy.with_std_floor())

        state, metrics = inner_loop.finish_iteration(self, state, rounds, collect.spec)
        return state, metrics | {"learning_rate": rate}

    def adapt(self, state: State, collect: Collect, tasks: Sequence[Task], key: Key) -> State:
        return inner_loop.adapt(self, state, collect, tasks, key)[0]

    def actor(self, state: State, deterministic: bool = False) -> Actor:
        return inner_loop.actor(state, deterministic)
