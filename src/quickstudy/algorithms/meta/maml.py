"""MAML with a TRPO outer step (Finn, Abbeel and Levine 2017, arXiv 1703.03400).

For each task i, with L the REINFORCE loss on episodes of the policy θ:

    θ′ᵢ = θ − α ∇Lᵢ(θ)                                                   (inner_loop.py)
    θ ← argmin mean Jᵢ(θ′ᵢ(θ))  such that  mean KL(π_old,i ‖ π_θ′ᵢ) < δ    (outer_step.py)

where J is the importance-weighted loss on new episodes of θ′ᵢ.

θ also decides which episodes the inner step learns from, and J gives it no credit for that. E-MAML
(Stadie et al. 2018, arXiv 1803.01118) adds it: −R̃ᵢ mean log π_θ on those episodes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quickstudy.algorithms.meta import inner_loop
from quickstudy.algorithms.meta.inner_loop import State
from quickstudy.algorithms.meta.outer_step import OuterOptions, outer_step
from quickstudy.core.options import option
from quickstudy.core.protocols import Actor, Collect
from quickstudy.core.types import Key, Metrics, Plan, Rollout, Spec, Task


@dataclass(frozen=True, kw_only=True)
class MAML(OuterOptions):
    """Learns a policy from which a few policy-gradient steps solve a new task."""

    exploration_weight: float = option(
        0.0, "of E-MAML's credit for episodes that were good to adapt on; 1 is E-MAML", at_least=0
    )

    def plan(self, spec: Spec) -> Plan:
        return inner_loop.plan(self, spec, self.inner_steps + 1, self.curvature_fraction)

    def init(self, spec: Spec, key: Key) -> State:
        return inner_loop.initial_state(self, spec, key)

    def iterate(self, state: State, collect: Collect, key: Key) -> tuple[State, Metrics]:
        _, rounds = inner_loop.trial(self, state, collect, key, with_query=True)
        weight = self.exploration_weight
        credits = weight * exploration_credits(rounds[-1].rollout) if weight else None
        # Move the shared start so that the policies adapted from it would have done better.
        state, step_metrics = outer_step(self, state, rounds, credits)
        state, metrics = inner_loop.finish_iteration(self, state, rounds, collect.spec)
        return state, metrics | step_metrics

    def adapt(self, state: State, collect: Collect, tasks: Sequence[Task], key: Key) -> State:
        return inner_loop.adapt(self, state, collect, tasks, key)[0]

    def actor(self, state: State, deterministic: bool = False) -> Actor:
        return inner_loop.actor(state, deterministic)


def exploration_credits(query: Rollout) -> np.ndarray:
    """R̃: each task's mean reward, standardized over all tasks. Within one it would be zero."""
    rewards = query.reward[query.valid].astype(np.float64)
    means = query.reward.mean(axis=(1, 2), where=query.valid, dtype=np.float64)
    return ((means - rewards.mean()) / (rewards.std() + 1e-8)).astype(np.float32)
