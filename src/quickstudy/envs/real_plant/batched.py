"""A real plant's imperfections, around a batch of simulations."""

from collections.abc import Sequence

import numpy as np

from quickstudy.core.courses import LATER, conditions_at
from quickstudy.core.family import Family
from quickstudy.core.keyed_noise import keyed_bits, keyed_normal
from quickstudy.core.types import BatchStep, Task
from quickstudy.envs.real_plant.imperfections import Imperfections, for_simulator


class RealSimulations:
    def __init__(
        self, family: Family, imperfections: Imperfections, num_envs: int, threads: int
    ) -> None:
        self._recipe, self._inner = family.recipe, family.open_batch(num_envs, threads)
        self._imperfections, self._columns = imperfections, list(imperfections.columns)
        action = family.spaces[1]
        self._idle = action.legal(np.array([imperfections.idle], np.float32))[0]
        self._sent = np.zeros(
            (num_envs, imperfections.longest_delay + 1, *action.shape), action.dtype
        )
        self._steps, self._seeds = np.zeros(num_envs, np.int64), np.zeros(num_envs, np.uint64)
        self.state = [*self._inner.state, self._sent, self._steps, self._seeds]

    def assign(self, tasks: Sequence[Task]) -> None:
        noises, delays = zip(*map(self._imperfections.of_task, tasks), strict=True)
        self._noises = np.array([np.broadcast_to(x, len(self._columns)) for x in noises])
        self._tasks, self._delays = tasks, np.array(delays, int)
        self._legs: np.ndarray | None = None
        self._follow_courses()

    def reset(self, env_ids: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        self._sent[env_ids], self._steps[env_ids], self._seeds[env_ids] = self._idle, 0, seeds
        self._follow_courses()
        return self._sensed(self._inner.reset(env_ids, seeds))

    def advance(self, env_ids: np.ndarray, actions: np.ndarray) -> None:
        self._follow_courses()  # which has work only after `state` was written back
        self._sent[:, 1:] = self._sent[:, :-1]
        self._sent[:, 0] = actions
        self._steps[env_ids] += 1
        self._inner.advance(env_ids, self._sent[np.arange(len(actions)), self._delays])

    def outcome(self) -> BatchStep:
        result = self._inner.outcome()
        result = result._replace(obs=self._sensed(result.obs))
        self._follow_courses()
        return result

    def _follow_courses(self) -> None:
        course = self._tasks[0].get(LATER)
        legs = (
            self._steps // (1 if course["glides"] else course["steps"])
            if course
            else 0 * self._steps
        )
        if not np.array_equal(legs, self._legs):  # type: ignore[arg-type]
            self.conditions = [*map(conditions_at, self._tasks, self._steps.tolist())]
            self._inner.assign([for_simulator(each, self._recipe) for each in self.conditions])
            self._legs = legs

    def _sensed(self, obs: np.ndarray) -> np.ndarray:
        obs = obs.astype(float)
        draws = keyed_normal(keyed_bits(self._seeds, self._steps), len(self._columns))
        obs[:, self._columns] += self._noises * draws
        return obs
