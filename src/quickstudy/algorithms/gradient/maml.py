"""MAML with a TRPO outer step (Finn, Abbeel and Levine 2017, arXiv 1703.03400).

For each task i, with L the REINFORCE loss on episodes of the policy θ:

    θ′ᵢ = θ − α ∇Lᵢ(θ)                                                   (inner_loop.py)
    θ ← argmin mean Jᵢ(θ′ᵢ(θ))  such that  mean KL(π_old,i ‖ π_θ′ᵢ) < δ    (outer_step.py)

where J is the importance-weighted loss on new episodes of θ′ᵢ.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from quickstudy.algorithms.gradient import inner_loop
from quickstudy.algorithms.gradient.inner_loop import State
from quickstudy.algorithms.gradient.outer_step import OuterOptions, outer_step
from quickstudy.core.protocols import Actor, Collect
from quickstudy.core.types import Key, Metrics, Plan, Spec, Task


@dataclass(frozen=True, kw_only=True)
class MAML(OuterOptions):
    """Learns a policy from which a few policy-gradient steps solve a new task."""

    def plan(self, spec: Spec) -> Plan:
        return inner_loop.plan(self, spec, self.inner_steps + 1, self.curvature_fraction)

    def init(self, spec: Spec, key: Key) -> State:
        return inner_loop.initial_state(self, spec, key)

    def iterate(self, state: State, collect: Collect, key: Key) -> tuple[State, Metrics]:
        _, rounds = inner_loop.trial(self, state, collect, key, with_query=True)
        # Move the shared start so that the policies adapted from it would have done better.
        state, step_metrics = outer_step(self, state, rounds)
        state, metrics = inner_loop.finish_iteration(self, state, rounds, collect.spec)
        return state, metrics | step_metrics

    def adapt(self, state: State, collect: Collect, tasks: Sequence[Task], key: Key) -> State:
        return inner_loop.adapt(self, state, collect, tasks, key)[0]

    def actor(self, state: State, deterministic: bool = False) -> Actor:
        return inner_loop.actor(state, deterministic)
