"""Seeded episodes of random actions on one instance, whatever the back end.

They give the worst reward that a failure is charged, a simulator's fingerprint, and the signs that
a study looks for. They need no sampler, so on the host they need no JAX either.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from typing import Any, NamedTuple

import numpy as np

from quickstudy.core.episodes import one_number, success_flag
from quickstudy.core.errors import InputError, raised_by_user_code
from quickstudy.core.family import Family
from quickstudy.core.masks import flag_span
from quickstudy.core.randomness import seeded_globals
from quickstudy.core.spaces import Box
from quickstudy.core.tasks import Task
from quickstudy.core.teams import Member
from quickstudy.core.types import FAILED, NO_SUCCESS_FLAG
from quickstudy.core.watchdog import Watched

Pulse = Callable[[Task, int], None]

_HOLDS = (1, 10, 1, 100)  # steps for which an action is held, since held ones go farther astray
_EPISODES, _SECONDS, _FEWEST_STEPS = 16, 2.0, 3


class Trial(NamedTuple):
    seed: int | None  # of the reset
    actions: int = 0  # their seed
    hold: int = 1  # steps for which each is held
    level: float | None = None  # at which all actions stay instead, from -1 to 1
    moved: tuple[int, ...] = ()  # columns of the action that depart from all that
    to: float | None = None  # their level; by default half the range away from the usual one


class Script:
    """A trial's actions. Masks do not change what it draws, so two episodes stay comparable."""

    def __init__(self, family: Family, trial: Trial) -> None:
        team, self._space = family.team, family.spaces[1]
        self._trial, self._rng, self._steps = trial, np.random.default_rng(trial.actions), 0
        seats = [Member(None, *family.spaces)] if team is None else team.seats
        # Of each discrete column: its choices, and where their flags are in the observation.
        self._choices: dict[int, tuple[int, int | None]] = {}
        column = 0
        for seat, start in zip(seats, [0] if team is None else team.starts, strict=False):
            if not isinstance(seat.action, Box):
                span, counts = flag_span(seat.observation, seat.action), seat.action.counts
                for part, count in enumerate(counts):
                    flags = None if span is None else start + span[0] + sum(counts[:part])
                    self._choices[column + part] = count, flags
            column += seat.action_width

    def act(self, obs: np.ndarray, first: bool = False) -> np.ndarray:
        """From a flat observation to an action as a policy gives it."""
        trial, (shape, dtype) = self._trial, self._space.policy_action
        if self._steps % trial.hold == 0:
            drawn = self._rng.uniform(-1, 1, shape)
            self._levels = levels = drawn if trial.level is None else np.full(shape, trial.level)
            for column in trial.moved:
                levels[column] = levels[column] % 2 - 1 if trial.to is None else trial.to
        self._steps += 1
        action = self._levels.copy()
        for column, (count, flags) in self._choices.items():
            allowed = () if flags is None else np.flatnonzero(obs[flags : flags + count])
            choices: Any = allowed if len(allowed) else range(count)
            place = int((action[column] + 1) / 2 * len(choices))
            action[column] = choices[min(place, len(choices) - 1)]
        return action.astype(dtype)

    def legal(self, obs: np.ndarray) -> Any:
        return self._space.legal(self.act(obs)[None])[0]

    def observe(self, reward: float, done: bool) -> None:
        """A sampler's players have this method."""


class Played(NamedTuple):
    obs: np.ndarray  # [steps + 1, size]
    rewards: np.ndarray  # [steps]
    terminated: bool
    reports_success: bool
    error: BaseException | None  # that cut it short
    truncated: bool  # by the simulator, and not for want of time

    def is_whole(self, horizon: int) -> bool:
        return self.terminated or self.truncated or len(self.rewards) == horizon


class _Step(NamedTuple):
    obs: np.ndarray
    reward: float
    terminated: bool
    truncated: bool
    reports_success: bool


def usual_trials(family: Family) -> list[tuple[Task, int]]:
    tasks = family.sample(np.random.default_rng(0), _EPISODES, "train")
    return [(task, seed) for seed, task in enumerate(tasks)]


def random_episodes(
    family: Family,
    trials: Iterable[tuple[Task, int]],
    seconds: float = _SECONDS,
    steps: float = math.inf,
    pulse: Pulse = lambda task, step: None,
    other_actions: bool = False,
) -> list[Played]:
    """One for each task and seed, until `seconds` or `steps` are spent in all.

    A seed sets the start and the actions. A failing step only ends its episode: a run that meets
    the failure reports it better.
    """
    plant: Any = (_Single if family.backend in ("host", "compiled") else _Batch)(family)
    found, deadline = list[Played](), time.monotonic() + seconds
    with closing(plant):
        for task, seed in trials:
            rows, error = list[_Step](), None
            trial = Trial(seed, seed + _EPISODES * other_actions, _HOLDS[seed % len(_HOLDS)])
            with seeded_globals(seed):
                try:
                    for row in _episode(family, plant, task, trial, pulse):
                        rows.append(row)
                        steps -= 1
                        if len(rows) > _FEWEST_STEPS and (time.monotonic() > deadline or steps < 0):
                            break
                except _Failed as failed:
                    error = failed.__cause__
                    with suppress(Exception):
                        plant.close()  # its solver may be left in any state
            if rows:
                obs, rewards = np.array([x.obs for x in rows]), np.array([x.reward for x in rows])
                reports = any(row.reports_success for row in rows)
                terminated, truncated = bool(rows[-1].terminated), bool(rows[-1].truncated)
                found.append(Played(obs, rewards[1:], terminated, reports, error, truncated))
            if time.monotonic() > deadline or steps < 0:
                break
    return found


def worst_reward(family: Family, pulse: Pulse = lambda task, step: None) -> float:
    """Of a step in random episodes, or 0 if that is lower.

    The reward of a step that terminates may hold a penalty that is paid once, and those before a
    failure are often absurd already. Such rewards count only if there are no others.
    """
    episodes = random_episodes(family, usual_trials(family), pulse=pulse)
    usual = [x.rewards[: len(x.rewards) - x.terminated] for x in episodes if x.error is None]
    for choice in (usual, [each.rewards for each in episodes]):
        if (rewards := np.concatenate([[], *choice])).size:
            return min(float(rewards.min()), 0.0)
    if episodes and (error := episodes[-1].error):
        raise raised_by_user_code(f"{family.name} failed at the first step of every episode", error)
    return 0.0


class _Failed(Exception):
    """Its cause is the simulator's own error."""


def _episode(family: Family, plant: Any, task: Task, trial: Trial, pulse: Pulse) -> Iterator[_Step]:
    script = Script(family, trial)
    watched, row = Watched(f"{family.name}, in a trial episode,"), None
    for step in range(family.spec.horizon + 1):
        pulse(task, step)
        try:
            with watched, np.errstate(over="ignore"):
                if row is None:
                    row = _Step(plant.reset(task, trial.seed), 0.0, False, False, False)
                else:
                    row = plant.step(script.act(row.obs))
                if not np.isfinite(np.float32(row.reward)) or not np.isfinite(row.obs).all():
                    raise FloatingPointError("step gave NaN or infinity")
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise _Failed from error
        yield row
        if row.terminated or row.truncated:
            return


class _Single:
    def __init__(self, family: Family) -> None:
        self._family = family
        self._instance: Any = None

    def reset(self, task: Task, seed: int) -> np.ndarray:
        if self._instance is None:
            self._instance = self._family.open(task)
        else:
            self._instance.assign(task)
        return self._family.spaces[0].flatten(self._instance.reset(seed)).copy()

    def step(self, action: np.ndarray) -> _Step:
        observation, space = self._family.spaces
        obs, reward, terminated, truncated, info = self._instance.step(space.legal(action[None])[0])
        if info is FAILED:
            raise self._instance.error
        reward = one_number(reward, self._family.name)
        reports = success_flag(info) is not None
        return _Step(observation.flatten(obs).copy(), reward, terminated, truncated, reports)

    def close(self) -> None:
        instance, self._instance = self._instance, None
        if instance is not None:
            instance.close()


class _Batch:
    def __init__(self, family: Family) -> None:
        self._space, self._batch = family.spaces[1], family.open_batch(1, 1)
        self._lanes = np.arange(1)

    def reset(self, task: Task, seed: int) -> np.ndarray:
        self._batch.assign([task])
        return np.array(self._batch.reset(self._lanes, np.array([seed], np.uint64))[0])

    def step(self, action: np.ndarray) -> _Step:
        self._batch.advance(self._lanes, self._space.legal(action[None]))
        obs, reward, terminated, diverged, truncated, success = self._batch.outcome()
        if diverged[0]:
            raise FloatingPointError("the simulation diverged")
        flags = (terminated, truncated, np.not_equal(success, NO_SUCCESS_FLAG))
        return _Step(np.array(obs[0]), float(reward[0]), *(bool(np.any(x)) for x in flags))

    def close(self) -> None:
        """A batch closes when it is dropped."""
