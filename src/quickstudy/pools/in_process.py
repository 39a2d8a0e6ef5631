"""The pool that steps its environments in the caller's process."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from quickstudy.core import activity, watchdog
from quickstudy.pools.bank import Bank, BankSettings, Job
from quickstudy.pools.records import copy_records, record_dtype


class _TimedCurrent(list[int]):
    """A bank writes here before each step, reset and build, so a long row can stop in time."""

    def __setitem__(self, index: Any, env_id: Any) -> None:
        activity.advance()
        watchdog.own_page().place[0] = env_id
        super().__setitem__(index, env_id)


class InProcessPool:
    """Has the interface of `WorkerPool`, and is ready as soon as a call returns."""

    def __init__(self, settings: BankSettings) -> None:
        current = _TimedCurrent([0]) if activity.has_deadline() else watchdog.own_page().place
        self._bank = Bank(settings, current)
        self._dtype = record_dtype(settings.spec, settings.info_shapes)
        self._watched = watchdog.Watched(settings.name, place=self._bank.place)

    def reset(self, jobs: Sequence[Job | None], quota: int | None) -> None:
        self._records = np.zeros(len(jobs), self._dtype)
        with self._watched:
            self._bank.reset(self._records, jobs, quota)

    def step(self, actions: np.ndarray) -> None:
        self._records["action"] = actions
        with self._watched:
            self._bank.step()

    def result(self) -> np.ndarray:
        return copy_records(self._records)

    def close(self) -> None:
        self._bank.close()
