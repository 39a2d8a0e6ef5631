"""`--limit`: how often an episode breaks a bound on an observation, an action or its info."""

import math
import operator
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quickstudy.core.episodes import rows_of_episode
from quickstudy.core.errors import InputError
from quickstudy.core.family import Family
from quickstudy.core.intervals import Estimate
from quickstudy.core.types import Rollout
from quickstudy.envs.info_fields import always_there, info_shapes

_FORM = re.compile(r"(?:info\.(.+?)|(obs|action))(?:\[(\d{1,9})\])?\s*(<=|>=|<|>)\s*(\S+)")
_HOLDS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}


class Limit(NamedTuple):
    source: str  # obs, action or info
    field: str | None  # of the info
    entry: int | None  # None is every entry
    relation: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> "Limit":
        match, bound = _FORM.fullmatch(text.strip()), math.nan
        try:
            bound = float(match[5]) if match else bound
        except ValueError:
            match = None
        if match is None or not math.isfinite(bound):
            raise InputError(
                f'--limit {text!r} is not of the form "obs[2]>=-1", "action[0]<=5" or '
                '"info.overshoot<=0.1". Put it in quotes, or the shell takes < and > for itself.'
            )
        index = None if match[3] is None else int(match[3])
        return cls(match[2] or "info", match[1], index, match[4], bound)

    def holds(self, values: np.ndarray) -> np.ndarray:
        """For each row of [..., entries]."""
        chosen = values if self.entry is None else values[..., self.entry, None]
        return _HOLDS[self.relation](chosen, np.float32(self.bound)).all(axis=-1)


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
