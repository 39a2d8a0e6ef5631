"""A trust-region step under one more constraint, D(θ) ≤ d, on flat vectors.

With g the loss's gradient, b that of D, c = d − D and F the damped Fisher matrix:

    minimize gᵀx  such that  bᵀx ≤ c  and  ½ xᵀFx ≤ δ

The solution is a mix of u = F⁻¹g and w = F⁻¹b. Below, q = gᵀu, r = bᵀu and s = bᵀw.
"""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from quickstudy.ops.trust_region import Surrogate, TrustRegionStep, line_search, natural_gradient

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
    problem: Surrogate, constraint: Constraint, *, max_kl: float, cg_steps: int, damping: float
) -> tuple[Case, TrustRegionStep]:
    """From inside the constraint a step must stay there, and lower the loss. From outside it need
    only come nearer, since the loss may have to rise."""
    margin = constraint.limit - constraint.value
    case, step = linearized_step(
        problem.gradient,
        constraint.gradient,
        margin,
        max_kl,
        lambda vector: natural_gradient(vector, problem.curvature_product, cg_steps, damping),
    )
    if not np.isfinite(step).all():
        case = Case.NOT_FINITE
    if case == Case.NOT_FINITE or not step.any():
        return case, TrustRegionStep(problem.parameters, 0.0, 0.0)

    def accepts(candidate: np.ndarray, loss: float) -> bool:
        if margin < 0:
            return math.isfinite(loss) and constraint.at(candidate) < constraint.value
        return loss < problem.loss and constraint.at(candidate) <= constraint.limit

    return case, line_search(problem.parameters, step, problem.loss_and_kl, max_kl, accepts)
