"""What a run is asked to do, before its defaults are filled in."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from quickstudy.algorithms.registry import builtin_name
from quickstudy.core.protocols import Algorithm
from quickstudy.core.settings import field_names, take_options
from quickstudy.sampling.layout import Layout
from quickstudy.storage.budget import Budget
from quickstudy.storage.config import RunOptions
from quickstudy.storage.inputs import Inputs
from quickstudy.training.starting_point import with_skills


class Settings(NamedTuple):
    algorithm: Algorithm[Any]
    name: str  # of the algorithm, as a run records it
    import_path: str | None
    run: RunOptions
    budget: Budget
    layout: Layout
    inputs: Inputs
    preset: str | None

    @classmethod
    def of(
        cls,
        algorithm: Algorithm[Any],
        values: Mapping[str, Any],
        inputs: Inputs,
        preset: str | None,
    ) -> "Settings":
        """`values` are by their flags' names."""
        run, budget = take_options(RunOptions, values), take_options(Budget, values)
        layout, algorithm = Layout.of(values), with_skills(algorithm, inputs)
        return cls(algorithm, name_of(algorithm), None, run, budget, layout, inputs, preset)


class UsedPreset(NamedTuple):
    """What `preset` leaves on an algorithm, for `train` to take the run's settings from."""

    name: str | None
    values: Mapping[str, Any]


def with_preset(algorithm: Algorithm[Any], preset: UsedPreset) -> Algorithm[Any]:
    """It is no field, so it changes neither equality nor what a run records as options."""
    object.__setattr__(algorithm, "_preset", preset)
    return algorithm


def preset_of(algorithm: Algorithm[Any]) -> UsedPreset:
    return getattr(algorithm, "_preset", UsedPreset(None, {}))


def name_of(algorithm: Algorithm[Any]) -> str:
    return builtin_name(type(algorithm)) or type(algorithm).__name__


def layered(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Each beats those before it. A budget replaces an earlier one whole, whatever its unit."""
    values: dict[str, Any] = {}
    totals = set(field_names(Budget))
    for layer in layers:
        if totals & layer.keys():
            values = {name: x for name, x in values.items() if name not in totals}
        values |= layer
    return values
