"""The picture of commissioning: the baseline hands over, a sensor fails, and control returns."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from quickstudy.core.errors import Hang, InputError, RunError
from quickstudy.core.spaces import Box, flat_action
from quickstudy.core.tasks import Task
from quickstudy.core.types import InfoShapes
from quickstudy.plants.transforms.wrapped import Endless
from quickstudy.proof.findings import Trace
from quickstudy.runs.agent import Agent
from quickstudy.runs.baselines.baseline import BaselineActor
from quickstudy.sampling.batched_actor import Info, Player, PythonActor
from quickstudy.sampling.sampler import sampler_for
from quickstudy.studies.sweeps import Bench, trace_of

_ENABLED, _FAILS, _RECOVERS = 0.2, 0.6, 0.7  # shares of the run


def hand_over_trace(bench: Bench, task: Task, streams: np.ndarray) -> Trace:
    """Over two horizons if the simulator can run on, and otherwise over one."""

    def played(steps: int) -> Trace:
        actor = _Supervising(bench.agents["belief"], bench.agents[bench.baselines[0]].state, steps)
        with sampler_for(Endless(bench.family, steps), bench.layout) as sampler:
            rollout = sampler._on_streams(actor, [task], streams[:1])
        trace = trace_of(bench, "A hand-over, and a failed sensor", task, {"belief": rollout}, 0)
        return replace(trace, modes=[actor.modes[int(step)] for step in trace.steps["belief"]])

    try:
        return played(2 * bench.family.spec.horizon)
    except Hang:
        raise
    except (InputError, RunError):
        return played(bench.family.spec.horizon)


@dataclass(frozen=True, eq=False)
class _Supervising(PythonActor):
    agent: Agent
    baseline: BaselineActor
    steps: int
    modes: list[str] = field(default_factory=list)  # of its one slot

    @property
    def info_shapes(self) -> InfoShapes:
        return self.baseline.info_shapes

    def player(self, seed: int = 0) -> Player:
        return _SupervisingPlayer(self)


class _SupervisingPlayer:
    """Only the learned controller loses the sensor, so that the baseline has something to show."""

    def __init__(self, how: _Supervising) -> None:
        self._how, self._controller, self._baseline = (
            how,
            how.agent.controller(),
            how.baseline.player(),
        )
        how.modes.clear()

    def act(self, obs: np.ndarray, first: bool, info: Info) -> np.ndarray:
        how, space = self._how, self._how.agent.spec.action
        share, fallback = (
            len(how.modes) / how.steps,
            space.legal(self._baseline.act(obs, first, info)),
        )
        seen = np.where(_FAILS <= share < _RECOVERS, np.nan, obs).astype(np.float32)
        legal, mode = self._controller._supervise_on_flat(seen, None, fallback, share >= _ENABLED)
        flat: Any = flat_action(space.parts, legal)
        action = space.in_policy_units(flat) if isinstance(space, Box) else flat - space.starts
        if not np.allclose(flat, np.ravel(fallback)):
            self._baseline.follow(obs, action)
        how.modes.append(mode)
        return action

    def observe(self, reward: float, done: bool) -> None:
        self._controller.observe(reward, done)
        self._baseline.observe(reward, done)
