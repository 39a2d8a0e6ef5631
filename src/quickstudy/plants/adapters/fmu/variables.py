"""An FMU's variables, and the checked values that they are given before initialisation."""

import functools
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self
from xml.etree import ElementTree

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.plants.keys.parameters import right_names

Shape = tuple[int, ...]

_DTYPES = {"Real": "float64", "Integer": "int32", "Boolean": "bool", "String": "object"}
_ELEMENT = re.compile(r"(.+)\[(\d+(?:,\d+)*)\]")
_MOST_ELEMENTS_LISTED = 256


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    kind: str  # as in the names of the FMI functions that get and set it: Real, Float32, Int8, ...
    reference: int
    dtype: np.dtype[Any]
    causality: str
    tunable: bool
    has_start: bool  # whether the FMU uses a value that is set before initialisation
    is_state: bool
    start: np.ndarray | None  # flat
    low: float
    high: float
    items: Mapping[str, int]  # of an enumeration
    dimensions: tuple["int | Variable", ...]  # a size, or the structural parameter that gives it

    @property
    def slot(self) -> tuple[str, int]:
        """Where the FMU stores the value. Aliases have the same slot."""
        return self.kind, self.reference

    @property
    def is_number(self) -> bool:
        return self.dtype.kind in "biuf"

    def checked(self, value: Any) -> np.ndarray:
        """The value in the variable's type. ctypes would silently round or wrap a wrong one."""
        given = np.asarray(value, object)
        return np.array(list(map(self._element, given.flat)), self.dtype).reshape(given.shape)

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


@dataclass(frozen=True)
class Parameters:
    """The values given so far. Immutable, so that a refused update changes nothing."""

    file: str
    variables: Mapping[str, Variable]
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
        for name, variable in self.variables.items():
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
        places = [(*self._find(key), key) for key in values]
        # Sizes come before the arrays that have them, and an array before its elements.
        places.sort(key=lambda place: (place[0].causality != "structuralParameter", place[1]))
        for variable, index, key in places:
            given[variable.slot] = variable, result._new_value(variable, index, key, values[key])
        for variable, value in given.values():
            if value.shape != (shape := result.shape(variable)):
                raise InputError(f"{variable.name} now has the shape {shape}. Give it again.")
        return result

    def over(self, other: Self) -> Self:
        """With the other's values for the variables that have none here."""
        return replace(self, given={**other.given, **self.given})

    def _new_value(self, variable: Variable, index: Shape, key: str, value: Any) -> np.ndarray:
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

    def _find(self, key: str) -> tuple[Variable, Shape]:
        variables, file = self.variables, self.file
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


def read_variables(description: Any, xml: Path) -> dict[str, Variable]:
    """Convert the variables of FMPy's model description, which it has read from `xml`."""
    is_fmi2 = description.fmiVersion == "2.0"
    states = {unknown.variable.derivative for unknown in description.derivatives}
    # FMPy leaves out the bounds of FMI 3's unsigned integers.
    elements = () if is_fmi2 else ElementTree.parse(xml).findall("ModelVariables/*")
    written = {int(element.attrib["valueReference"]): element for element in elements}

    @functools.cache
    def convert(found: Any) -> Variable:
        kind, declared = found.type, found.declaredType
        if kind == "Enumeration":
            kind = "Integer" if is_fmi2 else "Int64"
        dtype = np.dtype(_DTYPES.get(kind, kind.lower()))
        own = written.get(found.valueReference, {"min": found.min, "max": found.max})
        low, high = (own.get(end) or getattr(declared, end, None) for end in ("min", "max"))
        # An approximate start is only the solver's first guess, unless it is a state's.
        is_used = found.initial == "exact" or (found.initial == "approx" and found in states)
        return Variable(
            name=found.name,
            kind=kind,
            reference=found.valueReference,
            dtype=dtype,
            causality=found.causality,
            tunable=found.variability == "tunable",
            has_start=is_used and found.variability != "constant" and found.start is not None,
            is_state=found in states,
            start=None if found.start is None else _parsed(found.start, dtype),
            low=float(low or -math.inf),
            high=float(high or math.inf),
            items={item.name: int(item.value) for item in getattr(declared, "items", ())},
            dimensions=tuple(
                convert(each.variable) if each.start is None else each.start
                for each in found.dimensions
            ),
        )

    usable = (each for each in description.modelVariables if each.type not in ("Binary", "Clock"))
    return {each.name: convert(each) for each in usable}


def _parsed(text: str, dtype: np.dtype[Any]) -> np.ndarray:
    if dtype.kind == "O":
        return np.array([text], dtype)
    if dtype.kind == "b":
        return np.array([word in ("true", "1") for word in text.lower().split()])
    return np.array(text.split()).astype(dtype)
