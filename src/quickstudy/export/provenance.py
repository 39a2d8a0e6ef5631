"""What an exported file may tell of its training.

The file goes to other people. So it holds no label of a measured unit, no value of a held-out
one, and no folder of this machine.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from quickstudy.core.task_space import TaskSpace
from quickstudy.core.tasks import Task
from quickstudy.plants.distributions import Distribution


def ranges(drawn: Mapping[str, Distribution], units: Sequence[Task]) -> dict[str, str]:
    """Each varied key's values in words. `units` are a table's training rows, with keys alone."""
    found = {}
    for key in units[0] if units else ():
        values = [unit[key] for unit in units]
        if all(isinstance(x, int | float) for x in values):
            found[key] = f"measured units from {min(values):.6g} to {max(values):.6g}"
        else:
            found[key] = f"one of {len(set(map(str, values)))} values of measured units"
    for key, each in drawn.items():
        found[key] = str(replace(each, arguments=without_folders(each.arguments)))
    return found


def entry_names(space: TaskSpace) -> list[str]:
    """The names of the estimate's entries. A choice's names hold values that may be paths."""
    categories = tuple(replace(x, labels=without_folders(x.labels)) for x in space.categories)
    return replace(space, categories=categories).entry_names


def without_folders(value: Any) -> Any:
    """`value`, with each absolute path in it cut down to the file's name."""
    if isinstance(value, dict):
        return {key: without_folders(x) for key, x in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(without_folders, value))
    is_path = isinstance(value, str | PurePath) and PurePath(value).is_absolute()
    return PurePath(value).name if is_path else value
