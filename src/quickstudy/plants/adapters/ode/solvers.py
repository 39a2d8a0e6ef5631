"""Advance a system's state by one sample, with the input held."""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Protocol

import numpy as np

from quickstudy.plants.adapters.ode.tracing import traced

Equation = Callable[[float, np.ndarray, np.ndarray, Mapping[str, Any]], Any]

_MOST_EXPLICIT_STEPS, _MOST_IMPLICIT_STEPS = 20, 20_000  # in one sample
_STIFF_SAMPLES = 16  # before the explicit method is tried again
_ABSOLUTE = 1e-3  # below this share of a state's usual size, the tolerance is absolute


class Solver(Protocol):
    def advance(self, t: float, x: np.ndarray, u: np.ndarray) -> np.ndarray: ...


def numbers(result: Any) -> np.ndarray:
    """An equation's result as a vector. An entry may be an array, as `u - x[0]` is."""
    try:
        return np.asarray(result, float).ravel()
    except ValueError:
        return np.hstack(result).astype(float)


class Linear:
    """x' = Ax + Bu exactly, by the matrix exponential (Van Loan 1978)."""

    def __init__(self, a: np.ndarray, b: np.ndarray, step_size: float) -> None:
        from scipy.linalg import expm  # slow to import

        both = np.zeros((sum(b.shape),) * 2)
        both[: len(a)] = np.hstack([a, b])
        self._a, self._b = np.hsplit(expm(both * step_size)[: len(a)], [len(a)])

    def advance(self, t: float, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        return self._a.dot(x) + self._b.dot(u)


class Discrete:
    def __init__(self, update: Equation, p: Mapping[str, Any], dt: float, count: int) -> None:
        self._update, self._p, self._dt, self._count = update, p, dt, count

    def advance(self, t: float, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        for number in range(self._count):
            x = numbers(self._update(t + number * self._dt, x, u, self._p))
        return x


class Adaptive:
    """SciPy's Dormand-Prince pair, and its LSODA wherever that gives up, as on a stiff plant.

    `solve_ivp` has the same methods, but spends most of a short step on its own setup.
    """

    def __init__(
        self,
        derivative: Equation,
        p: Mapping[str, Any],
        step_size: float,
        tolerance: float,
        sizes: np.ndarray,
        inputs: int,
    ) -> None:
        from scipy.integrate import ode  # slow to import

        self._derivative, self._p, self._step_size = derivative, p, step_size
        self._rtol, self._atol = tolerance, tolerance * _ABSOLUTE * sizes
        self._floor, self._stiff_for = np.full(len(sizes), -np.inf), 0
        self._traced = traced(derivative, len(sizes), inputs, p)
        self._raised: BaseException | None = None
        self._explicit = ode(self._rates).set_integrator(
            "dopri5",
            rtol=tolerance,
            atol=self._atol.min(),
            first_step=step_size,
            nsteps=_MOST_EXPLICIT_STEPS,
        )
        self._explicit.set_initial_value(sizes)
        # Giving up is handled here. `catch_warnings` around each step would slow it.
        warnings.filterwarnings("ignore", r"dopri5: |.*Run with full_output")

    def advance(self, t: float, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):  # a trial point may lie outside the equations' domain
            if self._stiff_for:
                self._stiff_for -= 1
                return self._implicit(t, x, u)
            solver, self._raised, self._u, self._listed = self._explicit, None, u, u.tolist()
            if self._traced:
                self._check_trace(t, x)
            if solver.y is not x:  # otherwise it goes on with the step size that it has found
                solver.set_initial_value(x, t)
            solver.t = t
            after = solver.integrate(t + self._step_size)
            if self._raised and not isinstance(self._raised, Exception):  # such as Ctrl-C
                raise self._raised
            # If an exception matters, LSODA meets it again.
            if solver.successful() and math.isfinite(sum(after.tolist())):
                return after
            self._stiff_for = _STIFF_SAMPLES
            return self._implicit(t, x, u)

    def _rates(self, t: float, x: np.ndarray) -> Any:
        """This is the hot path. SciPy takes a list of numbers, or an array."""
        try:
            if self._traced:
                return self._traced(t, x.tolist(), self._listed)
            return self._own_rates(t, x)
        except BaseException as error:  # SciPy would garble it
            self._raised = error
            return np.full(len(x), np.nan)

    def _own_rates(self, t: float, x: np.ndarray) -> list[float]:
        found = self._derivative(t, x, self._u, self._p)
        if type(found) is np.ndarray and found.shape == x.shape:
            return found.tolist()
        if type(found) in (list, tuple) and len(found) == len(x):
            return [each.item() if type(each) is np.ndarray else float(each) for each in found]
        return numbers(found).reshape(x.shape).tolist()

    def _check_trace(self, t: float, x: np.ndarray) -> None:
        """The trace is dropped if the derivative reads something that has changed since."""
        with suppress(ArithmeticError, TypeError, ValueError):  # which the solver will meet too
            ours, theirs = self._rates(t, x), self._own_rates(t, x)
            if any(abs(a - b) > 1e-9 * abs(b) for a, b in zip(ours, theirs, strict=True)):
                self._traced = None

    def _implicit(self, t: float, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        from scipy.integrate import odeint

        end = t + self._step_size
        (_, after), report = odeint(
            self._within_domain,
            x,
            (t, end),
            (u,),
            rtol=self._rtol,
            atol=self._atol,
            tcrit=[end],
            mxstep=_MOST_IMPLICIT_STEPS,
            full_output=True,
            tfirst=True,
        )
        # LSODA also reports success where its step has shrunk to nothing.
        is_done = report["message"] == "Integration successful." and report["hu"][0] > 0
        if not (is_done and np.isfinite(after).all()):
            raise FloatingPointError(
                f"The equations cannot be integrated from x={x.tolist()} with u={u.tolist()}, at "
                f"time {t:g}. A state may grow without bound, the derivative may be NaN there, or "
                "it may switch back and forth, as sign(x) does: write tanh(x / 0.01) for that."
            )
        return np.maximum(after, self._floor)

    def _within_domain(self, t: float, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        """A state stops at zero if the equations have no value below, as for a tank's sqrt(h)."""
        negative, error = np.flatnonzero(x < 0).tolist(), None
        for stopped in ([], *([place] for place in negative), negative):
            floor = self._floor.copy()
            floor[stopped] = 0
            try:
                rate = numbers(self._derivative(t, np.maximum(x, floor), u, self._p))
            except (ArithmeticError, TypeError, ValueError) as raised:  # as `math` raises them
                error = error or raised
                continue
            if np.isfinite(rate).all():
                self._floor = floor
                return rate
        if error is not None:
            raise error
        return rate
