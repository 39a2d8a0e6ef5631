"""Who decides, what they see, and what each decision has earned. It gives a team's vector."""

import math
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.masks import flat_mask
from quickstudy.core.spaces import Choices, SpaceMismatch, mask_span, vector_shape
from quickstudy.core.teams import Account, Signals, Team

_ACTS, _FIRST, _OPEN, _TERMINATED, _TRUNCATED, _REWARD, _DURATION = range(len(Signals._fields))


class Ledger:
    """It runs for every step of every agent, so it keeps plain lists."""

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
            # Those who were cut off show only at the end, for the value of what would follow.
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
