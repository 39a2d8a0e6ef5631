"""The values that an FMU is given before initialisation, and the keys that name them."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.plants.adapters.fmu.model import Model
from quickstudy.plants.adapters.fmu.variables import Shape, Variable, right_names

_ELEMENT = re.compile(r"(.+)\[(\d+(?:,\d+)*)\]")
_MOST_ELEMENTS_LISTED = 256


@dataclass(frozen=True)
class Parameters:
    """It never changes, so values that are refused leave no trace."""

    model: Model
    driven: Collection[str]  # the controller's inputs: they take a start value, but are no keys
    given: Mapping[tuple[str, int], tuple[Variable, np.ndarray]] = field(default_factory=dict)

    @property
    def sizes(self) -> dict[tuple[str, int], Any]:
        """The structural parameters that differ from the FMU's own."""
        return {
            slot: value.tolist()
            for slot, (variable, value) in self.given.items()
            if variable.causality == "structuralParameter"
            and np.any(value.ravel() != variable.start)
        }

    def named(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, variable in self.model.variables.items():
            if self._is_key(variable) and (value := self._value(variable)) is not None:
                values[name] = value.copy() if value.ndim else value.item()
                if value.ndim and value.size <= _MOST_ELEMENTS_LISTED:
                    for index in np.ndindex(value.shape):
                        values[f"{name}[{','.join(map(str, index))}]"] = value.item(index)
        return values

    def shape(self, variable: Variable) -> Shape:
        return tuple(
            size if isinstance(size, int) else int(np.asarray(self._value(size)))
            for size in variable.dimensions
        )

    def updated(self, values: Mapping[str, Any]) -> Self:
        given = dict(self.given)
        result = replace(self, given=given)
        places = [(*self._place(key), key) for key in values]
        # Sizes come before the arrays that have them, and an array before its elements.
        places.sort(key=lambda place: (place[0].causality != "structuralParameter", place[1]))
        for variable, index, key in places:
            given[variable.slot] = variable, result._with(variable, index, key, values[key])
        for variable, value in given.values():
            if value.shape != (shape := result.shape(variable)):
                raise InputError(f"{variable.name} now has the shape {shape}. Give it again.")
        return result

    def over(self, other: Self) -> Self:
        """With the other's values for the variables that have none here."""
        return replace(self, given={**other.given, **self.given})

    def _with(self, variable: Variable, index: Shape, key: str, value: Any) -> np.ndarray:
        whole, new = self.shape(variable), variable.checked(value)
        shape = () if index else whole
        if new.shape not in ((), shape):
            wanted = f"one value or an array of shape {shape}" if shape else "one value"
            raise InputError(f"{key} takes {wanted}, not {value!r}.")
        if not index:
            return np.full(whole, new)
        if len(index) != len(whole) or any(i >= size for i, size in zip(index, whole, strict=True)):
            raise InputError(f"There is no {key}: its array has the shape {whole}, counted from 0.")
        if (array := self._value(variable)) is None:
            raise InputError(f"{variable.name} has been resized, so give all of it, not {key}.")
        array = array.copy()
        array[index] = new
        return array

    def _value(self, variable: Variable) -> np.ndarray | None:
        """None for an array that has been resized, and whose values only the FMU knows."""
        if variable.slot in self.given:
            return self.given[variable.slot][1]
        start, shape = variable.start, self.shape(variable)
        if start is None or start.size not in (1, math.prod(shape)):
            return None
        return np.resize(start, shape)

    def _is_key(self, variable: Variable) -> bool:
        return variable.has_start and variable.name not in self.driven

    def _place(self, key: str) -> tuple[Variable, Shape]:
        variables, file = self.model.variables, self.model.path.name
        variable, index = variables.get(key), tuple[int, ...]()
        if variable is None and (match := _ELEMENT.fullmatch(key)):
            variable, index = variables.get(match[1]), tuple(map(int, match[2].split(",")))
        if variable is None or (index and not variable.dimensions):
            problem = f"{file} has no parameter {key!r}."
        elif not variable.has_start and variable.name not in self.driven:
            problem = (
                f"{key} cannot be set: {file} calculates it, or holds it constant. Set what it is "
                "derived from, or export the FMU again with it as a parameter."
            )
        else:
            return variable, index
        names = [name for name, each in variables.items() if self._is_key(each)]
        raise InputError(problem + right_names(key, names, "parameters and start values"))
