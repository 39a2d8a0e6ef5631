"""Reptile (Nichol, Achiam and Schulman 2018, arXiv 1803.02999), in its batched form.

There is no outer loss and no query. Adapt to each task, and move toward the results:

    θ′ᵢ = θ after several inner steps on task i
    θ ← θ + ε mean(θ′ᵢ − θ)

The paper is about supervised learning. Here the inner steps are `maml.py`'s policy-gradient steps,
and ε falls to a tenth and not to zero, so that a run can be extended.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from quickstudy.core.options import option
from quickstudy.core.protocols import Collect
from quickstudy.core.tasks import Task
from quickstudy.core.types import Metrics, Plan, Spec
from quickstudy.learning.policy import Policy
from quickstudy.methods.meta import maml
from quickstudy.methods.meta.maml import State

_LOWEST_RATE_SHARE = 0.1


def update(policy: Policy, adapted: Policy, rate: float) -> Policy:
    """`adapted` has a leading axis of tasks."""
    return jax.tree.map(
        lambda start, ends: start + rate * np.mean(ends - start, axis=0),
        jax.device_get(policy),
        adapted,
    )


@dataclass(frozen=True, kw_only=True)
class Reptile(maml.GradientMethod):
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
        return maml.plan(self, spec, self.inner_steps)._replace(rounds=self.inner_steps)

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        # Without a query, `return` is that of the round before the last step.
        adapted, rounds = maml.sample_trial(self, state, collect, key, query=False)
        progress = min(int(state.iteration) / self.anneal_iterations, 1)
        rate = self.learning_rate * (1 - (1 - _LOWEST_RATE_SHARE) * progress)
        policy = update(state.policy, adapted.policy.value, rate)
        state, metrics = maml.finish_iteration(self, state, policy, rounds, collect.spec)
        return state, metrics | {"learning_rate": rate}

    def adapt(
        self, state: State, collect: Collect, tasks: Sequence[Task], key: PRNGKeyArray
    ) -> State:
        # No outer loss has taught θ to keep the later steps from overshooting, so they shrink.
        return maml.adapt(self, state, collect, tasks, key, full_steps=1)[0]
