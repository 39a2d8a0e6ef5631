"""Trust-region steps on flat vectors: TRPO's (Schulman et al. 2015, appendix C), and MCPO's.

The loops run on the host in float64. All their cost is in the functions that they are given,
which are compiled once each.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import numpy as np

from quickstudy.core.options import option
from quickstudy.core.types import Metrics

_CONVERGED = 1e-10
_BACKTRACK_RATIO = 0.8
_MOST_BACKTRACKS = 15
_MOST_SKIPPED = 4


@dataclass(frozen=True, kw_only=True)
class TrustRegionOptions:
    max_kl: float = option(0.01, "the trust region: the largest mean KL of a step", above=0)
    cg_steps: int = option(10, "conjugate-gradient steps", at_least=1, at_most=1000)
    cg_damping: float = option(0.1, "added to the curvature's diagonal", at_least=0)
    curvature_fraction: float = option(
        0.25, "share of the steps on which the curvature is estimated", above=0, at_most=1
    )


class Surrogate(NamedTuple):
    """The loss, its gradient and the KL's curvature at the present parameters."""

    parameters: np.ndarray
    loss: float
    gradient: np.ndarray
    curvature_product: Callable[[np.ndarray], np.ndarray]
    loss_and_kl: Callable[[np.ndarray], tuple[float, float]]


class TrustRegionStep(NamedTuple):
    parameters: np.ndarray
    kl: float
    fraction: float  # of the full step; 0 if no candidate passed, and nothing changed

    @property
    def metrics(self) -> Metrics:
        return {"kl": float(self.kl), "step_fraction": self.fraction}


def conjugate_gradient(
    product: Callable[[np.ndarray], np.ndarray], target: np.ndarray, steps: int
) -> tuple[np.ndarray, float]:
    """An approximate solution x of Ax = target, and xᵀAx, given only products with A."""
    solution = np.zeros_like(target)
    residual = direction = target
    squared_residual = initial = residual @ residual
    for _ in range(steps):
        if not squared_residual > _CONVERGED * initial:
            break
        image = product(direction)
        curvature = direction @ image
        if not curvature > 0:
            break
        length = squared_residual / curvature
        solution = solution + length * direction
        residual = residual - length * image
        previous, squared_residual = squared_residual, residual @ residual
        direction = residual + squared_residual / previous * direction
    # Ax is target - residual, which saves one more product.
    return solution, float(solution @ (target - residual))


def trust_region_step(options: TrustRegionOptions, problem: Surrogate) -> TrustRegionStep:
    """Follow the natural gradient as far as the loss falls and the measured KL allows."""
    direction, curvature = natural_gradient(options, problem, problem.gradient)
    if not 0 < curvature < math.inf:
        return TrustRegionStep(problem.parameters, 0.0, 0.0)
    step = -math.sqrt(2 * options.max_kl / curvature) * direction
    return line_search(problem, step, options.max_kl, lambda _, loss: loss < problem.loss)


def natural_gradient(
    options: TrustRegionOptions, problem: Surrogate, gradient: np.ndarray
) -> tuple[np.ndarray, float]:
    """F⁻¹g and gᵀF⁻¹g, which is NaN if the gradient is not finite."""
    if not np.isfinite(gradient).all():
        return np.zeros(len(gradient)), math.nan
    return conjugate_gradient(
        lambda vector: problem.curvature_product(vector) + options.cg_damping * vector,
        gradient.astype(np.float64),
        options.cg_steps,
    )


def line_search(
    problem: Surrogate,
    step: np.ndarray,
    max_kl: float,
    accepts: Callable[[np.ndarray, float], bool],
) -> TrustRegionStep:
    """Shorten the step until its KL is within the limit and `accepts(candidate, loss)`."""
    parameters, backtracks = problem.parameters, 0
    while backtracks < _MOST_BACKTRACKS:
        fraction = _BACKTRACK_RATIO**backtracks
        candidate = (parameters + fraction * step).astype(parameters.dtype)
        loss, kl = problem.loss_and_kl(candidate)
        if kl < max_kl and accepts(candidate, loss):
            return TrustRegionStep(candidate, kl, fraction)
        backtracks += _backtracks_needed(kl, max_kl)
    return TrustRegionStep(parameters, 0.0, 0.0)


def _backtracks_needed(kl: float, max_kl: float) -> int:
    """The KL is about quadratic in the step, so candidates that cannot pass are not tried."""
    if not max_kl < kl < math.inf:
        return 1
    return min(math.ceil(math.log(max_kl / kl) / (2 * math.log(_BACKTRACK_RATIO))), _MOST_SKIPPED)


# A trust-region step under one more constraint, D(θ) ≤ d, on flat vectors.
# With g the loss's gradient, b that of D, c = d − D and F the damped Fisher matrix:
#     minimize gᵀx  such that  bᵀx ≤ c  and  ½ xᵀFx ≤ δ
# The solution is a mix of u = F⁻¹g and w = F⁻¹b. Below, q = gᵀu, r = bᵀu and s = bᵀw.

_PARALLEL = 1e-10  # the squared sine of the angle between g and b, below which it is rounding


class Case(IntEnum):
    SLACK = 0  # TRPO's step meets the constraint
    ACTIVE = 1  # the step lies on the constraint's boundary
    INFEASIBLE = 2  # no step in the trust region meets it
    NOT_FINITE = 3


class Constraint(NamedTuple):
    value: float
    gradient: np.ndarray
    limit: float
    at: Callable[[np.ndarray], float]


def linearized_step(
    g: np.ndarray,
    b: np.ndarray,
    c: float,
    delta: float,
    solve: Callable[[np.ndarray], tuple[np.ndarray, float]],
) -> tuple[Case, np.ndarray]:
    """`solve(v)` gives F⁻¹v and vᵀF⁻¹v. The slack case calls it only once."""
    (u, q), nowhere = solve(g), np.zeros(len(g))
    if not (math.isfinite(q) and np.isfinite(b).all()) or math.isnan(c):
        return Case.NOT_FINITE, nowhere
    unconstrained = -math.sqrt(2 * delta / q) * u if q > 0 else nowhere
    if b @ unconstrained <= c:
        return Case.SLACK, unconstrained

    (w, s), r = solve(b), float(b @ u)
    if not math.isfinite(s):
        return Case.NOT_FINITE, nowhere
    if not s > 0 or (c < 0 and c * c > 2 * delta * s):
        return Case.INFEASIBLE if c < 0 else Case.ACTIVE, nowhere
    # Go straight to the boundary, and then downhill along it for the rest of the trust region.
    to_boundary, room = c / s * w, max(2 * delta - c * c / s, 0)
    along, length = u - r / s * w, q - r * r / s
    if not length > _PARALLEL * q:
        return Case.ACTIVE, to_boundary
    return Case.ACTIVE, to_boundary - math.sqrt(room / length) * along


def constrained_step(
    options: TrustRegionOptions, problem: Surrogate, constraint: Constraint
) -> tuple[Case, TrustRegionStep]:
    """From a feasible point a step must stay feasible and lower the loss. From an infeasible one
    it need only lower the violation, since the loss may have to rise."""
    margin = constraint.limit - constraint.value
    solve = partial(natural_gradient, options, problem)
    case, step = linearized_step(
        problem.gradient, constraint.gradient, margin, options.max_kl, solve
    )
    if not np.isfinite(step).all():
        case = Case.NOT_FINITE
    if case == Case.NOT_FINITE or not step.any():
        return case, TrustRegionStep(problem.parameters, 0.0, 0.0)

    def accepts(candidate: np.ndarray, loss: float) -> bool:
        if margin < 0:
            return math.isfinite(loss) and constraint.at(candidate) < constraint.value
        return loss < problem.loss and constraint.at(candidate) <= constraint.limit

    return case, line_search(problem, step, options.max_kl, accepts)
