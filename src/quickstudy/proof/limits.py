"""Count the scored episodes that break a `--limit`, and those that end in failure.

`held_out.detailed_evaluation` passes each scored episode to `EpisodeCounts`. docs/architecture.md
follows a limit from the flag to the report.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from quickstudy.core.episodes import rows_of_episode
from quickstudy.core.family import Family
from quickstudy.core.intervals import Estimate, upper_bound
from quickstudy.core.limits import Limit
from quickstudy.core.specifications import Specifications
from quickstudy.core.tasks import Task, at_start
from quickstudy.core.types import Rollout

_MOST_KEYS = 6


class EpisodeCounts:
    """Flags each scored episode, under a limit's text or as "ended", "tripped" or "truncated"."""

    def __init__(self, specifications: Specifications, family: Family) -> None:
        self._asked, self._family = specifications, family
        self._flags: dict[str, dict[int, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))

    def note(self, stage: int, rollout: Rollout, episode: int) -> None:
        """`episode` says which episode of each slot in the rollout belongs to this stage."""
        family, rows = self._family, rows_of_episode(rollout, episode)
        horizon, truncated = family.spec.horizon, rollout.truncated & ~rollout.terminated
        flags = {
            "ended": (rollout.terminated & rows).any(axis=-1),
            "tripped": fails(rollout.terminated, family, rollout, rows, horizon),
            "truncated": fails(truncated, family, rollout, rows, horizon),
        }
        for limit in self._asked.limits:
            flags[limit.text] = (rows & ~limit.holds(self._values(limit, rollout))).any(axis=-1)
        for name, flagged in flags.items():
            self._flags[name][stage].append(flagged)

    def share(self, name: str, stage: int) -> float:
        return float(np.concatenate(self._flags[name][stage]).mean())

    def estimate(self, name: str) -> Estimate:
        """The share over all stages, since a first episode must be safe too."""
        return Estimate.of_shares(np.hstack([*map(np.concatenate, self._flags[name].values())]))

    def bounds(self, stage: int) -> dict[str, float] | None:
        """Episodes of one task are not independent, so each task counts as one."""
        found = {}
        for limit in self._asked.soft_limits:
            flags = np.concatenate(self._flags[limit.text][stage])
            count = len(flags) if len(flags) > 1 else flags.size
            found[limit.text] = upper_bound(math.ceil(flags.mean() * count - 1e-9), count)
        return found or None

    def breached_at(self, tasks: Sequence[Task]) -> dict[str, str] | None:
        """The range of each key that is a number, over the tasks that break each limit."""
        found = {}
        for limit in self._asked.limits:
            flags = np.hstack([*map(np.concatenate, self._flags[limit.text].values())]).any(axis=1)
            broken = [at_start(tasks[n]) for n in np.flatnonzero(flags).tolist()]
            keys = [k for k, x in broken[0].items() if isinstance(x, float | int)] if broken else []
            ranges = ((key, [task[key] for task in broken]) for key in keys[:_MOST_KEYS])
            if words := ", ".join(f"{k} {_span(min(x), max(x))}" for k, x in ranges):
                found[limit.text] = words
        return found or None

    def _values(self, limit: Limit, rollout: Rollout) -> np.ndarray:
        if limit.source in ("obs", "info"):
            return limit.values(rollout.final_obs, rollout.info)
        legal = self._family.spaces[1].legal(rollout.action).reshape(rollout.action.shape)
        if limit.source == "action":
            return legal
        return np.abs(legal - np.roll(legal, 1, axis=-2)) * ~rollout.first[..., None]


def _span(low: float, high: float) -> str:
    return f"at {low:.4g}" if f"{low:.4g}" == f"{high:.4g}" else f"from {low:.4g} to {high:.4g}"


def fails(
    ends: np.ndarray, family: Family, rollout: Rollout, rows: np.ndarray, horizon: int
) -> np.ndarray:
    """Whether each episode hits one of `ends` early and without success, [tasks, slots]."""
    if family.recipe.on_end in ("success", "natural"):
        return np.zeros(rows.shape[:2], bool)
    return (ends & rows & (rollout.success != 1)).any(axis=-1) & (rows.sum(axis=-1) < horizon)
