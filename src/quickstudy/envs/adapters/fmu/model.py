"""What an FMU says of itself, read once in each process."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from quickstudy.core.errors import InputError, install_line
from quickstudy.envs.adapters.fmu.archive import DESCRIPTION, unpacked
from quickstudy.envs.adapters.fmu.variables import Variable

_DTYPES = {"Real": "float64", "Integer": "int32", "Boolean": "bool", "String": "object"}
_EXPORT = "Export it again as an FMI 2 or 3 co-simulation FMU."


@dataclass(frozen=True, eq=False)
class Model:
    path: Path
    folder: Path
    description: Any  # FMPy's
    variables: Mapping[str, Variable]

    @property
    def is_fmi2(self) -> bool:
        return self.description.fmiVersion == "2.0"

    @property
    def is_python(self) -> bool:
        return (self.description.generationTool or "").startswith("PythonFMU")

    def default(self, name: str) -> float | None:
        """A setting of its default experiment."""
        value = getattr(self.description.defaultExperiment, name, None)
        return None if value is None else float(value)


def load_model(path: Path) -> Model:
    """This runs none of the FMU's code."""
    try:
        import fmpy  # noqa: F401
    except ImportError as error:
        raise InputError(f"{path.name} needs FMPy ({error}). {install_line('fmu')}") from error
    if not path.is_file():
        raise InputError(
            f"There is no file {path}. Export or build the FMU, and give its path in `fmu`; a "
            "relative one starts at the file that defines the class."
        )
    status = path.stat()
    return _load(path, (status.st_mtime_ns, status.st_size))


@functools.cache
def _load(path: Path, edition: tuple[int, int]) -> Model:
    import fmpy

    folder = unpacked(path)
    try:
        # Many FMUs that run well break some rule of the schema.
        description = fmpy.read_model_description(folder, validate=False)
        variables = {} if description.fmiVersion == "1.0" else _variables(description, folder)
    except Exception as error:  # FMPy raises no narrower kind
        raise InputError(f"Cannot read the {DESCRIPTION} in {path}: {error}\n{_EXPORT}") from error
    if description.fmiVersion == "1.0":
        raise InputError(f"{path} is an FMI 1 FMU. {_EXPORT}")
    if description.coSimulation is None:
        kind = "model exchange" if description.modelExchange else "scheduled execution"
        raise InputError(f"{path} is for {kind} only, so it has no solver. {_EXPORT}")
    model = Model(path, folder, description, variables)
    _check_binary(model)
    return model


def _check_binary(model: Model) -> None:
    import fmpy

    platform = fmpy.platform if model.is_fmi2 else fmpy.platform_tuple
    name = model.description.coSimulation.modelIdentifier + fmpy.sharedLibraryExtension
    binaries = model.folder / "binaries"
    if not (binaries / platform / name).is_file():
        others = sorted({file.parent.name for file in binaries.glob("*/*")} - {platform})
        has_sources = any((model.folder / "sources").glob("*.c"))
        raise InputError(
            f"{model.path} has no binary for this platform (binaries/{platform}/{name})"
            + (f", only for {', '.join(others)}" if others else "")
            + f". Export it again for {platform}"
            + (f", or build its sources: fmpy compile {model.path}" if has_sources else ".")
        )


def _variables(description: Any, folder: Path) -> dict[str, Variable]:
    is_fmi2 = description.fmiVersion == "2.0"
    states = {unknown.variable.derivative for unknown in description.derivatives}
    # FMPy leaves out the bounds of FMI 3's unsigned integers.
    elements = (
        () if is_fmi2 else ElementTree.parse(folder / DESCRIPTION).findall("ModelVariables/*")
    )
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
        counts = found.initial == "exact" or (found.initial == "approx" and found in states)
        return Variable(
            name=found.name,
            kind=kind,
            reference=found.valueReference,
            dtype=dtype,
            causality=found.causality,
            tunable=found.variability == "tunable",
            has_start=counts and found.variability != "constant" and found.start is not None,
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
