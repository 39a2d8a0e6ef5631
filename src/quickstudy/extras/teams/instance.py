"""One live team behind the interface of a single environment, for each way that agents decide."""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any

import numpy as np

from quickstudy.core.episodes import success_flag
from quickstudy.core.errors import InputError
from quickstudy.core.masks import flat_mask
from quickstudy.core.spaces import Choices, SpaceMismatch, mask_span, vector_shape
from quickstudy.core.teams import Account, Signals, Team
from quickstudy.extras.teams.description import Simulator

_ACTS, _FIRST, _OPEN, _TERMINATED, _TRUNCATED, _REWARD, _DURATION = range(len(Signals._fields))

Ending = tuple[bool, bool, dict[str, Any]]  # terminated, truncated and the info


class Ledger:
    """Who decides, what they see, and what each decision has earned, as the team's vector.
    It runs for every step of every agent, so it keeps plain lists."""

    def __init__(self, team: Team) -> None:
        self._team, self._rate = team, team.discount_rate or 0.0
        self._places = _Places({agent.name: place for place, agent in enumerate(team.agents)})
        self._flat_shapes = [vector_shape(agent.observation) for agent in team.agents]
        self._masks = [mask_span(agent.observation) for agent in team.agents]
        self._signals = [[0.0] * len(Signals._fields) for _ in team.agents]
        self.begin(afresh=True)

    def begin(self, afresh: bool) -> None:
        """Unless it begins `afresh`, an agent is still told its last episode's last reward."""
        self.now, self._step_began, self._rows = 0.0, 0.0, 0
        self.seen = [np.zeros(agent.observation.size, np.float32) for agent in self._team.agents]
        self._decided_at = [0.0] * len(self.seen)
        self._accounts = [[0.0] * len(Account._fields) for _ in self.seen]
        self._signals = [[0, 1, 0, 0, 0, 0 if afresh else x[_REWARD], 0] for x in self._signals]

    def take(self, joint: np.ndarray) -> dict[Any, Any]:
        """Begin a step. Gives the legal actions of those who decide, by their names."""
        actions, team = {}, self._team
        self._rows, self._step_began = self._rows + 1, self.now
        for place, signals in enumerate(self._signals):
            self._accounts[place] = [0.0, 0.0, signals[_ACTS]]
            if signals[_ACTS]:
                actions[team.agents[place].name] = team.legal(place, joint)
                signals[:] = 0, 0, 1, 0, 0, 0, 0
                self._decided_at[place] = self.now
            elif signals[_TERMINATED] or signals[_TRUNCATED]:
                signals[: _TRUNCATED + 1] = 0, 1, 0, 0, 0
        return actions

    def pay(self, name: Any, reward: Any, time: float, earned: bool = True) -> None:
        place = self._places[name]
        reward = reward if isinstance(reward, float) else float(np.asarray(reward).item())
        account, signals = self._accounts[place], self._signals[place]
        account[0] += reward
        account[1] += reward * math.exp(-self._rate * time)
        if signals[_OPEN] and earned:
            signals[_REWARD] += reward * math.exp(-self._rate * (time - self._decided_at[place]))

    def show(self, name: Any, obs: Any, info: Any = None, *, acts: bool) -> None:
        place = self._places[name]
        agent = self._team.agents[place]
        if agent.mask_in_info:
            mask = info.get("action_mask") if isinstance(info, Mapping) else None
            obs = {"observation": obs, "action_mask": flat_mask(agent.action, mask)}
        elif info and not self._masks[place] and isinstance(agent.action, Choices):
            _require_no_mask(name, info)
        is_flat = type(obs) is np.ndarray and obs.shape == self._flat_shapes[place]
        flat = obs if is_flat and obs.dtype == np.float32 else agent.observation.flatten(obs)
        self.seen[place] = flat.copy()
        self._signals[place][_ACTS] = acts
        if acts and (span := self._masks[place]):
            try:
                flat_mask(agent.action, flat[slice(*span)], must_allow=True)
            except SpaceMismatch as error:
                raise SpaceMismatch(f"{name} is to act, but {error}") from None

    def end(self, name: Any, terminated: bool) -> None:
        signals = self._signals[self._places[name]]
        signals[_ACTS], signals[_TERMINATED], signals[_TRUNCATED] = 0, terminated, not terminated
        signals[_FIRST] = 1  # in turn-based play it may be back before the next step

    def vector(self) -> np.ndarray:
        for signals, decided_at in zip(self._signals, self._decided_at, strict=True):
            signals[_DURATION] = self.now - decided_at
        seen, seats = self.seen, self._signals
        if self._team.mode == "centralized":
            # Truncated agents are shown only in the last row, so that their value is bootstrapped.
            shown = _ACTS if any(s[_ACTS] for s in seats) else _TRUNCATED
            present = [x if s[shown] else None for x, s in zip(seen, seats, strict=True)]
            seen, begins = [self._team.central_observation(present)], not self._rows
            duration = self.now - self._step_began
            seats = [[1, begins, not begins, 0, 0, self.team_reward(), duration]]
        numbers = np.fromiter(chain(*seats, *self._accounts), np.float32)
        return np.concatenate([*seen, numbers], dtype=np.float32)

    def team_reward(self) -> float:
        return sum(account[0] for account in self._accounts)


class _Places(dict[Any, int]):
    def __missing__(self, name: Any) -> int:
        raise ValueError(f"The agent {name!r} is not among the possible_agents.")


def _require_no_mask(name: Any, info: Any) -> None:
    if isinstance(info, Mapping) and "action_mask" in info:
        raise InputError(
            f"{name}'s info has an action_mask now, but no agent's had one after reset. Give it "
            "there too, even if it allows every action."
        )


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
    reported = (success_flag(info) for info in infos if info and isinstance(info, Mapping))
    flags = [flag for flag in reported if flag is not None]
    return {"success": all(flags)} if flags else {}
