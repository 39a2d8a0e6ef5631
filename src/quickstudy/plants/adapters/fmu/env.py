"""`FmuEnv`, and how an FMU's variables become its actions and observations."""

import math
import os
import sys
import traceback
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

from quickstudy.core.errors import InputError
from quickstudy.plants.adapters.fmu.model import Model, load_model
from quickstudy.plants.adapters.fmu.variables import Parameters, Shape, Variable, right_names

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
        self._ports: list[Port] = []
        bounds = []
        for name, ends in ranges.items():
            if name not in known:
                raise InputError(
                    f"{parameters.file} has no input {name!r}."
                    + right_names(name, known, "inputs and tunable parameters")
                )
            self._ports.append((known[name], parameters.shape(known[name])))
            bounds.append(_bounds(*self._ports[-1], ends))
        self._low, self._high = low, high = np.concatenate(bounds, axis=1)
        # The FMU's own start values that lie outside their ranges, moved to the nearer end.
        own = [np.resize(0 if x.start is None else x.start, shape) for x, shape in self._ports]
        moved = zip(self.values_of(np.concatenate(own, axis=None, dtype=float)), own, strict=True)
        self.starts = [(x, value) for (x, value), start in moved if np.any(value != start)]

        self.space: spaces.Space[Any]
        counts = high - low + 1
        is_whole = [x.dtype.kind != "f" for x, shape in self._ports for _ in np.ndindex(shape)]
        if not all(is_whole) or counts.max() > _MOST_CHOICES:
            self.space = MixedBox(low, high, tuple(np.flatnonzero(is_whole).tolist()))
        elif counts.size == 1:
            self.space = spaces.Discrete(int(counts[0]), start=int(low[0]))
        else:
            self.space = spaces.MultiDiscrete(counts.astype(int), start=low.astype(int))

    def values_of(self, action: Any) -> list[tuple[Variable, np.ndarray]]:
        flat = np.asarray(action, float).reshape(self._low.shape).clip(self._low, self._high)
        values, start = [], 0
        for variable, shape in self._ports:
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


class FmuEnv(gymnasium.Env[np.ndarray, Any]):
    """An FMI 2 or 3 co-simulation FMU. Give it `fmu`, `inputs`, `outputs` and `reward`.

    A keyword argument sets a parameter of the FMU, or else a number that the class declares.
    """

    fmu: str | os.PathLike[str]  # a relative path starts at the class's own file
    inputs: Mapping[str, tuple[Any, Any]]  # the action: each variable with its range
    outputs: Sequence[str]  # the observation: any numeric variables
    step_size: float | None = None  # in the FMU's time; by default its own suggestion
    max_episode_steps: int | None = None
    one_per_process: bool = False  # true as well where the FMU says so
    reuse_instance: bool = False  # whether the FMU's own reset can be relied on
    # Private names are mangled, because a subclass may well have a `_steps` or a `_model`.
    __folder: ClassVar[Path]

    def reward(self, values: Mapping[str, Any]) -> float:
        """After a step. `values` has the inputs and the outputs, by name."""
        raise NotImplementedError

    def terminated(self, values: Mapping[str, Any]) -> bool:
        return False

    def start_values(self, rng: np.random.Generator) -> Mapping[str, Any]:
        """Values for one episode, such as a random first state. A key that is set wins."""
        return {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "fmu" in vars(cls):
            # Found now, because a worker that is sent a script's class has no file for it.
            scopes = (frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe()))
            module = next((each for each in scopes if each.get("__name__") == cls.__module__), {})
            cls.__folder = Path(module.get("__file__", "notebook")).absolute().parent

    def __init__(self, /, *, render_mode: str | None = None, **parameters: Any) -> None:
        self.render_mode = render_mode
        self.__check_declarations()
        self.__model = model = load_model(self.__folder / Path(self.fmu).expanduser())
        for name in parameters.keys() - model.variables.keys():
            declared = getattr(type(self), name, "")
            if isinstance(declared, Real) or name in ("step_size", "max_episode_steps"):
                setattr(self, name, parameters.pop(name))
        flags = model.description.coSimulation
        self.one_per_process = self.one_per_process or flags.canBeInstantiatedOnlyOncePerProcess
        defaults = Parameters(model.path.name, model.variables, frozenset(self.inputs))
        self.__parameters = defaults.updated(parameters)
        self.__connect(self.__parameters)
        self.__substeps = _substeps(model, self.step_size)
        self.__simulation: Any = None
        self.__steps, self.__in_episode = 0, False

    def named_parameters(self) -> Mapping[str, Any]:
        """Every name that can be a key, with its present value."""
        return self.__parameters.named()

    def set_parameters(self, values: Mapping[str, Any]) -> None:
        """Set keys, which hold from the next `reset` on."""
        parameters = self.__parameters.updated(values)
        if parameters.sizes != self.__parameters.sizes:
            self.__connect(parameters)
        self.__parameters = parameters

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """`options` are parameters for this episode alone."""
        from quickstudy.plants.adapters.fmu.simulation import Simulation  # it needs FMPy

        super().reset(seed=seed)
        self.__steps, self.__in_episode = 0, False
        parameters, model = self.__parameters, self.__model
        if drawn := self.start_values(self.np_random):
            parameters = parameters.over(parameters.updated(drawn))
        parameters = parameters.updated(options or {})
        if parameters.sizes != self.__parameters.sizes:
            raise InputError(
                "A structural parameter may change the spaces, so it cannot be set for one episode "
                "alone. Make it an ordinary key, or a keyword of the constructor."
            )
        self.__substeps = _substeps(model, self.step_size)
        if self.__simulation is None:
            self.__simulation = Simulation(model, self.one_per_process, self.reuse_instance)
        starts = {variable.slot: (variable, value) for variable, value in self.__inputs.starts}
        self.__simulation.start({**starts, **parameters.given}.values())
        observation = _flat(self.__read())
        self.__in_episode = True
        return observation, {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not self.__in_episode:
            raise gymnasium.error.ResetNeeded("The FMU is not running. Call reset first.")
        inputs = self.__inputs.values_of(action)
        self.__in_episode = False  # in case the FMU fails
        ended = self.__simulation.advance(inputs, *self.__substeps)
        outputs = self.__read()
        self.__steps, self.__in_episode = self.__steps + 1, not ended
        observation = _flat(outputs)
        values = _Values((x.name, v if v.ndim else v.item()) for x, v in (*inputs, *outputs))
        reward, terminated = self.reward(values), bool(self.terminated(values)) or ended
        truncated = not terminated and self.__steps >= (self.max_episode_steps or math.inf)
        return observation, reward, terminated, truncated, {}

    def close(self) -> None:
        self.__in_episode = False
        if self.__simulation is not None:
            self.__simulation.close()

    def __read(self) -> list[tuple[Variable, np.ndarray]]:
        return [(each, self.__simulation.read(each, shape)) for each, shape in self.__outputs]

    def __connect(self, parameters: Parameters) -> None:
        inputs, outputs = _Inputs(self.inputs, parameters), _output_ports(self.outputs, parameters)
        self.__inputs, self.__outputs, self.__in_episode = inputs, outputs, False
        size = sum(math.prod(shape) for _, shape in outputs)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (size,), np.float64)
        self.action_space = inputs.space

    def __check_declarations(self) -> None:
        name = type(self).__name__
        for declared, kinds, example in (
            ("fmu", (str, os.PathLike), '"tank.fmu"'),
            ("inputs", (Mapping,), '{"valve": (0.0, 1.0)}'),
            ("outputs", (list, tuple), '["level"]'),
        ):
            value = getattr(self, declared, None)
            if not (isinstance(value, kinds) and value):
                raise InputError(f"{name} needs `{declared}`, as in: {declared} = {example}")
        # An FMU is code. Trust is given to the class, so no argument or key may name another.
        if "fmu" in vars(self) or not hasattr(self, "_FmuEnv__folder"):
            raise InputError(f"Give {name}'s `fmu` in the body of the class. It cannot be changed.")
        if type(self).reward is FmuEnv.reward:
            raise InputError(f"{name} needs a method reward(self, values). Define it.")


class _Values(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise InputError(
            f"`values` has no {name!r}: a variable must be in `outputs` to be read."
            + right_names(str(name), self, "names")
        )


def _flat(outputs: list[tuple[Variable, np.ndarray]]) -> np.ndarray:
    return np.concatenate([value for _, value in outputs], axis=None, dtype=float)


def _substeps(model: Model, step_size: Any) -> tuple[float, int]:
    """The size of a communication step, and how many make one step of the environment."""
    flags, file = model.description.coSimulation, model.path.name
    own = float(flags.fixedInternalStepSize or 0) or model.default("stepSize")
    step_size = own if step_size is None else step_size
    if not (isinstance(step_size, Real) and 0 < float(step_size) < math.inf):
        raise InputError(f"Give a positive `step_size`: the time in {file} between two actions.")
    step_size = float(step_size)
    if not own:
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
