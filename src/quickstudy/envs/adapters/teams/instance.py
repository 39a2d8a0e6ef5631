"""One live team behind the interface of a single environment, for each way that agents decide."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.teams import Team
from quickstudy.envs.adapters.teams.ledger import Ledger
from quickstudy.envs.adapters.teams.simulator import Simulator

Ending = tuple[bool, bool, dict[str, Any]]  # terminated, truncated and the info


class TeamInstance:
    def __init__(self, host: Simulator, team: Team) -> None:
        self._host, self._team, self._ledger = host, team, Ledger(team)
        self.assign, self.close, self.seed = host.assign, host.close, host.seed
        kinds: dict[str, Any] = {"together": _Together, "turns": _Turns, "events": _Events}
        kind = _Timed if team.solo and team.timing == "together" else kinds[team.timing]
        self._driver = kind(host, self._ledger)
        self.step: Callable[[Any], Any] = self._step

    @property
    def env(self) -> Any:
        return self._host.env

    def reset(self, seed: int | None) -> np.ndarray:
        self._ledger.begin(afresh=seed is not None)
        self._driver.begin(self._host.reset(seed))
        return self._ledger.vector()

    def _step(self, joint: np.ndarray) -> tuple[Any, ...]:
        ending = self._driver.step(self._ledger.take(joint))
        return self._ledger.vector(), self._ledger.team_reward(), *ending


class _Driver:
    def __init__(self, host: Simulator, ledger: Ledger) -> None:
        self.host, self.ledger = host, ledger


class _Timed(_Driver):
    """A Gymnasium environment with `info["dt"]`. A step's reward counts from the step's start."""

    def begin(self, obs: Any) -> None:
        self.ledger.show(None, obs, acts=True)

    def step(self, actions: Mapping[Any, Any]) -> Ending:
        obs, reward, terminated, truncated, info = self.host.step(actions[None])
        if "dt" not in (info or ()):
            raise InputError(
                '--discount-rate needs each step\'s duration in info["dt"], and the environment '
                "gave none. If its steps are all alike, use --gamma."
            )
        self.ledger.pay(None, reward, self.ledger.now)
        self.ledger.now += _duration([info])
        self.ledger.show(None, obs, acts=not (terminated or truncated))
        return terminated, truncated, info


class _Together(_Driver):
    """PettingZoo's parallel interface."""

    def begin(self, observations: Mapping[Any, Any]) -> None:
        infos = self.host.reset_info
        for agent in self.host.env.agents:
            self.ledger.show(agent, observations[agent], infos.get(agent), acts=True)

    def step(self, actions: Mapping[Any, Any]) -> Ending:
        env, ledger = self.host.env, self.ledger
        observations, rewards, terminations, truncations, infos = env.step(actions)
        for agent, reward in rewards.items():
            ledger.pay(agent, reward, ledger.now)
        ledger.now += _duration([infos] if "dt" in infos else infos.values())
        # Some environments leave the agents that have ended in their list.
        staying = [x for x in env.agents if not (terminations.get(x) or truncations.get(x))]
        for agent in staying:
            ledger.show(agent, observations[agent], infos.get(agent), acts=True)
        for agent in actions.keys() - staying:
            if agent in observations:
                ledger.show(agent, observations[agent], infos.get(agent), acts=False)
            ledger.end(agent, bool(terminations.get(agent) or not truncations.get(agent)))
        cut = not staying and any(truncations.get(x) and not terminations.get(x) for x in actions)
        return not staying and not cut, cut, _success(infos.values())


class _Turns(_Driver):
    """PettingZoo's turn-based interface. A move earns all that is paid until its agent's next."""

    def begin(self, _: None) -> None:
        self._to_next_turn()

    def step(self, actions: Mapping[Any, Any]) -> Ending:
        env, ledger = self.host.env, self.ledger
        for agent, action in actions.items():  # one, unless the episode began with none
            env.step(action)
            for each, reward in env.rewards.items():
                ledger.pay(each, reward, ledger.now)
            ledger.now += _duration([env.infos.get(agent)])
        info, cut = _success(env.infos.values()), any(env.truncations.values())
        over = not self._to_next_turn()
        return over and not cut, over and cut, info

    def _to_next_turn(self) -> bool:
        env, ledger, gone = self.host.env, self.ledger, set()
        while env.agents:
            agent = env.agent_selection
            ended = env.terminations[agent] or env.truncations[agent]
            ledger.show(agent, env.observe(agent), env.infos.get(agent), acts=not ended)
            if not ended:
                return True
            if agent in gone:
                raise ValueError(f"{agent} has ended, so step(None) must take it out of agents.")
            gone.add(agent)
            ledger.end(agent, bool(env.terminations[agent]))
            env.step(None)
        return False


class _Events(_Driver):
    """A SimPy model. What is paid before its first decision is reported with the first step, but
    that decision has not earned it."""

    def begin(self, observations: Mapping[Any, Any]) -> None:
        self.ledger.now, self._early = self.host.env.now, self.host.env._take_payments()
        for agent, obs in observations.items():
            self.ledger.show(agent, obs, acts=True)

    def step(self, actions: Mapping[Any, Any]) -> Ending:
        env, ledger = self.host.env, self.ledger
        observations, payments, terminated, truncated = env.step(actions)
        while self._early:
            time, agent, reward = self._early.pop()
            ledger.pay(agent, reward, time, earned=False)
        for time, agent, reward in payments:
            ledger.pay(agent, reward, time)
        ledger.now = env.now
        for agent, obs in observations.items():
            ledger.show(agent, obs, acts=not (terminated or truncated))
        return terminated, truncated, {}


def _duration(infos: Iterable[Any]) -> float:
    for info in infos:
        if info and isinstance(info, Mapping) and "dt" in info:
            if not 0 <= (duration := float(info["dt"])) < math.inf:
                raise ValueError(f'info["dt"] must be finite and not negative, but is {duration}.')
            return duration
    return 1.0


def _success(infos: Iterable[Any]) -> dict[str, Any]:
    flags = [
        info[key]
        for info in infos
        if info and isinstance(info, Mapping)
        for key in ("success", "is_success")
        if key in info
    ]
    return {"success": all(flags)} if flags else {}
