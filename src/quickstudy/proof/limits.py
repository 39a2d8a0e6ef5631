"""Count the scored episodes that break a `--limit`, and those that end in failure.

`held_out.detailed_evaluation` passes each scored episode to `EpisodeCounts`. docs/architecture.md
follows a limit from the flag to the report.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from quickstudy.core.episodes import rows_of_episode
from quickstudy.core.errors import InputError
from quickstudy.core.family import Family
from quickstudy.core.intervals import Estimate
from quickstudy.core.limits import Limit
from quickstudy.core.types import Rollout
from quickstudy.plants.info_fields import always_there, info_shapes


class EpisodeCounts:
    """Flags each scored episode, under a limit's text or as "ended", "tripped" or "truncated".

    The constructor refuses a limit on an index or a field that the family lacks.
    """

    def __init__(self, texts: Sequence[str], family: Family) -> None:
        self._limits, self._family = {text: Limit.parse(text) for text in texts}, family
        self._flags: dict[str, dict[int, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
        self.info = info_shapes(family, [x.field for x in self._limits.values() if x.field])
        sizes = {"obs": family.spaces[0].size, "action": family.spaces[1].policy_action[0][0]}
        for text, limit in self._limits.items():
            size = math.prod(self.info[limit.field]) if limit.field else sizes[limit.source]
            if (limit.entry or 0) >= size:
                raise InputError(f"--limit {text!r} needs an index from 0 to {size - 1}.")
            # A step that lacks the field records a zero, which must not count as a breach.
            zeros = np.zeros(size)
            if limit.field and not limit.holds(zeros) and not always_there(family, limit.field):
                raise InputError(
                    f"--limit {text!r} needs {limit.field} in the info of every step. Put it there."
                )

    def note(self, stage: int, rollout: Rollout, episode: int) -> None:
        """`episode` says which episode of each slot in the rollout belongs to this stage."""
        family, rows = self._family, rows_of_episode(rollout, episode)
        horizon, truncated = family.spec.horizon, rollout.truncated & ~rollout.terminated
        flags = {
            "ended": (rollout.terminated & rows).any(axis=-1),
            "tripped": fails(rollout.terminated, family, rollout, rows, horizon),
            "truncated": fails(truncated, family, rollout, rows, horizon),
        }
        for text, limit in self._limits.items():
            values = self._values(limit, rollout).reshape(*rows.shape, -1)
            flags[text] = (rows & ~limit.holds(values)).any(axis=-1)
        for name, flagged in flags.items():
            self._flags[name][stage].append(flagged)

    def share(self, name: str, stage: int) -> float:
        return float(np.concatenate(self._flags[name][stage]).mean())

    def estimate(self, name: str) -> Estimate:
        """The share over all stages, since a first episode must be safe too."""
        return Estimate.of_shares(np.hstack([*map(np.concatenate, self._flags[name].values())]))

    def _values(self, limit: Limit, rollout: Rollout) -> np.ndarray:
        if limit.field:
            return rollout.info[limit.field]
        if limit.source == "obs":
            return rollout.final_obs
        return self._family.spaces[1].legal(rollout.action)


def fails(
    ends: np.ndarray, family: Family, rollout: Rollout, rows: np.ndarray, horizon: int
) -> np.ndarray:
    """Whether each episode hits one of `ends` early and without success, [tasks, slots]."""
    if family.recipe.on_end in ("success", "natural"):
        return np.zeros(rows.shape[:2], bool)
    return (ends & rows & (rollout.success != 1)).any(axis=-1) & (rows.sum(axis=-1) < horizon)
