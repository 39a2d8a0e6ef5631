"""The adapter with which a SimPy model asks for decisions and pays rewards."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, import_extra

_MOST_EVENTS = 5_000_000  # between two decisions

Payment = tuple[float, Any, float]  # the time, the agent and the reward


class _Waiters(list[Any]):
    """An event's callbacks, which tell an interrupted wait from a missing `yield`."""

    ever_waited = False

    def append(self, callback: Any) -> None:
        self.ever_waited = True
        super().append(callback)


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
    _decides_at_events = True  # lets `timing_of` recognize a SimPyEnv
    # Private names are mangled, because a model may well have a `_waiting` or a `_run`.

    @abstractmethod
    def start(self, env: Any) -> None:
        """Build the model afresh on this new `simpy.Environment`, drawing from `np_random`."""

    def decide(self, observation: Any, agent: Any = None) -> Any:
        """An event whose value is the action: `action = yield self.decide(observation)`.

        If `observation` is a function, it is called once all else at this instant has happened.
        It is called again if `until` cuts the episode before that agent's next decision.
        """
        if agent not in self.__agents:
            raise ValueError(f"decide needs an agent among {self.__agents}, not {agent!r}.")
        if agent in self.__waiting and self.__waiting[agent].callbacks:
            raise ValueError(
                f"Two processes wait on a decision of the agent {agent!r} at once. Give each its "
                "own name in possible_agents, or let them queue on a simpy.Resource."
            )
        event = self.__env.event()
        event.callbacks = _Waiters()
        self.__observations[agent], self.__waiting[agent] = observation, event
        return event

    def pay(self, reward: float, agent: Any = None) -> None:
        """Reward `agent`, or every agent, at the present time."""
        for each in self.__agents if agent is None else [agent]:
            self.__payments.append((self.now, each, reward))

    def end(self) -> None:
        """End the episode at this instant."""
        self.__ended = True

    @property
    def now(self) -> float:
        return self.until if self.__is_cut else self.__env.now

    def reset(self, *, seed: int | None = None) -> dict[Any, Any]:
        """Run a new model to its first decisions, and give their observations by agent."""
        simpy = import_extra("simpy", "multiagent", "SimPy is missing")
        if not 0 < getattr(self, "until", 0) < math.inf:
            raise InputError(f"{type(self).__name__} needs `until`, the time that ends an episode.")
        if seed is not None or not hasattr(self, "np_random"):
            self.np_random = np.random.default_rng(seed)
        self.__env, self.__agents = simpy.Environment(), list(self.possible_agents or [None])
        self.__observations: dict[Any, Any] = {}
        self.__waiting: dict[Any, Any] = {}
        self.__payments: list[Payment] = []
        self.__ended = self.__is_cut = False
        self.start(self.__env)
        return self.__run()

    def step(self, actions: Mapping[Any, Any]) -> tuple[dict[Any, Any], list[Payment], bool, bool]:
        """The next observations, the payments since the last step, terminated and truncated."""
        waiting, self.__waiting = self.__waiting, {}
        for agent in self.__agents:  # in a fixed order, whichever asked first
            if agent in waiting:
                waiting[agent].succeed(actions[agent])
        observations = self.__run()
        if self.__is_cut:  # so that the truncated episode's value can be bootstrapped
            observations = self.__observed(list(self.__observations))
        return observations, self._take_payments(), self.__ended, self.__is_cut

    def _take_payments(self) -> list[Payment]:
        payments, self.__payments = self.__payments, []
        return payments

    def __run(self) -> dict[Any, Any]:
        env = self.__env
        for _ in range(_MOST_EVENTS):
            if (upcoming := env.peek()) == env.now:
                env.step()
                continue
            if self.__waiting:
                self.__drop_abandoned()
            self.__ended = self.__ended or (upcoming == math.inf and not self.__waiting)
            self.__is_cut = upcoming >= self.until and not (self.__ended or self.__waiting)
            if self.__ended or self.__is_cut:
                self.__waiting = {}
                return {}
            if self.__waiting:
                return self.__observed(list(self.__waiting))
            env.step()
        raise ValueError(
            f"{_MOST_EVENTS:,} events passed without a decision, at time {env.now}. Look for a "
            "process that loops without taking time."
        )

    def __drop_abandoned(self) -> None:
        """A process that was interrupted no longer waits for its decision."""
        for agent, event in list(self.__waiting.items()):
            if not event.callbacks.ever_waited:
                raise InputError(
                    f"{type(self).__name__} called decide at time {self.now:g}, and no process "
                    "waited for the answer. Write `action = yield self.decide(...)`."
                )
            if not event.callbacks:
                del self.__waiting[agent]

    def __observed(self, agents: list[Any]) -> dict[Any, Any]:
        given = ((agent, self.__observations[agent]) for agent in self.__agents if agent in agents)
        return {agent: each() if callable(each) else each for agent, each in given}
