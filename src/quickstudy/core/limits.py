"""A `--limit`: a bound on an observation, an action or a field of `info`."""

import contextlib
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.types import TRUE_OBSERVATION, AnyArray

_FORM = re.compile(r"(.*[^\s<>])\s*(<=|>=|<|>)\s*([^\s<>=]+)")


def split_limit(text: str) -> tuple[str, str, float]:
    """The column's name, the relation and the bound."""
    with contextlib.suppress(ValueError):
        if (match := _FORM.fullmatch(text.strip())) and math.isfinite(bound := float(match[3])):
            return match[1], match[2], bound
    raise InputError(
        f'--limit {text!r} is not of the form "level<=2", "obs[2]>=-1", "action[0]<=5" or '
        '"info.overshoot<=0.1". Put it in quotes, or the shell takes < and > for itself.'
    )


class Limit(NamedTuple):
    text: str
    source: str  # obs, info, action, or move for the size of an action's change
    field: str | None  # of the info
    entry: int | None  # None is every entry
    relation: str
    bound: float

    def values(self, final_obs: AnyArray, info: Mapping[str, AnyArray]) -> AnyArray:
        """Of a limit on what the plant does, [..., entries]. Added sensor noise does not count."""
        if self.field is None:
            return info.get(TRUE_OBSERVATION, final_obs)
        return info[self.field].reshape(*final_obs.shape[:-1], -1)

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
