"""How often an episode breaks a `--limit`, and how often it ends in failure."""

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


class Limits:
    """Counts over the scored episodes of all stages, since a first one must be safe too."""

    def __init__(self, texts: Sequence[str], family: Family) -> None:
        self._limits, self._action = {x: Limit.parse(x) for x in texts}, family.spaces[1]
        fields = [each.field for each in self._limits.values() if each.field]
        self.info = info_shapes(family, fields)
        self._broken: dict[str, dict[int, list[np.ndarray]]] = {x: defaultdict(list) for x in texts}
        sizes = {"obs": family.spaces[0].size, "action": self._action.policy_action[0][0]}
        for text, limit in self._limits.items():
            size = math.prod(self.info[limit.field]) if limit.field else sizes[limit.source]
            if (limit.entry or 0) >= size:
                raise InputError(f"--limit {text!r} needs an index from 0 to {size - 1}.")
            # A step that lacks the field records a zero.
            zeros = np.zeros(size)
            if limit.field and not limit.holds(zeros) and not always_there(family, limit.field):
                raise InputError(
                    f"--limit {text!r} needs {limit.field} in the info of every step. Put it there."
                )

    def note(self, stage: int, rollout: Rollout, episode: int) -> None:
        rows = rows_of_episode(rollout, episode) if self._limits else None
        for text, limit in self._limits.items():
            if limit.field:
                values = rollout.info[limit.field]
            else:
                values = (
                    rollout.final_obs
                    if limit.source == "obs"
                    else self._action.legal(rollout.action)
                )
            holds = limit.holds(values.reshape(*rollout.valid.shape, -1))
            self._broken[text][stage].append((rows & ~holds).any(axis=-1))

    def in_stage(self, stage: int) -> dict[str, float] | None:
        return {k: float(np.concatenate(x[stage]).mean()) for k, x in self._broken.items()} or None

    def shares(self) -> dict[str, Estimate] | None:
        return {
            text: Estimate.of_shares(np.hstack([*map(np.concatenate, stages.values())]))
            for text, stages in self._broken.items()
        } or None


def limit_lines(limits: dict[str, Estimate] | None, who: str = "It") -> list[str]:
    return [
        f"{who} breaks {text} in {percent(x)} of episodes." for text, x in (limits or {}).items()
    ]


def percent(share: Estimate) -> str:
    return f"{share.mean:.1%} ({share.low or 0:.1%} to {share.high or 0:.1%})"


# How episodes end: how many terminate, and how many of those trip the plant.


def on_end(family: Family) -> str | None:
    """A user's own family may have no recipe."""
    return family.recipe.on_end if hasattr(family, "recipe") else None


def trips(family: Family, rollout: Rollout, rows: np.ndarray, horizon: int) -> np.ndarray:
    """Whether the episode in each slot's `rows` terminated in failure, [K, E]."""
    return _fails(rollout.terminated, family, rollout, rows, horizon)


def _fails(
    ends: np.ndarray, family: Family, rollout: Rollout, rows: np.ndarray, horizon: int
) -> np.ndarray:
    """An ending is a failure if it comes before the time limit and reports no success."""
    if on_end(family) in ("success", "natural"):
        return np.zeros(rows.shape[:2], bool)
    return (ends & rows & (rollout.success != 1)).any(axis=-1) & (rows.sum(axis=-1) < horizon)


class Endings:
    """Counts over the scored episodes."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._ended: dict[int, list[np.ndarray]] = defaultdict(list)
        self._tripped: dict[int, list[np.ndarray]] = defaultdict(list)
        self._truncated: dict[int, list[np.ndarray]] = defaultdict(list)

    def note(self, stage: int, rollout: Rollout, episode: int) -> None:
        rows = rows_of_episode(rollout, episode)
        self._ended[stage].append((rollout.terminated & rows).any(axis=-1))
        episodes = (self._family, rollout, rows, self._family.spec.horizon)
        self._tripped[stage].append(trips(*episodes))
        self._truncated[stage].append(_fails(rollout.truncated & ~rollout.terminated, *episodes))

    def ended(self) -> Estimate:
        return Estimate.of_shares(np.hstack([*map(np.concatenate, self._ended.values())]))

    def tripped(self, stage: int) -> float:
        return float(np.concatenate(self._tripped[stage]).mean())

    def truncated_early(self, stage: int) -> float:
        return float(np.concatenate(self._truncated[stage]).mean())
