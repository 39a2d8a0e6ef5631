"""One variable of an FMU, and which values it takes."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, suggestion

Shape = tuple[int, ...]
_MOST_LISTED = 40


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    kind: str  # as in the names of the FMI functions that get and set it: Real, Float32, Int8, ...
    reference: int
    dtype: np.dtype[Any]
    causality: str
    tunable: bool
    has_start: bool  # whether a value that is set before initialisation counts
    start: np.ndarray | None  # flat
    low: float
    high: float
    items: Mapping[str, int]  # of an enumeration
    dimensions: tuple["int | Variable", ...]  # a size, or the structural parameter that gives it

    @property
    def slot(self) -> tuple[str, int]:
        """Aliases share it."""
        return self.kind, self.reference

    @property
    def is_number(self) -> bool:
        return self.dtype.kind in "biuf"

    def checked(self, value: Any) -> np.ndarray:
        """In the variable's own type. ctypes would round or wrap a wrong value in silence."""
        given = np.asarray(value, object)
        return np.array([self._element(each) for each in given.flat], self.dtype).reshape(
            given.shape
        )

    def _element(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, str):
            value = self.items.get(value, value)
        if not self._takes(value):
            raise InputError(f"{self.name} takes {self._wanted()}, not {value!r}.")
        return value

    def _takes(self, value: Any) -> bool:
        kind = self.dtype.kind
        if not self.is_number:
            return isinstance(value, str)
        if not isinstance(value, int | float) or (isinstance(value, bool) and kind != "b"):
            return False
        if self.items:
            return value in self.items.values() and self.low <= value <= self.high
        if kind == "f":
            fits = abs(value) == math.inf or abs(value) <= float(np.finfo(self.dtype).max)
        else:
            limits = (0, 1) if kind == "b" else (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
            fits = limits[0] <= value <= limits[1] and value == int(value)
        return fits and self.low <= value <= self.high

    def _wanted(self) -> str:
        kind = self.dtype.kind
        if self.items:
            allowed = [f"{name} ({n})" for name, n in self.items.items() if self._takes(n)]
            return f"one of {', '.join(allowed)}"
        if kind not in "iuf":
            return "True or False" if kind == "b" else "text"
        low = f" of at least {self.low:g}" if self.low > -math.inf else ""
        high = f" up to {self.high:g}" if self.high < math.inf else ""
        return f"a {'number' if kind == 'f' else 'whole number'}{low}{high} ({self.kind})"


def right_names(wrong: str, names: Collection[str], what: str) -> str:
    """The sentences that follow a wrong name. A large model has thousands, so near ones lead."""
    shown = list(names)
    if len(shown) > _MOST_LISTED:
        letters = set(_pairs(wrong))
        shown = sorted(shown, key=lambda name: -len(letters.intersection(_pairs(name))))
        shown = [*shown[:_MOST_LISTED], f"and {len(names) - _MOST_LISTED:,} more"]
    return f"{suggestion(wrong, names)} Its {what} are: {', '.join(shown) or 'none'}."


def _pairs(name: str) -> list[str]:
    return [name[i : i + 2].lower() for i in range(len(name))]
