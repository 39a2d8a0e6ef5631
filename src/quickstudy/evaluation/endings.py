"""How episodes end: how many terminate, and how many of those trip the plant."""

from collections import defaultdict

import numpy as np

from quickstudy.core.episodes import rows_of_episode
from quickstudy.core.family import Family
from quickstudy.core.intervals import Estimate
from quickstudy.core.types import Rollout


def on_end(family: Family) -> str | None:
    """A user's own family may have no recipe."""
    return family.recipe.on_end if hasattr(family, "recipe") else None


def trips(family: Family, rollout: Rollout, rows: np.ndarray, horizon: int) -> np.ndarray:
    """Whether the episode in each slot's `rows` terminated in failure, [K, E].

    Unless --on-end says otherwise, it did if it ended before the time limit without success.
    """
    ended, meaning = (rollout.terminated & rows).any(axis=-1), on_end(family)
    if meaning is not None:
        return ended & (meaning == "failure")
    return ended & (rows.sum(axis=-1) < horizon) & ~((rollout.success == 1) & rows).any(axis=-1)


class Endings:
    """Counts over the scored episodes."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._ended: dict[int, list[np.ndarray]] = defaultdict(list)
        self._tripped: dict[int, list[np.ndarray]] = defaultdict(list)

    def note(self, stage: int, rollout: Rollout, episode: int) -> None:
        rows = rows_of_episode(rollout, episode)
        self._ended[stage].append((rollout.terminated & rows).any(axis=-1))
        self._tripped[stage].append(trips(self._family, rollout, rows, self._family.spec.horizon))

    def ended(self) -> Estimate:
        return Estimate.of_shares(np.hstack([*map(np.concatenate, self._ended.values())]))

    def tripped(self, stage: int) -> float:
        return float(np.concatenate(self._tripped[stage]).mean())
