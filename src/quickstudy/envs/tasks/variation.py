"""What is drawn for each task: from distributions, and from a table of measured units."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.types import Split, Task
from quickstudy.envs.tasks.distributions import Distribution, choice
from quickstudy.envs.tasks.recipe import Recipe


@dataclass(frozen=True)
class Variation:
    """The ood split redraws the keys that it names."""

    drawn: Mapping[str, Distribution]
    ood: Mapping[str, Distribution]
    units: Mapping[Split, list[Task]]  # the table's rows, if there is one

    @classmethod
    def of(
        cls, recipe: Recipe, columns: Collection[str], nominal: Callable[[str], Any]
    ) -> "Variation":
        """`columns` are those of the table that are keys. `nominal` gives a key's own value."""
        if clash := [key for key in columns if key in recipe.vary or key in recipe.env_args]:
            option = "--vary" if clash[0] in recipe.vary else "--env-arg"
            raise InputError(f"{clash[0]} is given by both --conditions and {option}. Drop one.")
        drawn, ood = (
            {key: x.around(key, nominal(key)) if x.kind == "scale" else x for key, x in own.items()}
            for own in (recipe.vary, recipe.vary_ood)
        )
        return cls(drawn, ood, recipe.conditions.split(columns) if recipe.conditions else {})

    @property
    def usual(self) -> dict[str, Distribution]:
        """Each key that varies outside the ood split, with the values that it takes."""
        rows = [row for rows in self.units.values() for row in rows]
        measured = {key: choice(*(row[key] for row in rows)) for key in (rows[0] if rows else ())}
        return {**measured, **self.drawn}

    def tasks(self, rng: np.random.Generator, split: Split) -> Iterator[dict[str, Any]]:
        if split == "ood" and not self.ood:
            raise InputError(
                "These tasks have no ood split. Define one, as in --vary-ood 'KEY=uniform(5,8)'."
            )
        # Sorted, so that the order of the flags does not change the tasks.
        drawn = sorted({**self.drawn, **(self.ood if split == "ood" else {})}.items())
        rows = (
            shuffled(self.units["test" if split == "ood" else split], rng) if self.units else None
        )
        while True:
            yield {**(next(rows) if rows else {}), **{key: x.sample(rng) for key, x in drawn}}

    def distinct_tasks(self, split: Split) -> int | None:
        """The number of a split's units, unless more is drawn on top of them."""
        return len(self.units[split]) if split in self.units and not self.drawn else None


def shuffled(tasks: Sequence[Task], rng: np.random.Generator) -> Iterator[Task]:
    """Without replacement, and begun again once they are used up."""
    while True:
        yield from (tasks[index] for index in rng.permutation(len(tasks)))
