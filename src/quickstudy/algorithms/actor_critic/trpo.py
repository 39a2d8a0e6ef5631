"""Trust-region policy optimization (Schulman et al. 2015, arXiv 1502.05477).

θ ← argmin −mean(π_θ / π_old · A)  such that  mean KL(π_old ‖ π_θ) < δ
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quickstudy.algorithms.actor_critic import natural_update, stream
from quickstudy.algorithms.actor_critic.natural_update import NaturalStreamOptions
from quickstudy.algorithms.actor_critic.stream import Start, State
from quickstudy.core.protocols import Actor, Collect
from quickstudy.core.types import Key, Metrics, Plan, Spec, Task
from quickstudy.ops.flat import FlatLayout
from quickstudy.ops.trust_region import Surrogate, trust_region_step


@dataclass(frozen=True, kw_only=True)
class TRPO(NaturalStreamOptions):
    """Takes one natural-gradient step on each batch. It does not adapt."""

    def plan(self, spec: Spec) -> Plan:
        return stream.plan(self, spec)

    def init(self, spec: Spec, key: Key) -> State:
        return stream.initial_state(self, spec, key)

    def iterate(self, state: State, collect: Collect, key: Key) -> tuple[State, Metrics]:
        return natural_update.iterate(self, state, collect, key, self._step)

    def adapt(self, state: State, collect: Collect, tasks: Sequence[Task], key: Key) -> State:
        return state

    def actor(self, state: State, deterministic: bool = False) -> Actor:
        return stream.actor(state, deterministic)

    def _started_from(self, state: State, start: Start) -> State:
        return stream.started_from(state, start)

    def _step(self, problem: Surrogate, layout: FlatLayout) -> tuple[np.ndarray, Metrics]:
        step = trust_region_step(
            *problem, max_kl=self.max_kl, cg_steps=self.cg_steps, damping=self.cg_damping
        )
        return step.parameters, {"kl": step.kl, "step_fraction": step.fraction}
