"""Proximal policy optimization (Schulman et al. 2017, arXiv 1707.06347)."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax

from quickstudy.algorithms.actor_critic import stream
from quickstudy.algorithms.actor_critic.clipped_update import ClippedOptions, clipped_update
from quickstudy.algorithms.actor_critic.stream import Start, State, StreamOptions
from quickstudy.core.errors import InputError
from quickstudy.core.options import option
from quickstudy.core.protocols import Actor, Collect
from quickstudy.core.types import Key, Metrics, Plan, Spec, Task

_MEMORY_SIZE = 64


@dataclass(frozen=True, kw_only=True)
class PPO(ClippedOptions, StreamOptions):
    """Learns one policy for one environment, or for all of a family's tasks. It does not adapt."""

    minibatch_size: int = option(256, "steps in a minibatch", at_least=1)
    recurrent: bool = option(False, "remember the episode's observations, in a GRU")
    memory_size: int | None = option(None, f"of that GRU (default: {_MEMORY_SIZE})", at_least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.memory_size and not self.recurrent:
            raise InputError("--memory-size needs --recurrent.")

    def plan(self, spec: Spec) -> Plan:
        return stream.plan(self, spec, memory_size=self._memory_size)

    def init(self, spec: Spec, key: Key) -> State:
        return stream.initial_state(self, spec, key, self._memory_size)

    def iterate(self, state: State, collect: Collect, key: Key) -> tuple[State, Metrics]:
        sample_key, order_key = jax.random.split(key)
        tasks = stream.current_tasks(state, collect, self.plan(collect.spec), key)
        rollout = stream.sample(self, state, collect, tasks, sample_key)
        learned, batch = stream.batch_of(self, state, rollout)

        if self.recurrent:  # a minibatch is then whole sequences, each replayed from its start
            size = max(self.minibatch_size // self.rollout_steps, 1)
        else:
            batch, size = stream.single_rows(batch), self.minibatch_size
        learner, step_metrics = clipped_update(
            self, learned.learner, batch, size, state.iteration, order_key
        )

        learned = learned._replace(learner=learner)
        state, metrics = stream.finish_iteration(self, state, learned, rollout, collect.spec)
        return state, metrics | step_metrics

    def adapt(self, state: State, collect: Collect, tasks: Sequence[Task], key: Key) -> State:
        return state

    def actor(self, state: State, deterministic: bool = False) -> Actor:
        return stream.actor(state, deterministic)

    def _started_from(self, state: State, start: Start) -> State:
        return stream.started_from(state, start)

    @property
    def _memory_size(self) -> int:
        return (self.memory_size or _MEMORY_SIZE) if self.recurrent else 0
