"""Aircraft that put out fires (Menda et al. 2018, arXiv 1709.06656): the clustered version."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from quickstudy.core.options import checked_value
from quickstudy.extras.teams.simpy_env import SimPyEnv

_SPEED = 0.015
_WORK = 3.0  # aircraft × time that a fire takes
_CROWDING_COST = 20.0
_NEAREST = 5
_HOLD = _NEAREST  # the last action
_TRIANGLE = np.array([[-0.01, 1], [0.01, 1], [0, 0.9827]]) @ np.array([1, 1j])
FIRES = np.concatenate([_TRIANGLE * np.exp(2j * np.pi * turn / 3) for turn in range(3)])


class Wildfire(SimPyEnv):
    """An aircraft flies to one of its five nearest fires, or holds, which fights a fire that it is
    on. A fire that goes out pays every aircraft 1. With `time_step`, durations are rounded up."""

    possible_agents = ("aircraft_0", "aircraft_1", "aircraft_2")
    observation_space = spaces.Box(-np.inf, np.inf, (3 + 5 * _NEAREST,), np.float32)
    action_space = spaces.Discrete(_NEAREST + 1)
    discount_rate = 0.02
    until = -math.log(0.005) / 0.02
    max_episode_steps = 600

    def __init__(self, time_step: float = 0.0) -> None:
        self.time_step = checked_value("wildfire's time_step", time_step, float, at_least=0)

    def start(self, env: Any) -> None:
        self.env, count = env, len(self.possible_agents)
        self.places = self.np_random.uniform(-1, 1, (count, 2)) @ np.array([1, 1j])
        self.decided_at = [0.0] * count
        self.work, self.worked_at = np.full(len(FIRES), _WORK), np.zeros(len(FIRES))
        self.interested: list[set[int]] = [set() for _ in FIRES]
        self.fighting: list[set[int]] = [set() for _ in FIRES]
        self.burning, self.out = np.ones(len(FIRES), bool), [env.event() for _ in FIRES]
        self.timers: list[Any] = [None] * len(FIRES)
        for aircraft in range(count):
            env.process(self._fly(aircraft))

    def _fly(self, aircraft: int) -> Iterator[Any]:
        env, name = self.env, self.possible_agents[aircraft]
        while True:
            action: Any = yield self.decide(partial(self._observe, aircraft), name)
            self.decided_at[aircraft], origin = env.now, self.places[aircraft]
            fire = self._nearest(aircraft)[0 if action == _HOLD else action]
            distance = abs(FIRES[fire] - origin)
            holds = action == _HOLD or distance == 0  # flying to where it is would take no time
            duration = max(self.np_random.normal(3, 0.3), 0.1) if holds else distance / _SPEED
            done = env.timeout(self._rounded(duration))
            if not self.burning[fire] or (holds and distance):
                yield done
            else:
                self.interested[fire].add(aircraft)
                if holds:
                    self._set_fighters(fire, self.fighting[fire] | {aircraft})
                yield done | self.out[fire]
                self.interested[fire].discard(aircraft)
                if holds:
                    self._set_fighters(fire, self.fighting[fire] - {aircraft})
            if not holds:
                share = (env.now - self.decided_at[aircraft]) / duration
                arrived = done.processed or share >= 1
                self.places[aircraft] = (
                    FIRES[fire] if arrived else origin + share * (FIRES[fire] - origin)
                )

    def _set_fighters(self, fire: int, fighters: set[int]) -> None:
        if not self.burning[fire]:
            return
        if len(fighters) > max(len(self.fighting[fire]), 1):
            for aircraft in fighters:
                self.pay(-_CROWDING_COST, self.possible_agents[aircraft])
        self.work[fire], self.worked_at[fire] = self._work_left(fire), self.env.now
        self.fighting[fire], self.timers[fire] = fighters, None
        if fighters:
            self.timers[fire] = self.env.timeout(self._rounded(self.work[fire] / len(fighters)))
            self.timers[fire].callbacks.append(partial(self._put_out, fire))

    def _put_out(self, fire: int, timer: Any) -> None:
        if timer is self.timers[fire]:  # and not one from before its fighters changed
            self.burning[fire], self.work[fire], self.fighting[fire] = False, 0, set()
            self.out[fire].succeed()
            self.pay(1.0)
            if not self.burning.any():
                self.end()

    def _work_left(self, fire: int) -> float:
        done = len(self.fighting[fire]) * (self.env.now - self.worked_at[fire])
        return max(self.work[fire] - done, 0.0)

    def _rounded(self, duration: float) -> float:
        step = self.time_step
        return math.ceil(duration / step - 1e-9) * step if step else duration

    def _nearest(self, aircraft: int) -> list[int]:
        return np.argsort(abs(FIRES - self.places[aircraft]), kind="stable")[:_NEAREST].tolist()

    def _observe(self, aircraft: int) -> np.ndarray:
        place = self.places[aircraft]
        values = [place.real, place.imag]
        for fire in self._nearest(aircraft):
            others, burning = len(self.interested[fire]), self.burning[fire]
            values += abs(FIRES[fire] - place), 1.0, others, burning, self._work_left(fire)
        return np.array([*values, self.now - self.decided_at[aircraft]], np.float32)
