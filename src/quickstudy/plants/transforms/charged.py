"""`--on-end failure`: an episode that terminates without success pays for the steps it had left.

Where rewards are costs, ending early would otherwise pay. Each step that is left costs the worst
reward seen: in random episodes before the run, or earlier in this episode.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quickstudy.core.episodes import charge, one_number, success_flag
from quickstudy.core.errors import InputError
from quickstudy.core.family import Family
from quickstudy.core.protocols import Dynamics, Instance, Simulations
from quickstudy.core.tasks import Task
from quickstudy.core.types import FAILED, BatchStep, Spec
from quickstudy.plants.recording import worst_reward
from quickstudy.plants.transforms.wrapped import Wrapped


class Charged(Wrapped):
    def __init__(self, inner: Family) -> None:
        super().__init__(inner)
        if inner.team is not None:
            raise InputError("--on-end failure is for one agent, with no --discount-rate.")
        # A host simulator's is among its traits, which a child process may find.
        self._worst = None if inner.backend == "host" else worst_reward(inner)
        if inner.backend == "compiled":
            self.dynamics = _Dynamics(inner.dynamics, self.spec, self.worst_reward())

    def worst_reward(self) -> float:
        return self.inner.worst_reward() if self._worst is None else self._worst

    def open(self, task: Task) -> Instance:
        return _Instance(self.inner.open(task), self)

    def open_batch(self, num_envs: int, threads: int) -> Simulations:
        return _Simulations(self.inner.open_batch(num_envs, threads), num_envs, self)


class _Instance:
    def __init__(self, inner: Instance, family: Family) -> None:
        self._inner, self._family = inner, family
        self.step: Any = self._step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def reset(self, seed: int | None) -> Any:
        self._left, self._worst = self._family.spec.horizon, self._family.worst_reward()
        return self._inner.reset(seed)

    def _step(self, action: Any) -> tuple[Any, ...]:
        obs, reward, terminated, truncated, info = self._inner.step(action)
        reward = reward if isinstance(reward, float) else one_number(reward, self._family.name)
        self._left -= 1
        # --on-failure has already charged a step that FAILED.
        if terminated and info is not FAILED and not success_flag(info):
            return obs, reward + charge(self._worst, self._left), terminated, truncated, info
        self._worst = min(self._worst, reward)
        return obs, reward, terminated, truncated, info


class _Simulations:
    def __init__(self, inner: Simulations, num_envs: int, family: Family) -> None:
        self._inner, self._horizon, self._known = inner, family.spec.horizon, family.worst_reward()
        # A vector environment in this mode resets a lane by itself, in a row of its own.
        self._spends_a_row = getattr(family.plain, "autoreset", None) == "NextStep"
        self._left, self._worst = np.zeros(num_envs, np.int64), np.zeros(num_envs)
        self.state = [*inner.state, self._left, self._worst]

    def assign(self, tasks: Sequence[Task]) -> None:
        self._inner.assign(tasks)

    def reset(self, env_ids: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        self._left[env_ids], self._worst[env_ids] = self._horizon, self._known
        return self._inner.reset(env_ids, seeds)

    def advance(self, env_ids: np.ndarray, actions: np.ndarray) -> None:
        self._left[env_ids] -= 1
        self._inner.advance(env_ids, actions)

    def outcome(self) -> BatchStep:
        step = self._inner.outcome()
        terminated = step.terminated.astype(bool)
        fails = terminated & np.not_equal(step.success, 1)
        charges = np.where(fails, charge(self._worst, self._left), 0).astype(np.float32)
        np.fmin(self._worst, step.reward, out=self._worst)
        ended = terminated | step.truncated
        self._left[ended], self._worst[ended] = self._horizon + self._spends_a_row, self._known
        return step._replace(reward=step.reward + charges)


@dataclass(frozen=True)
class _Dynamics:
    inner: Dynamics
    spec: Spec
    worst: float

    def reset(self, task: Task, key: Any) -> Any:
        state, obs = self.inner.reset(task, key)
        return (state, np.int32(self.spec.horizon), np.float32(self.worst)), obs

    def step(self, task: Task, state: Any, action: Any, key: Any) -> Any:
        own, left, worst = state
        own, obs, reward, terminated, info = self.inner.step(task, own, action, key)
        xp = obs.__array_namespace__()  # JAX, which a worker that reads this file must not import
        reward = xp.asarray(reward, np.float32).reshape(())
        succeeds = xp.asarray(False if (flag := success_flag(info)) is None else flag, bool)
        charged = reward + xp.where(terminated & ~succeeds, charge(worst, left - 1, xp), 0)
        return (own, left - 1, xp.minimum(worst, reward)), obs, charged, terminated, info
