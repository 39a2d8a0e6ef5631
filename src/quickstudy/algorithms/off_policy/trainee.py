"""Updates that run in a thread, while the caller collects steps and gathers the next samples."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from quickstudy.algorithms.off_policy.learning import Report, repeated
from quickstudy.core import activity
from quickstudy.traces import kept


class Trainee:
    """What each update is given never depends on timing. `executor` must have one thread."""

    def __init__(self, executor: Executor, update: Any, settings: Any, learner: Any) -> None:
        arrays, self._structure = jax.tree.flatten(learner)
        self._executor, self._updates = executor, _compiled(update, settings, self._structure)
        self._arrays: Future[list[Any]] = executor.submit(lambda: arrays)
        self.reports: list[Report] = []

    @property
    def latest(self) -> Callable[[], Any]:
        """Waits for the updates that have been asked for so far, and gives the learner."""
        arrays = self._arrays
        return lambda: jax.tree.unflatten(self._structure, arrays.result())

    def learn(self, shared: Any, gather: Callable[[], Any], block: int, count: int) -> None:
        """As `learning.learn`, but it returns before the last block has run."""
        for done in range(0, count, block):
            activity.advance()
            before, taken = self._arrays, np.int32(min(block, count - done))
            self._arrays = self._executor.submit(self._run, before, shared, gather(), taken)
            before.result()  # or else samples would pile up

    def _run(self, before: Future[list[Any]], shared: Any, samples: Any, taken: np.int32) -> Any:
        arrays, report = self._updates(before.result(), shared, samples, taken)
        self.reports.append({"updates": taken} | report)
        return arrays


@lru_cache(maxsize=16)
def _compiled(update: Any, settings: Any, structure: Any) -> Callable[..., Any]:
    """On a plain list, since a call may take one update, and modules are slow to take apart."""

    def updates(arrays: list[Any], *rest: Any) -> tuple[list[Any], Report]:
        learner, report = kept(repeated)(update, settings, structure.unflatten(arrays), *rest)
        return jax.tree.leaves(learner), report

    return jax.jit(updates)
