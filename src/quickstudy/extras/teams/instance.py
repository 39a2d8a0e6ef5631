"""Step a PettingZoo, SimPy or timed environment as one environment with the team's vector."""

import math
from collections.abc import Iterable, Mapping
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
    """Tracks each agent's observation, `Signals` and `Account`, and packs them into the team's
    vector. It runs for every step of every agent, so it uses plain lists for speed."""

    def __init__(self, team: Team) -> None:
        self._team, self._rate = team, team.discount_rate or 0.0
        self._indices = _Indices({agent.name: index for index, agent in enumerate(team.agents)})
        self._flat_shapes = [vector_shape(agent.observation) for agent in team.agents]
        self._masks = [mask_span(agent.observation) for agent in team.agents]
        self._signals = [[0.0] * len(Signals._fields) for _ in team.agents]
        self.begin(afresh=True)

    def begin(self, afresh: bool) -> None:
        """Start an episode. Unless `afresh`, agents still see the previous one's last reward."""
        self.now, self._step_began, self._rows = 0.0, 0.0, 0
        self._obs = [np.zeros(agent.observation.size, np.float32) for agent in self._team.agents]
        self._decided_at = [0.0] * len(self._obs)
        self._accounts = [[0.0] * len(Account._fields) for _ in self._obs]
        self._signals = [[0, 1, 0, 0, 0, 0 if afresh else x[_REWARD], 0] for x in self._signals]

    def start_step(self, joint: np.ndarray) -> dict[Any, Any]:
        """Start a step, and return the acting agents' legal actions by name."""
        actions, team = {}, self._team
        self._rows, self._step_began = self._rows + 1, self.now
        for index, signals in enumerate(self._signals):
            self._accounts[index] = [0.0, 0.0, signals[_ACTS]]
            if signals[_ACTS]:
                actions[team.agents[index].name] = team.legal(index, joint)
                signals[:] = 0, 0, 1, 0, 0, 0, 0
                self._decided_at[index] = self.now
            elif signals[_TERMINATED] or signals[_TRUNCATED]:
                signals[: _TRUNCATED + 1] = 0, 1, 0, 0, 0
        return actions

    def pay(self, name: Any, reward: Any, time: float, earned: bool = True) -> None:
        index = self._indices[name]
        reward = reward if isinstance(reward, float) else float(np.asarray(reward).item())
        account, signals = self._accounts[index], self._signals[index]
        account[0] += reward
        account[1] += reward * math.exp(-self._rate * time)
        if signals[_OPEN] and earned:
            signals[_REWARD] += reward * math.exp(-self._rate * (time - self._decided_at[index]))

    def observe(self, name: Any, obs: Any, info: Any = None, *, acts: bool) -> None:
        index = self._indices[name]
        agent = self._team.agents[index]
        if agent.mask_in_info:
            mask = info.get("action_mask") if isinstance(info, Mapping) else None
            obs = {"observation": obs, "action_mask": flat_mask(agent.action, mask)}
        elif info and not self._masks[index] and isinstance(agent.action, Choices):
            _require_no_mask(name, info)
        is_flat = type(obs) is np.ndarray and obs.shape == self._flat_shapes[index]
        flat = obs if is_flat and obs.dtype == np.float32 else agent.observation.flatten(obs)
        self._obs[index] = flat.copy()
        self._signals[index][_ACTS] = acts
        if acts and (span := self._masks[index]):
            try:
                flat_mask(agent.action, flat[slice(*span)], must_allow=True)
            except SpaceMismatch as error:
                raise SpaceMismatch(f"{name} is to act, but {error}") from None

    def end(self, name: Any, terminated: bool) -> None:
        signals = self._signals[self._indices[name]]
        signals[_ACTS], signals[_TERMINATED], signals[_TRUNCATED] = 0, terminated, not terminated
        signals[_FIRST] = 1  # in turn-based play the agent may rejoin before the next step

    def vector(self) -> np.ndarray:
        for signals, decided_at in zip(self._signals, self._decided_at, strict=True):
            signals[_DURATION] = self.now - decided_at
        obs, seats = self._obs, self._signals
        if self._team.mode == "centralized":
            # Truncated agents appear only in the episode's last row, to bootstrap its value.
            shown = _ACTS if any(s[_ACTS] for s in seats) else _TRUNCATED
            present = [x if s[shown] else None for x, s in zip(obs, seats, strict=True)]
            obs, begins = [self._team.central_observation(present)], not self._rows
            duration = self.now - self._step_began
            seats = [[1, begins, not begins, 0, 0, self.team_reward(), duration]]
        numbers = np.fromiter(chain(*seats, *self._accounts), np.float32)
        return np.concatenate([*obs, numbers], dtype=np.float32)

    def team_reward(self) -> float:
        return sum(account[0] for account in self._accounts)


class _Indices(dict[Any, int]):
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
        kinds: dict[str, Any] = {"together": _Parallel, "turns": _Turns, "events": _Events}
        kind = _Timed if team.solo and team.timing == "together" else kinds[team.timing]
        self._driver = kind(host, self._ledger)

    @property
    def env(self) -> Any:
        return self._host.env

    def reset(self, seed: int | None) -> np.ndarray:
        self._ledger.begin(afresh=seed is not None)
        self._driver.begin(self._host.reset(seed))
        return self._ledger.vector()

    def step(self, joint: np.ndarray) -> tuple[Any, ...]:
        ending = self._driver.step(self._ledger.start_step(joint))
        return self._ledger.vector(), self._ledger.team_reward(), *ending


class _Driver:
    def __init__(self, host: Simulator, ledger: Ledger) -> None:
        self.host, self.ledger = host, ledger


class _Timed(_Driver):
    """A Gymnasium environment with `info["dt"]`. A step's reward counts from the step's start."""

    def begin(self, obs: Any) -> None:
        self.ledger.observe(None, obs, acts=True)

    def step(self, actions: Mapping[Any, Any]) -> Ending:
        obs, reward, terminated, truncated, info = self.host.step(actions[None])
        if "dt" not in (info or ()):
            raise InputError(
                '--discount-rate needs each step\'s duration in info["dt"], and the environment '
                "gave none. If its steps are all alike, use --gamma."
            )
        self.ledger.pay(None, reward, self.ledger.now)
        self.ledger.now += _duration([info])
        self.ledger.observe(None, obs, acts=not (terminated or truncated))
        return terminated, truncated, info


class _Parallel(_Driver):
    """PettingZoo's parallel interface."""

    def begin(self, observations: Mapping[Any, Any]) -> None:
        infos = self.host.reset_info
        for agent in self.host.env.agents:
            self.ledger.observe(agent, observations[agent], infos.get(agent), acts=True)

    def step(self, actions: Mapping[Any, Any]) -> Ending:
        env, ledger = self.host.env, self.ledger
        observations, rewards, terminations, truncations, infos = env.step(actions)
        for agent, reward in rewards.items():
            ledger.pay(agent, reward, ledger.now)
        ledger.now += _duration([infos] if "dt" in infos else infos.values())
        # Some environments leave the agents that have ended in their list.
        staying = [x for x in env.agents if not (terminations.get(x) or truncations.get(x))]
        for agent in staying:
            ledger.observe(agent, observations[agent], infos.get(agent), acts=True)
        for agent in actions.keys() - staying:
            if agent in observations:
                ledger.observe(agent, observations[agent], infos.get(agent), acts=False)
            ledger.end(agent, bool(terminations.get(agent) or not truncations.get(agent)))
        truncated = any(truncations.get(x) and not terminations.get(x) for x in actions)
        done = not staying
        return done and not truncated, done and truncated, _success(infos.values())


class _Turns(_Driver):
    """PettingZoo's turn-based interface. A move earns all that is paid until its agent's next."""

    def begin(self, _: None) -> None:
        self._to_next_turn()

    def step(self, actions: Mapping[Any, Any]) -> Ending:
        env, ledger = self.host.env, self.ledger
        for agent, action in actions.items():  # one mover, or none if the episode began empty
            env.step(action)
            for each, reward in env.rewards.items():
                ledger.pay(each, reward, ledger.now)
            ledger.now += _duration([env.infos.get(agent)])
        info, truncated = _success(env.infos.values()), any(env.truncations.values())
        done = not self._to_next_turn()
        return done and not truncated, done and truncated, info

    def _to_next_turn(self) -> bool:
        env, ledger, gone = self.host.env, self.ledger, set()
        while env.agents:
            agent = env.agent_selection
            ended = env.terminations[agent] or env.truncations[agent]
            ledger.observe(agent, env.observe(agent), env.infos.get(agent), acts=not ended)
            if not ended:
                return True
            if agent in gone:
                raise ValueError(f"{agent} has ended, so step(None) must take it out of agents.")
            gone.add(agent)
            ledger.end(agent, bool(env.terminations[agent]))
            env.step(None)
        return False


class _Events(_Driver):
    """A SimPy model. Rewards paid before the first decision count in the first step's return,
    but are not credited to that decision."""

    def begin(self, observations: Mapping[Any, Any]) -> None:
        self.ledger.now, self._early_payments = self.host.env.now, self.host.env._take_payments()
        for agent, obs in observations.items():
            self.ledger.observe(agent, obs, acts=True)

    def step(self, actions: Mapping[Any, Any]) -> Ending:
        env, ledger = self.host.env, self.ledger
        observations, payments, terminated, truncated = env.step(actions)
        while self._early_payments:
            time, agent, reward = self._early_payments.pop()
            ledger.pay(agent, reward, time, earned=False)
        for time, agent, reward in payments:
            ledger.pay(agent, reward, time)
        ledger.now = env.now
        for agent, obs in observations.items():
            ledger.observe(agent, obs, acts=not (terminated or truncated))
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
