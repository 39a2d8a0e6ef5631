"""A `--limit`: a bound on an observation, an action or a field of `info`."""

import math
import re
from typing import NamedTuple

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.types import AnyArray

_FORM = re.compile(r"(?:info\.(.+?)|(obs|action))(?:\[(\d{1,9})\])?\s*(<=|>=|<|>)\s*(\S+)")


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

    def margin(self, values: AnyArray) -> AnyArray:
        """The distance inside the bound, negative outside it, for each row of [..., entries].

        Of several entries the worst counts. It takes NumPy or JAX arrays, and is differentiable.
        """
        chosen = values if self.entry is None else values[..., self.entry, None]
        excess = chosen - np.float32(self.bound)
        return (excess if self.relation.startswith(">") else -excess).min(axis=-1)

    def holds(self, values: AnyArray) -> AnyArray:
        """For each row of [..., entries]. NaN breaks a limit."""
        margin = self.margin(values)
        return margin >= 0 if self.relation.endswith("=") else margin > 0
