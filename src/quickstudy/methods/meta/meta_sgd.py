"""Meta-SGD (Li et al. 2017, arXiv 1707.09835): MAML that also learns how to step.

The inner rate α is a vector, with an entry for each parameter, and the outer step trains it with θ:

    θ′ᵢ = θ − α ⊙ ∇Lᵢ(θ)
    (θ, α) ← argmin mean Lᵢ(θ′ᵢ)

All else is `maml.py`'s, and differs from the paper as that does. Every entry of α starts at
`inner_lr`. It may turn negative, so α sets the step's direction as well as its length.
"""

from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from quickstudy.core.protocols import Collect
from quickstudy.core.types import Metrics, Plan, Spec
from quickstudy.learning.arrays import flatten
from quickstudy.methods.meta import maml
from quickstudy.methods.meta.maml import State


@dataclass(frozen=True, kw_only=True)
class MetaSGD(maml.OuterOptions, maml.GradientMethod):
    """MAML with a learned step size for every parameter, starting from the inner rate."""

    def plan(self, spec: Spec) -> Plan:
        return maml.plan(self, spec, self.inner_steps + 1, self.curvature_fraction)

    def init(self, spec: Spec, key: PRNGKeyArray) -> State:
        state = super().init(spec, key)
        rates = jax.tree.map(lambda x: np.full(x.shape, self.inner_lr, x.dtype), state.policy)
        return state._replace(rates=rates)

    def iterate(self, state: State, collect: Collect, key: PRNGKeyArray) -> tuple[State, Metrics]:
        _, rounds = maml.sample_trial(self, state, collect, key)
        learner = maml.Learner(state.policy, state.rates, self.inner_lr, self.first_order)
        learner, step_metrics = maml.update(self, learner, rounds)
        state = state._replace(rates=learner.learned_rates)

        rates, _ = flatten(state.rates)
        step_metrics |= {"inner_lr_mean": float(rates.mean()), "inner_lr_std": float(rates.std())}
        state, metrics = maml.finish_iteration(self, state, learner.policy, rounds, collect.spec)
        return state, metrics | step_metrics
