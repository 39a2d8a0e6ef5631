"""Seeded episodes of random actions on one instance, whatever the back end.

They give the worst reward that a failure is charged, a simulator's fingerprint, and the signs that
a study looks for. They need no sampler, so on the host they need no JAX either.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from quickstudy.core.errors import InputError, raised_by_user_code
from quickstudy.core.family import Family
from quickstudy.core.global_random import seeded_globals
from quickstudy.core.masks import best_allowed, flag_span
from quickstudy.core.rewards import one_number
from quickstudy.core.spaces import Box
from quickstudy.core.types import FAILED, NO_SUCCESS_FLAG, Task
from quickstudy.core.watchdog import Watched

Pulse = Callable[[Task, int], None]

_HOLDS = (1, 10, 1, 100)  # steps for which an action is held, since held ones go farther astray
_EPISODES, _SECONDS, _FEWEST_STEPS = 16, 2.0, 3


class Played(NamedTuple):
    obs: np.ndarray  # [steps + 1, size]
    rewards: np.ndarray  # [steps]
    terminated: bool
    reports_success: bool
    error: BaseException | None  # that cut it short


class _Step(NamedTuple):
    obs: np.ndarray
    reward: float
    terminated: bool
    truncated: bool
    reports_success: bool


def usual_trials(family: Family) -> list[tuple[Task, int]]:
    tasks = family.sample(np.random.default_rng(0), _EPISODES, "train")
    return list(zip(tasks, count(), strict=False))


def random_episodes(
    family: Family,
    trials: Iterable[tuple[Task, int]],
    seconds: float = _SECONDS,
    steps: float = math.inf,
    pulse: Pulse = lambda task, step: None,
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
            with seeded_globals(seed):
                try:
                    for row in _episode(family, plant, task, seed, pulse):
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
                found.append(Played(obs, rewards[1:], bool(rows[-1].terminated), reports, error))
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


def _episode(family: Family, plant: Any, task: Task, seed: int, pulse: Pulse) -> Iterator[_Step]:
    space, span = family.spaces[1], flag_span(*family.spaces)
    rng, hold = np.random.default_rng(seed), _HOLDS[seed % len(_HOLDS)]
    watched, row = Watched(f"{family.name}, in a trial episode,"), None
    for step in range(family.spec.horizon + 1):
        pulse(task, step)
        if step % hold == 1 % hold:
            draw = rng.random(space.size if isinstance(space, Box) else sum(space.counts))
        try:
            with watched, np.errstate(over="ignore"):
                if row is None:
                    row = _Step(plant.reset(task, seed), 0.0, False, False, False)
                elif isinstance(space, Box):
                    row = plant.step((2 * draw - 1).astype(np.float32))
                else:
                    flags = np.ones(len(draw)) if span is None else row.obs[slice(*span)]
                    row = plant.step(best_allowed(space, flags, draw))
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
        reports = bool(info) and info.get("success", info.get("is_success")) is not None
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
