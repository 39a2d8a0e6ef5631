"""What an exported file tells of its training.

The file goes to other people. So it holds no label of a measured unit, no value of a held-out one,
and no folder of this machine.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import numpy as np

from quickstudy.core.task_space import TaskSpace
from quickstudy.core.types import Task
from quickstudy.envs.tasks.distributions import Distribution
from quickstudy.storage.config import Config, recordable_task


def provenance(config: Config) -> dict[str, Any]:
    adaptation = config.adaptation
    task = recordable_task(adaptation.task) if adaptation else None
    return {
        "algorithm": without_folders(config.algorithm),
        "env": without_folders(config.env_name),
        "horizon": config.spec.horizon,
        "trained_on": _trained_on(config),
        "adapted_stages": adaptation.stages if adaptation else 0,
        "adapted_task": without_folders(task),
    }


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
    """Of the estimate. Those of a choice hold its values, which may be paths."""
    categories = tuple(replace(x, labels=without_folders(x.labels)) for x in space.categories)
    return replace(space, categories=categories).entry_names


def without_folders(value: Any) -> Any:
    """With each absolute path in it cut down to the file's name."""
    if isinstance(value, dict):
        return {key: without_folders(x) for key, x in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(without_folders, value))
    is_path = isinstance(value, str | PurePath) and PurePath(value).is_absolute()
    return PurePath(value).name if is_path else value


def _trained_on(config: Config) -> dict[str, str]:
    space, found = config.spec.task, {}
    for each in space.quantities if space else ():
        mean = each.flat_moments(np.zeros(each.size), np.ones(each.size), np)[0]
        means = ", ".join(f"{x:.4g}" for x in mean)
        found[each.name] = f"about {means}, with a standard deviation of {each.spread:.3g}"
    # A run of an earlier format has no `trained_on`.
    found |= config.trained_on or ranges(config.recipe.vary, ())
    return {key: text for key, text in found.items() if key not in config.without_effect}
