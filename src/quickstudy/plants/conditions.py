"""`--conditions`: a table of measured units, with a row for each and a column for each key."""

import difflib
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quickstudy.core.errors import InputError
from quickstudy.core.tables import read_table
from quickstudy.core.tasks import Task, task_id
from quickstudy.core.types import Split
from quickstudy.plants.distributions import task_value
from quickstudy.plants.keys.parameters import is_numeric, listed

_MOST_CELLS = 200_000  # since a run stores the table in its config.json
_HELD_OUT_SHARE = 0.2  # for validation, and as much again for testing
_MISSPELT_SIMILARITY = 0.8  # of a label to a key, by difflib's ratio


@dataclass(frozen=True)
class Conditions:
    file: str
    columns: Mapping[str, list[Any]]
    lines: list[int]

    def __post_init__(self) -> None:
        if any(len(column) != len(self.lines) for column in self.columns.values()):
            raise ValueError("the columns of its conditions differ in length")

    def without(self, names: Collection[str]) -> "Conditions | None":
        columns = {name: x for name, x in self.columns.items() if name not in names}
        return replace(self, columns=columns) if columns else None

    def examples(self) -> dict[str, Any]:
        """A value from each column: a number, if it has one."""
        filled = {k: [cell for cell in x if cell is not None] for k, x in self.columns.items()}
        return {
            name: task_value(min(cells, key=lambda cell: isinstance(cell, str), default=None))
            for name, cells in filled.items()
        }

    def rows(self, keys: Collection[str]) -> list[Task]:
        for key in keys:
            column = self.columns[key]
            is_text = [isinstance(cell, str) for cell in column]
            for line, cell, text in zip(self.lines, column, is_text, strict=True):
                if cell is None or (text and not all(is_text)):
                    found = "is empty" if cell is None else f"is {cell!r}, which is not a number"
                    raise InputError(
                        f"In {self.file}, line {line}, {key} {found}. Give its value, or delete "
                        "the row."
                    )
        count = range(len(self.lines))
        return [{key: task_value(self.columns[key][row]) for key in keys} for row in count]

    def split(self, keys: Collection[str]) -> dict[Split, list[Task]]:
        """Split the units by their values, so that neither the seed nor the order moves one."""
        distinct = {task_id(row): row for row in self.rows(keys)}
        units = [distinct[number] for number in sorted(distinct)]
        if len(units) < 3:
            raise InputError(
                f"{self.file} needs three different rows at least, for training, validation and "
                f"testing, and has {len(units)}. Add some, or give ranges with --vary."
            )
        size = max(round(_HELD_OUT_SHARE * len(units)), 1)
        return {
            "test": units[:size],
            "validation": units[size : 2 * size],
            "train": units[2 * size :],
        }

    def keys_among(
        self, names: Collection[str], simulator: str, known: Mapping[str, Any]
    ) -> list[str]:
        """The columns with these names. The rest are labels, unless one is like a `known` key."""
        keys = [name for name in self.columns if name in names]
        self._refuse_near_keys(keys, known)
        if not keys:
            numbers = {name: value for name, value in known.items() if is_numeric(value)}
            raise InputError(
                f"No column of {self.file} is a key of {simulator}: it has "
                f"{', '.join(self.columns)}. Name them as the simulator does.{listed(numbers)}"
            )
        return keys

    def _refuse_near_keys(self, keys: Collection[str], known: Iterable[str]) -> None:
        """Refuse a misspelt key, which would become a label and silently never vary."""
        unused = {name.lower(): name for name in known if name not in keys}
        unused = {name.rpartition(".")[2]: full for name, full in unused.items()} | unused
        for label in (name for name in self.columns if name not in keys):
            has_numbers = not all(isinstance(x, str | None) for x in self.columns[label])
            if (meant := _nearest(label, unused, has_numbers)) is not None:
                raise InputError(
                    f"{self.file} has a column {label!r}, which is not a key, though {meant} is. "
                    f"Call it {meant}, or if it is only a label, something less alike."
                )


def read_conditions(file: Any) -> Conditions | None:
    if file is None:
        return None
    if not isinstance(file, str | os.PathLike) or not os.fspath(file):
        raise InputError(f"--conditions must name a CSV file, not {file!r}.")
    path = Path(file).expanduser().absolute()
    columns, lines = read_table(path)
    if len(columns) * len(lines) > _MOST_CELLS:
        raise InputError(
            f"{path} has over {_MOST_CELLS:,} cells. Keep a sample of its rows, or fewer columns."
        )
    return Conditions(str(path), {k: list(map(_finite, x)) for k, x in columns.items()}, lines)


def _finite(cell: Any) -> Any:
    return str(cell) if isinstance(cell, float) and not math.isfinite(cell) else cell


def _nearest(label: str, known: Mapping[str, str], has_numbers: bool) -> str | None:
    """The key that a label may mean, with a typo or a unit as in `Mass (kg)` or `mass_kg`."""
    words = re.findall(r"[^\s_-]+", re.split(r"[(\[/,]| in ", label.lower())[0])
    guesses = [label.lower(), "_".join(words), "".join(words)]
    if has_numbers:
        guesses += ["_".join(words[:-1])] * (len(words) > 1 and len(words[-1]) <= 4)
        guesses += [name for name in known if sorted(name) == sorted(guesses[1])]
        for guess in guesses[:2]:
            guesses += difflib.get_close_matches(guess, known, 1, _MISSPELT_SIMILARITY) * (
                len(guess) > 2
            )
    return next((known[guess] for guess in guesses if guess in known), None)
