"""A plant's equations, from an `OdeEnv`'s own methods or from its python-control system."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.plants.adapters.declared import positive_step
from quickstudy.plants.adapters.ode.solvers import Adaptive, Discrete, Equation, Linear, Solver
from quickstudy.plants.keys.parameters import right_names


class System(NamedTuple):
    states: list[str]
    inputs: list[str]
    outputs: list[str]
    update: Equation  # the derivative, or of a discrete system the next state
    output: Equation | None = None  # None gives the states
    parameters: Mapping[str, Any] = {}
    matrices: tuple[np.ndarray, np.ndarray] | None = None  # A and B, if it is linear
    dt: float | bool = 0  # of a discrete system. True is one update for each step.

    def solver(
        self, p: Mapping[str, Any], step_size: float, tolerance: float, sizes: np.ndarray
    ) -> Solver:
        if self.dt:
            dt = step_size if self.dt is True else self.dt
            if not math.isclose(round(step_size / dt) * dt, step_size, rel_tol=1e-6):
                raise InputError(
                    f"The system steps by {dt:g}. Make `step_size` a multiple of that, not "
                    f"{step_size:g}."
                )
            return Discrete(self.update, p, dt, round(step_size / dt))
        if self.matrices:
            return Linear(*self.matrices, step_size)
        return Adaptive(self.update, p, step_size, tolerance, sizes, len(self.inputs))

    def step_size(self, owner: str, given: Any) -> float:
        return positive_step(owner, self.dt if given is None and self.dt is not True else given)


def is_control_system(value: Any) -> bool:
    return any(cls.__name__ == "InputOutputSystem" for cls in type(value).__mro__)


def system_of(env: Any, p: Mapping[str, Any]) -> System:
    """`p` matters only where `system` is a method."""
    name, states, outputs = type(env).__name__, list(env.states or ()), list(env.outputs or ())
    has_derivative, has_output = (callable(getattr(env, x, None)) for x in ("derivative", "output"))
    if has_derivative == (env.system is not None):
        raise InputError(
            f"{name} needs either a method derivative(self, t, x, u, p), or a python-control "
            "system, as in: system = control.tf([2], [50, 1])"
        )
    if not has_derivative:
        return _renamed(_from_control(name, _built(env, p)), states, list(env.inputs), outputs)
    env._require_declared("states", Mapping, '{"level": (0.5, 2.0)}')
    for method in ("derivative", "output")[: 1 + has_output]:
        try:
            inspect.signature(getattr(env, method)).bind(*range(4))
        except TypeError:
            raise InputError(f"Write {name}'s method as {method}(self, t, x, u, p).") from None
    if not has_output:
        return System(states, list(env.inputs), states, env.derivative)
    env._require_declared("outputs", list | tuple, '["flow"]')
    return System(states, list(env.inputs), outputs, env.derivative, env.output)


def _built(env: Any, p: Mapping[str, Any]) -> Any:
    if is_control_system(system := env.system) or not callable(system):
        return system
    takes_self = len(inspect.signature(function := getattr(system, "__func__", system)).parameters)
    return system(p) if takes_self > 1 else function(p)


def _from_control(owner: str, system: Any) -> System:
    if is_control_system(system) and hasattr(system, "num"):
        try:
            system = system.to_ss()
        except Exception as error:  # python-control raises several kinds
            raise InputError(
                f"{owner}'s transfer function has no state-space form: {error}. Give it as "
                "control.ss, and dead time as --action-delay."
            ) from error
    if not (is_control_system(system) and getattr(system, "nstates", None)):
        raise InputError(
            f"{owner}'s `system` must be python-control's nlsys, ss or tf, with at least one "
            f"state, and not {system!r}."
        )
    names = (list(getattr(system, f"{x}_labels")) for x in ("state", "input", "output"))
    states, inputs, outputs = names
    dt = system.dt or 0
    if hasattr(system, "A"):
        a, b, c, d = (np.array(getattr(system, x), float) for x in "ABCD")
        update: Equation = lambda t, x, u, p: a.dot(x) + b.dot(u)  # noqa: E731
        output: Equation = lambda t, x, u, p: c.dot(x) + d.dot(u)  # noqa: E731
        return System(states, inputs, outputs, update, output, {}, (a, b), dt)
    if hasattr(system, "syslist"):  # an interconnection passes the parameters on to its parts
        equations = system.dynamics, system.output
    else:
        equations = system.updfcn, system.outfcn
        outputs = outputs or states
    return System(states, inputs, outputs, *equations, _parameters(system), None, dt)


def _parameters(system: Any) -> dict[str, Any]:
    parts = map(_parameters, getattr(system, "syslist", ()))
    return {key: x for own in (*parts, system.params or {}) for key, x in own.items()}


def _renamed(system: System, states: list[str], inputs: list[str], outputs: list[str]) -> System:
    """The class's names stand for the system's in order, if they are as many and all new."""

    def chosen(own: list[str], given: Sequence[str], what: str, others: Sequence[str] = ()) -> Any:
        unknown = [name for name in given if name not in (*own, *others)]
        if len(unknown) == len(given) == len(own):
            return list(given)
        if unknown:
            raise InputError(
                f"The system has no {what} {unknown[0]!r}."
                + right_names(unknown[0], own, f"{what}s")
                + " Use those names, or give each a new one, in order."
            )
        return own

    states = chosen(system.states, states, "state")
    return system._replace(
        states=states,
        inputs=chosen(system.inputs, inputs, "input"),
        outputs=chosen(system.outputs, outputs, "output", states),
    )
