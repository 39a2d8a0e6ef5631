"""`OdeEnv`: a plant from its differential equations, or from a python-control system."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import gymnasium
import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.options import checked_value
from quickstudy.plants.adapters.declared import DeclaredEnv, ranges
from quickstudy.plants.adapters.ode.solvers import numbers
from quickstudy.plants.adapters.ode.systems import system_of
from quickstudy.plants.keys.parameters import is_numeric, right_names


class OdeEnv(DeclaredEnv):
    """Give it `step_size`, `inputs`, `set_points` or `reward`, and the equations.

    Those are `parameters`, `states` and `derivative(t, x, u, p)`, perhaps with
    `output(t, x, u, p)`. Or they are a python-control `system`, or a method from `p` to one.
    """

    parameters: Mapping[str, Any] | None = None  # the keys, with their usual values
    states: Mapping[str, Any] | None = None  # each starts within its range, or at its one value
    outputs: Sequence[str] = ()  # by default all states, or all of the system's outputs
    system: Any = None
    tolerance: float = 1e-6  # of the integration, relative

    def _declared_plant(self, parameters: dict[str, Any]) -> "_Equations":
        self._take_declared_numbers(parameters, [*(self.parameters or ()), *(self.states or ())])
        return _Equations(self, parameters)


class _Equations:
    def __init__(self, env: OdeEnv, given: Mapping[str, Any]) -> None:
        self._env, self._name = env, (name := type(env).__name__)
        if not isinstance(own := env.parameters or {}, Mapping):
            raise InputError(f'Give {name}\'s `parameters` as a dict, as in {{"area": 1.0}}.')
        if isinstance(env.outputs, str):
            raise InputError(f'Give {name}\'s `outputs` as a list, as in ["{env.outputs}"].')
        starts, bounds = (
            ranges(name, "states", env.states or {}),
            ranges(name, "inputs", env.inputs),
        )
        self._system = system = system_of(env, own)
        env.step_size = system.step_size(name, env.step_size)
        self.state_names, self.action_names = system.states, list(bounds)
        self.output_names = list(env.outputs or system.outputs)
        # A system's input that the controller does not drive is a constant load.
        loads = {each: 0.0 for each in system.inputs if each not in bounds}
        self._usual = {**loads, **system.parameters, **own}
        self._keys: dict[str, Any] = {}  # those that have been set
        self._require_distinct_names()

        self._ranges = np.array([starts.get(each, (0.0, 0.0)) for each in system.states]).T
        self._bounds = list(bounds.values())
        low, high = np.array(self._bounds).T
        if (low == high).any():
            raise InputError(
                f"In `inputs`, give {self.action_names[np.argmax(low == high)]} a range."
            )
        self.action_space: gymnasium.Space[Any] = gymnasium.spaces.Box(low, high, dtype=np.float64)
        self._driven = [system.inputs.index(each) for each in bounds]
        self._is_all_driven = self._driven == list(range(len(system.inputs)))
        self._is_running = False
        self.update(given)

    def named(self) -> dict[str, Any]:
        states = dict(zip(self.state_names, self._ranges.mean(axis=0).tolist(), strict=True))
        return self._usual | states | self._keys

    def update(self, values: Mapping[str, Any]) -> None:
        values = self._checked(values)
        self._keys |= values
        if self._is_running:
            self._prepare(self._p | values)

    def start(
        self, rng: np.random.Generator, drawn: Mapping[str, Any], options: Mapping[str, Any]
    ) -> list[float]:
        states = dict(zip(self.state_names, rng.uniform(*self._ranges), strict=True))
        p = self._usual | states | self._checked(drawn) | self._keys | self._checked(options)
        self._x, self._steps = np.array([p.pop(each) for each in self.state_names], float), 0
        self._prepare(p)
        self._is_running, system = True, self._system
        u = self._inputs(np.zeros(len(self._bounds)))
        for method, equation, names in (
            ("derivative", system.update, system.states),
            ("output", system.output, system.outputs),
        ):
            if equation and len(found := numbers(equation(0.0, self._x, u, self._p))) != len(names):
                raise InputError(
                    f"{self._name}'s {method} gives {len(found)} numbers. It must give one for "
                    f"each of: {', '.join(names)}."
                )
        return self._outputs(u, {})

    def advance(self, action: Any, values: dict[str, Any]) -> tuple[list[float], bool]:
        u = self._inputs(action)
        self._x = self._solver.advance(self._steps * self._step_size, self._x, u)
        self._steps += 1
        values.update(zip(self._system.inputs, u.tolist(), strict=True))
        return self._outputs(u, values), False

    def close(self) -> None:
        self._is_running = False

    def _inputs(self, action: Any) -> np.ndarray:
        entries = zip(np.asarray(action, float).ravel().tolist(), self._bounds, strict=True)
        u = np.array([low if x < low else high if x > high else x for x, (low, high) in entries])
        if not self._is_all_driven:
            u, driven = self._loads.copy(), u
            u[self._driven] = driven
        u.setflags(write=False)  # the solver passes the same one many times
        return u

    def _outputs(self, u: np.ndarray, values: dict[str, Any]) -> list[float]:
        system, x, y = self._system, self._x, self._x
        values.update(zip(system.states, x.tolist(), strict=True))
        if system.output is not None:
            y = numbers(system.output(self._steps * self._step_size, x, u, self._p))
        if system.output is not None or system.outputs != system.states:
            values.update(zip(system.outputs, y.tolist(), strict=True))
        return [values[name] for name in self.output_names]

    def _prepare(self, p: dict[str, Any]) -> None:
        env, self._p = self._env, _Parameters(p)
        if env.system is not None:
            self._system = system_of(env, self._p)
        if self._system.states != self.state_names:
            raise InputError(f"{self._name}'s system must have the same states for all parameters.")
        self._step_size = self._system.step_size(self._name, env.step_size)
        tolerance = checked_value("tolerance", env.tolerance, float, at_least=1e-13, at_most=0.1)
        sizes = np.abs(self._ranges).max(axis=0)
        sizes = np.where(sizes > 0, sizes, 1.0)
        self._solver = self._system.solver(self._p, self._step_size, tolerance, sizes)
        self._loads = np.array([p.get(each, 0.0) for each in self._system.inputs], float)

    def _checked(self, values: Mapping[str, Any]) -> dict[str, Any]:
        known = self.named() if values else {}
        for key, value in values.items():
            if key not in known:
                raise InputError(
                    f"{self._name} has no parameter {key!r}."
                    + right_names(str(key), known, "parameters and states")
                )
            is_number = isinstance(known[key], Real) and not isinstance(known[key], bool)
            if is_number and not (is_numeric(value) and np.ndim(value) == 0):
                raise InputError(f"{self._name}'s {key} takes one number, not {value!r}.")
        return dict(values)

    def _require_distinct_names(self) -> None:
        system = self._system
        for name in self.output_names:
            if name not in (*system.outputs, *system.states):
                raise InputError(
                    f"{self._name} has no state {name!r} to measure."
                    + right_names(str(name), system.states, "states")
                    + " For another quantity, add a method output(self, t, x, u, p)."
                )
        names = [*self._usual, *system.states, *self.action_names]
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(
                f"{self._name} has {twice[0]!r} twice among its parameters, states and inputs. "
                "Rename one."
            )


class _Parameters(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise InputError(
            f"The equations read p[{name!r}], which is not in `parameters`."
            + right_names(str(name), self, "parameters")
        )
