"""The pool whose environments are the lanes of a user's vector environment."""

import numpy as np

from quickstudy.core.errors import RunError
from quickstudy.core.family import Family
from quickstudy.core.keyed_noise import keyed_bits
from quickstudy.core.masks import flag_span
from quickstudy.core.tasks import describe_task
from quickstudy.core.types import NO_SUCCESS_FLAG, Step, Task
from quickstudy.pools.records import is_finite


class VectorPool:
    """A row of such a simulator may take under 100 µs, so each NumPy call here counts."""

    last: Step

    def __init__(self, family: Family, lanes: int) -> None:
        self._name, self._spec, self._batch = family.name, family.spec, family.open_batch(lanes, 1)
        self._spends_a_row = family.plain.autoreset == "NextStep"
        self._resets_alone = family.plain.autoreset == "Disabled"
        self._all, self._none = np.arange(lanes), np.zeros(lanes, bool)
        self._has_masks = flag_span(*family.spaces) is not None
        self._no_success = np.full(lanes, NO_SUCCESS_FLAG, np.int8)

    def assign(self, tasks: list[Task], seeds: np.ndarray) -> None:
        self._tasks, self._seeds, self._resets = tasks, seeds.astype(np.uint64), 0
        self._batch.assign(tasks)

    def begin(self, active: np.ndarray, rewards: np.ndarray) -> None:
        self._row, self._started_at = 0, np.zeros(len(active), int)
        self._first_due = self._spec.horizon  # no lane is at our limit before this row
        obs, none = self._reset(self._all), self._none
        self.last = Step(obs, obs, rewards, none, none, active, active, self._no_success, {})

    def step(self, actions: np.ndarray, goes_on: bool) -> Step:
        """In a row that the simulator spends on a lane's reset, that lane is not active."""
        self._row, was_active = self._row + 1, self.last.active
        acting = np.flatnonzero(was_active) if self._has_masks else self._all
        self._batch.advance(acting, self._spec.action.legal(actions.reshape(len(self._all), -1)))
        final_obs, reward, terminated, _, truncated, success = self._batch.outcome()
        self._require_finite(final_obs, "an observation")
        self._require_finite(reward, "a reward")
        ended = terminated | truncated
        starting = ~was_active if self._spends_a_row else ended
        if self._row >= self._first_due:
            self._first_due = int(self._started_at.min()) + self._spec.horizon
            is_due = (self._row - self._started_at >= self._spec.horizon) & was_active
            if (is_due & ~ended).any():  # at our limit, of which the simulator knows nothing
                is_due |= not self._resets_alone
                starting = ended = ended | is_due
            truncated = truncated | (is_due & ~terminated)

        if goes_on:
            starting = first = ended if np.count_nonzero(ended) == len(ended) else starting
            active = starting | ~ended
        else:
            first, active = self._none, was_active & ~ended
            # Or else it would refuse the next step.
            starting = ended & (self._resets_alone and active.any())
        obs, count = final_obs, np.count_nonzero(starting)
        if count:
            self._started_at[starting] = self._row
            if count == len(starting) or not self._spends_a_row:
                obs = np.where(starting[:, None], self._reset(np.flatnonzero(starting)), obs)
        success = success.astype(np.int8) if isinstance(success, np.ndarray) else self._no_success
        self.last = Step(obs, final_obs, reward, terminated, truncated, first, active, success, {})
        return self.last

    def _reset(self, lanes: np.ndarray) -> np.ndarray:
        self._resets += 1
        obs = self._batch.reset(lanes, keyed_bits(self._seeds[lanes], np.array([self._resets])))
        self._require_finite(obs, "an observation")
        return obs

    def _require_finite(self, values: np.ndarray, what: str) -> None:
        if not is_finite(values):
            lane = np.argwhere(~np.isfinite(values))[0, 0]
            place = f"at step {self._row - self._started_at[lane]} on"
            raise RunError(
                f"{self._name} {place} {describe_task(self._tasks[lane])} gave {what} with NaN or "
                "infinity."
            )
