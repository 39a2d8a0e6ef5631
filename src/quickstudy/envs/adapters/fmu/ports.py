"""How an FMU's variables become actions and observations."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from quickstudy.core.errors import InputError
from quickstudy.envs.adapters.fmu.parameters import Parameters
from quickstudy.envs.adapters.fmu.variables import Shape, Variable, right_names

Port = tuple[Variable, Shape]
_MOST_CHOICES = 16  # a whole number with more values than this is an amount, such as a duty cycle


class MixedBox(spaces.Box):
    """`whole` has the indices of its whole numbers. Controllers and exports round those."""

    def __init__(self, low: np.ndarray, high: np.ndarray, whole: tuple[int, ...]) -> None:
        super().__init__(low.astype(np.float32), high.astype(np.float32))
        self.whole = whole


class Inputs:
    def __init__(self, ranges: Mapping[str, Any], parameters: Parameters) -> None:
        model = parameters.model
        known = {
            name: each
            for name, each in model.variables.items()
            if each.is_number
            and (each.causality == "input" or (each.causality == "parameter" and each.tunable))
        }
        self._ports: list[Port] = []
        bounds = []
        for name, ends in ranges.items():
            if name not in known:
                raise InputError(
                    f"{model.path.name} has no input {name!r}."
                    + right_names(name, known, "inputs and tunable parameters")
                )
            self._ports.append((known[name], parameters.shape(known[name])))
            bounds.append(_bounds(*self._ports[-1], ends))
        self._low, self._high = low, high = np.concatenate(bounds, axis=1)
        # The FMU's own start values that lie outside their ranges, moved to the nearer end.
        own = [np.resize(0 if x.start is None else x.start, shape) for x, shape in self._ports]
        moved = zip(self.of(np.concatenate(own, axis=None, dtype=float)), own, strict=True)
        self.starts = [(x, value) for (x, value), start in moved if np.any(value != start)]

        self.space: spaces.Space[Any]
        counts = high - low + 1
        is_whole = [x.dtype.kind != "f" for x, shape in self._ports for _ in np.ndindex(shape)]
        if not all(is_whole) or counts.max() > _MOST_CHOICES:
            self.space = MixedBox(low, high, tuple(np.flatnonzero(is_whole).tolist()))
        elif counts.size == 1:
            self.space = spaces.Discrete(int(counts[0]), start=int(low[0]))
        else:
            self.space = spaces.MultiDiscrete(counts.astype(int), start=low.astype(int))

    def of(self, action: Any) -> list[tuple[Variable, np.ndarray]]:
        flat = np.asarray(action, float).reshape(self._low.shape).clip(self._low, self._high)
        values, start = [], 0
        for variable, shape in self._ports:
            part = flat[start : start + math.prod(shape)]
            start += part.size
            part = part if variable.dtype.kind == "f" else part.round()
            values.append((variable, part.astype(variable.dtype).reshape(shape)))
        return values


def output_ports(names: Sequence[str], parameters: Parameters) -> list[Port]:
    model = parameters.model
    known = {name: each for name, each in model.variables.items() if each.is_number}
    for name in names:
        if name not in known:
            outputs_first = sorted(known, key=lambda name: known[name].causality != "output")
            raise InputError(
                f"{model.path.name} has no numeric variable {name!r}."
                + right_names(str(name), outputs_first, "variables")
            )
    return [(known[name], parameters.shape(known[name])) for name in names]


def _bounds(variable: Variable, shape: Shape, ends: Any) -> np.ndarray:
    """Two rows: the least and the greatest value of each element."""
    try:
        low, high = (np.full(shape, variable.checked(end), float).ravel() for end in ends)
        if not (np.isfinite([low, high]).all() and (low < high).all()):
            raise ValueError
        if variable.items:
            variable.checked(np.arange(low.min(), high.max()))  # its numbers may have gaps
    except InputError as error:
        raise InputError(f"The range {ends!r} in `inputs` does not fit: {error}") from error
    except (TypeError, ValueError) as error:
        raise InputError(
            f"In `inputs`, give {variable.name} a finite range as (low, high), not {ends!r}."
        ) from error
    return np.stack([low, high])
