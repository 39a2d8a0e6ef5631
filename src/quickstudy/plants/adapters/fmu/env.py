"""`FmuEnv`, and how an FMU's variables become its actions and observations."""

import math
import os
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from quickstudy.core.errors import InputError
from quickstudy.core.spaces import indexed
from quickstudy.plants.adapters.declared import DeclaredEnv, positive_step
from quickstudy.plants.adapters.fmu.model import Model, load_model
from quickstudy.plants.adapters.fmu.variables import Parameters, Shape, Variable
from quickstudy.plants.keys.parameters import right_names

Port = tuple[Variable, Shape]
_MOST_CHOICES = 16  # a whole number with more values than this is an amount, such as a duty cycle
_MANY_INTERNAL_STEPS = 100  # with this many in a step, the step's length is right to within 1%


class MixedBox(spaces.Box):
    """A box whose entries at the indices `whole` are integers. Controllers round those."""

    def __init__(self, low: np.ndarray, high: np.ndarray, whole: tuple[int, ...]) -> None:
        super().__init__(low.astype(np.float32), high.astype(np.float32))
        self.whole = whole


class _Inputs:
    """The action space, and the conversion of an action to values of the FMU's variables."""

    def __init__(self, ranges: Mapping[str, Any], parameters: Parameters) -> None:
        known = {
            name: each
            for name, each in parameters.variables.items()
            if each.is_number
            and (each.causality == "input" or (each.causality == "parameter" and each.tunable))
        }
        self.ports: list[Port] = []
        bounds = []
        for name, ends in ranges.items():
            if name not in known:
                raise InputError(
                    f"{parameters.file} has no input {name!r}."
                    + right_names(name, known, "inputs and tunable parameters")
                )
            self.ports.append((known[name], parameters.shape(known[name])))
            bounds.append(_bounds(*self.ports[-1], ends))
        self._low, self._high = low, high = np.concatenate(bounds, axis=1)
        # The FMU's own start values that lie outside their ranges, moved to the nearer end.
        own = [np.resize(0 if x.start is None else x.start, shape) for x, shape in self.ports]
        moved = zip(self.values_of(np.concatenate(own, axis=None, dtype=float)), own, strict=True)
        self.starts = [(x, value) for (x, value), start in moved if np.any(value != start)]

        self.space: spaces.Space[Any]
        counts = high - low + 1
        is_whole = [x.dtype.kind != "f" for x, shape in self.ports for _ in np.ndindex(shape)]
        if not all(is_whole) or counts.max() > _MOST_CHOICES:
            self.space = MixedBox(low, high, tuple(np.flatnonzero(is_whole).tolist()))
        elif counts.size == 1:
            self.space = spaces.Discrete(int(counts[0]), start=int(low[0]))
        else:
            self.space = spaces.MultiDiscrete(counts.astype(int), start=low.astype(int))

    def values_of(self, action: Any) -> list[tuple[Variable, np.ndarray]]:
        flat = np.asarray(action, float).reshape(self._low.shape).clip(self._low, self._high)
        values, start = [], 0
        for variable, shape in self.ports:
            part = flat[start : start + math.prod(shape)]
            start += part.size
            part = part if variable.dtype.kind == "f" else part.round()
            values.append((variable, part.astype(variable.dtype).reshape(shape)))
        return values


def _output_ports(names: Sequence[str], parameters: Parameters) -> list[Port]:
    known = {name: each for name, each in parameters.variables.items() if each.is_number}
    for name in names:
        if name not in known:
            outputs_first = sorted(known, key=lambda name: known[name].causality != "output")
            raise InputError(
                f"{parameters.file} has no numeric variable {name!r}."
                + right_names(str(name), outputs_first, "variables")
            )
    return [(known[name], parameters.shape(known[name])) for name in names]


def _bounds(variable: Variable, shape: Shape, ends: Any) -> np.ndarray:
    """Two rows: the least and the greatest value of each element."""
    try:
        low, high = (np.full(shape, variable.checked(end), float).ravel() for end in ends)
        if not (np.isfinite([low, high]).all() and (low < high).all()):
            raise ValueError
        if variable.items:
            variable.checked(np.arange(low.min(), high.max()))  # an enumeration may have gaps
    except InputError as error:
        raise InputError(f"The range {ends!r} in `inputs` does not fit: {error}") from error
    except (TypeError, ValueError) as error:
        raise InputError(
            f"In `inputs`, give {variable.name} a finite range as (low, high), not {ends!r}."
        ) from error
    return np.stack([low, high])


class FmuEnv(DeclaredEnv):
    """An FMI 2 or 3 FMU. Give it `fmu`, `inputs`, `outputs`, and `set_points` or `reward`.

    `step_size` is in the FMU's time, and by default is its own suggestion.
    """

    fmu: str | os.PathLike[str]  # a relative path starts at the class's own file
    one_per_process: bool = False  # true as well where the FMU says so
    reuse_instance: bool = False  # whether the FMU's own reset can be relied on
    __folder: ClassVar[Path]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "fmu" in vars(cls):
            # Found now, because a worker that is sent a script's class has no file for it.
            scopes = (frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe()))
            module = next((each for each in scopes if each.get("__name__") == cls.__module__), {})
            cls.__folder = Path(module.get("__file__", "notebook")).absolute().parent

    def _declared_plant(self, parameters: dict[str, Any]) -> "_Unit":
        self._require_declared("fmu", str | os.PathLike, '"tank.fmu"')
        self._require_declared("outputs", list | tuple, '["level"]')
        # An FMU is code. Trust is given to the class, so no argument or key may name another.
        if "fmu" in vars(self) or not hasattr(self, "_FmuEnv__folder"):
            name = type(self).__name__
            raise InputError(f"Give {name}'s `fmu` in the body of the class. It cannot be changed.")
        model = load_model(self.__folder / Path(self.fmu).expanduser())
        self._take_declared_numbers(parameters, model.variables)
        self.one_per_process |= bool(model.interface.canBeInstantiatedOnlyOncePerProcess)
        return _Unit(self, model, parameters)


class _Unit:
    def __init__(self, env: FmuEnv, model: Model, given: Mapping[str, Any]) -> None:
        self._env, self._model = env, model
        defaults = Parameters(model.path.name, model.variables, frozenset(env.inputs))
        self._parameters = defaults.updated(given)
        self._connect(self._parameters)
        self._substeps = _substeps(model, env.step_size)
        self._simulation: Any = None

    def named(self) -> dict[str, Any]:
        return self._parameters.named()

    def update(self, values: Mapping[str, Any]) -> None:
        parameters = self._parameters.updated(values)
        if parameters.sizes != self._parameters.sizes:
            self._connect(parameters)
        self._parameters = parameters

    def start(
        self, rng: np.random.Generator, drawn: Mapping[str, Any], options: Mapping[str, Any]
    ) -> list[float]:
        from quickstudy.plants.adapters.fmu import simulation  # it needs FMPy

        env, model, parameters = self._env, self._model, self._parameters
        if drawn:
            parameters = parameters.over(parameters.updated(drawn))
        parameters = parameters.updated(options)
        if parameters.sizes != self._parameters.sizes:
            raise InputError(
                "A structural parameter may change the spaces, so it cannot be set for one episode "
                "alone. Make it an ordinary key, or a keyword of the constructor."
            )
        self._substeps = _substeps(model, env.step_size)
        if self._simulation is None:
            kind = simulation.Simulation if model.has_solver else simulation.ModelExchange
            self._simulation = kind(model, env.one_per_process, env.reuse_instance)
        starts = {variable.slot: (variable, value) for variable, value in self._inputs.starts}
        self._simulation.start({**starts, **parameters.given}.values())
        return self._read({})

    def advance(self, action: Any, values: dict[str, Any]) -> tuple[list[float], bool]:
        inputs = self._inputs.values_of(action)
        ended = self._simulation.advance(inputs, *self._substeps)
        values.update((x.name, value if value.ndim else value.item()) for x, value in inputs)
        return self._read(values), ended

    def close(self) -> None:
        if self._simulation is not None:
            self._simulation.close()

    def _read(self, values: dict[str, Any]) -> list[float]:
        flat = []
        for variable, shape in self._outputs:
            value = self._simulation.read(variable, shape)
            values[variable.name] = value if value.ndim else value.item()
            flat += value.astype(float).ravel().tolist()
        return flat

    def _connect(self, parameters: Parameters) -> None:
        inputs = _Inputs(self._env.inputs, parameters)
        self._inputs, self._outputs = inputs, _output_ports(self._env.outputs, parameters)
        self.action_space = inputs.space
        self.action_names, self.output_names = (
            [
                name
                for x, shape in ports
                for name in indexed(x.name, shape if math.prod(shape) > 1 else ())
            ]
            for ports in (inputs.ports, self._outputs)
        )
        # PythonFMU declares no derivatives, so whatever else has a start value counts as a state.
        variables = parameters.variables.values()
        settable = [x for x in variables if x.has_start and x.dtype.kind == "f"]
        states = [x for x in settable if x.is_state]
        states = states or [x for x in settable if x.causality in ("output", "local")]
        self.state_names = [x.name for x in {x.slot: x for x in reversed(states)}.values()][::-1]


def _substeps(model: Model, step_size: Any) -> tuple[float, int]:
    """The size of a communication step, and how many make one step of the environment."""
    flags, file = model.interface, model.path.name
    own = float(getattr(flags, "fixedInternalStepSize", 0) or 0) or model.default("stepSize")
    step_size = positive_step(file, own if step_size is None else step_size)
    if not (own and model.has_solver):
        return step_size, 1
    count = round(step_size / own)
    fits = math.isclose(count * own, step_size, rel_tol=1e-6)
    if flags.canHandleVariableCommunicationStepSize and (
        fits or not flags.fixedInternalStepSize or count >= _MANY_INTERNAL_STEPS
    ):
        return step_size, 1
    if not fits:
        raise InputError(
            f"{file} steps by {own:g}. Make `step_size` a multiple of that, not {step_size:g}."
        )
    return own, count
