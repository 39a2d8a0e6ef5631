"""Buses on a loop, which bunch unless they are held. The design and its numbers are our own."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from quickstudy.core.options import checked_value
from quickstudy.extras.teams.simpy_env import SimPyEnv

HOLDS = (0.0, 0.5, 1.0, 2.0)  # minutes
_STOPS = 10
_DRIVE, _DRIVE_SPREAD = 3.0, 0.2  # minutes between stops, and the spread of its logarithm
_BOARDING = 0.08  # minutes for each passenger
_RIDING_COST = 0.25  # of a minute held on board, where one at a stop costs 1
_ALIGHTING_SHARE = 0.3
_MINUTES_PER_REWARD = 1000.0


class BusLine(SimPyEnv):
    """A late bus finds more passengers, and gets later. Once it has boarded them it may hold.

    All buses pay for every minute that a passenger waits, or is held on board. `demand` is the
    passengers who reach each stop in a minute.
    """

    possible_agents = tuple(f"bus_{number}" for number in range(5))
    observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float32)
    action_space = spaces.Discrete(len(HOLDS))
    discount_rate = 0.01
    until = 300.0
    max_episode_steps = 700

    def __init__(self, demand: float = 1.5) -> None:
        self.demand = checked_value("bus-line's demand", demand, float, above=0, at_most=10)

    def start(self, env: Any) -> None:
        self.env, buses = env, len(self.possible_agents)
        self.gap = _STOPS * _DRIVE / buses / (1 - _BOARDING * self.demand * _STOPS / buses / 2)
        spacing = _STOPS // buses
        self.served_at = -self.gap * (1 - np.arange(_STOPS) % spacing / spacing)
        self.places = [(float(bus * spacing), 0.0, False) for bus in range(buses)]
        self.paid_at = 0.0
        for bus in range(buses):
            env.process(self._drive(bus, bus * spacing))

    def _drive(self, bus: int, stop: int) -> Iterator[Any]:
        env, rng, load = self.env, self.np_random, 0
        while True:
            headway = env.now - self.served_at[stop]
            boarding = int(rng.poisson(self.demand * headway))
            self._pay_for_waiting()
            self.served_at[stop], self.places[bus] = env.now, (stop, env.now, False)
            load += boarding - int(rng.binomial(load, _ALIGHTING_SHARE))
            yield env.timeout(_BOARDING * boarding)

            observation = np.array([headway, *self._gaps(bus), load], np.float32)
            action: Any = yield self.decide(observation, self.possible_agents[bus])
            self.pay(-_RIDING_COST * load * HOLDS[action] / _MINUTES_PER_REWARD)
            yield env.timeout(HOLDS[action])
            self.places[bus] = (stop, env.now, True)
            yield env.timeout(_DRIVE * rng.lognormal(0, _DRIVE_SPREAD))
            stop = (stop + 1) % _STOPS

    def _pay_for_waiting(self) -> None:
        """The expected minutes waited at all stops since the last payment."""
        before, now = self.paid_at - self.served_at, self.env.now - self.served_at
        self.pay(-self.demand * float((now**2 - before**2).sum()) / 2 / _MINUTES_PER_REWARD)
        self.paid_at = self.env.now

    def _gaps(self, bus: int) -> tuple[float, float]:
        """In stops, to the nearest bus ahead and the nearest behind."""
        places = [
            stop + driving * min((self.env.now - since) / _DRIVE, 0.99)
            for stop, since, driving in self.places
        ]
        others = np.delete(places, bus) - places[bus]
        return float((others % _STOPS).min()), float((-others % _STOPS).min())
