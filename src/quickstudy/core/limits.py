"""A `--limit`: a bound on an observation, an action or a field of `info`."""

import math
import operator
import re
from typing import NamedTuple

import numpy as np

from quickstudy.core.errors import InputError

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
