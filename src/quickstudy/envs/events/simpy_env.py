"""The adapter with which a SimPy model asks for decisions and pays rewards."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError

_MOST_EVENTS = 5_000_000  # between two decisions

Payment = tuple[float, Any, float]  # the time, the agent and the reward


class SimPyEnv(ABC):
    """Derive from it, and give it `observation_space`, `action_space`, `until` and `start`.

    With several agents, also give `possible_agents`. A space may then be a method of the agent.
    """

    observation_space: Any
    action_space: Any
    until: float  # the simulated time at which an episode is cut
    possible_agents: Sequence[Any] | None = None
    discount_rate: float | None = None  # the default of --discount-rate
    np_random: np.random.Generator

    @abstractmethod
    def start(self, env: Any) -> None:
        """Build the model afresh on this new `simpy.Environment`, drawing from `np_random`."""

    def decide(self, observation: Any, agent: Any = None) -> Any:
        """An event whose value is the action: `action = yield self.decide(observation)`.

        If `observation` is a function, it is called once all else at this instant has happened.
        """
        if agent not in self._agents:
            raise ValueError(f"decide needs an agent among {self._agents}, not {agent!r}.")
        if agent in self._waiting and self._waiting[agent].callbacks:
            raise ValueError(
                f"Two processes wait on a decision of the agent {agent!r} at once. Give each its "
                "own name in possible_agents, or let them queue on a simpy.Resource."
            )
        self._observations[agent], self._waiting[agent] = observation, self._env.event()
        return self._waiting[agent]

    def pay(self, reward: float, agent: Any = None) -> None:
        """To that agent, or to every agent, at the present time."""
        for each in self._agents if agent is None else [agent]:
            self._payments.append((self.now, each, reward))

    def end(self) -> None:
        """End the episode at this instant."""
        self._ended = True

    @property
    def now(self) -> float:
        return self.until if self._is_cut else self._env.now

    def reset(self, *, seed: int | None = None) -> dict[Any, Any]:
        """Run a new model to its first decisions, and give their observations by agent."""
        try:
            import simpy
        except ImportError as error:
            raise InputError("SimPy is missing: pip install 'quickstudy[multiagent]'") from error
        if not 0 < getattr(self, "until", 0) < math.inf:
            raise InputError(f"{type(self).__name__} needs `until`, the time that ends an episode.")
        if seed is not None or not hasattr(self, "np_random"):
            self.np_random = np.random.default_rng(seed)
        self._env, self._agents = simpy.Environment(), list(self.possible_agents or [None])
        self._observations: dict[Any, Any] = {}
        self._waiting: dict[Any, Any] = {}
        self._payments: list[Payment] = []
        self._ended = self._is_cut = False
        self.start(self._env)
        return self._run()

    def step(self, actions: Mapping[Any, Any]) -> tuple[dict[Any, Any], list[Payment], bool, bool]:
        """The next observations, the payments since the last step, terminated and truncated."""
        waiting, self._waiting = self._waiting, {}
        for agent in self._agents:  # in a fixed order, whichever asked first
            if agent in waiting:
                waiting[agent].succeed(actions[agent])
        observations = self._run()
        if self._is_cut:  # for the value of what was cut off
            observations = self._observed(list(self._observations))
        payments, self._payments = self._payments, []
        return observations, payments, self._ended, self._is_cut

    def _run(self) -> dict[Any, Any]:
        env = self._env
        for _ in range(_MOST_EVENTS):
            if (upcoming := env.peek()) == env.now:
                env.step()
                continue
            # A process that was interrupted no longer waits for its decision.
            self._waiting = {k: event for k, event in self._waiting.items() if event.callbacks}
            self._ended = self._ended or (upcoming == math.inf and not self._waiting)
            self._is_cut = upcoming >= self.until and not (self._ended or self._waiting)
            if self._ended or self._is_cut:
                self._waiting = {}
                return {}
            if self._waiting:
                return self._observed(list(self._waiting))
            env.step()
        raise ValueError(
            f"{_MOST_EVENTS:,} events passed without a decision, at time {env.now}. Look for a "
            "process that loops without taking time."
        )

    def _observed(self, agents: list[Any]) -> dict[Any, Any]:
        given = ((agent, self._observations[agent]) for agent in self._agents if agent in agents)
        return {agent: each() if callable(each) else each for agent, each in given}
