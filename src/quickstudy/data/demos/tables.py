"""A table with a row for each step, whichever format held it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from quickstudy.core.errors import InputError


class Table(Protocol):
    name: str
    has_blanks: bool  # a row without an action may then hold an episode's last observation

    def numbers(self, column: str) -> np.ndarray:
        """[rows, ...], with NaN where it is blank."""

    def labels(self, column: str) -> np.ndarray:
        """Values that are equal for the rows of one episode."""

    def cell(self, row: int, column: str) -> object: ...

    def place(self, row: int, column: str) -> str: ...


@dataclass
class ArrayTable:
    name: str
    arrays: Mapping[str, np.ndarray]
    has_blanks: bool = False

    def numbers(self, column: str) -> np.ndarray:
        return numeric(f"{self.name}'s {column}", self.arrays[column])

    def labels(self, column: str) -> np.ndarray:
        return self.arrays[column].reshape(-1)

    def cell(self, row: int, column: str) -> object:
        return np.take(self.arrays[column], row, mode="clip")

    def place(self, row: int, column: str) -> str:
        return f"{self.name}, row {row} of {column}"


def numeric(what: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind in "SU":
        raise InputError(
            f"{what} holds text, such as paths of images. Save the numbers themselves."
        )
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise InputError(f"{what} is not an array of numbers with a row for each step.")
    return array


def flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), int(np.prod(array.shape[1:])))


def require_finite(table: Table, column: str, excused: np.ndarray | None = None) -> None:
    values = flat(table.numbers(column))
    if np.isfinite(values).all():
        return
    bad = ~np.isfinite(values).all(axis=1)
    if excused is not None:
        bad &= ~(excused & np.isnan(values).all(axis=1))
    if bad.any():
        row = int(bad.argmax())
        missing = "blank or NaN" if table.has_blanks else "NaN"
        what = missing if np.isnan(values[row]).any() else "infinite"
        raise InputError(f"{table.place(row, column)} is {what}. Mend it, or drop its episode.")
