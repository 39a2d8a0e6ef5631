import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quickstudy.methods.trust_region import (
    Surrogate,
    TrustRegionOptions,
    conjugate_gradient,
    trust_region_step,
)

seeds = st.integers(0, 2**32 - 1)


def problem(seed):
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(6, 6))
    return root @ root.T + np.eye(6), rng.normal(size=6)


def step(matrix, gradient, loss_and_kl):
    options = TrustRegionOptions(max_kl=0.01, cg_steps=12, cg_damping=0.0)
    surrogate = Surrogate(np.zeros(6), 0.0, gradient, matrix.__matmul__, loss_and_kl)
    return trust_region_step(options, surrogate)


@given(seeds, st.sampled_from([1e-8, 1.0, 1e8]))
def test_conjugate_gradient_solves_the_system_at_any_scale(seed, scale):
    matrix, target = problem(seed)
    solution, _ = conjugate_gradient(matrix.__matmul__, scale * target, 12)
    np.testing.assert_allclose(solution / scale, np.linalg.solve(matrix, target), atol=1e-4)


@given(seeds, st.integers(1, 5))
def test_curvature_is_right_before_convergence(seed, steps):
    matrix, target = problem(seed)
    solution, curvature = conjugate_gradient(matrix.__matmul__, target, steps)
    assert curvature == pytest.approx(solution @ matrix @ solution)


@given(seeds)
def test_step_is_the_optimum_of_the_quadratic_model(seed):
    matrix, gradient = problem(seed)
    found = step(matrix, gradient, lambda x: (gradient @ x, 0.49 * x @ matrix @ x))
    best = -np.sqrt(2 * 0.01 * gradient @ np.linalg.solve(matrix, gradient))
    assert gradient @ found.parameters == pytest.approx(best, rel=1e-4)


@given(seeds, st.floats(1.01, 300))
def test_line_search_ends_where_plain_backtracking_would(seed, underestimate):
    matrix, gradient = problem(seed)
    found = step(matrix, gradient, lambda x: (gradient @ x, underestimate * x @ matrix @ x / 2))
    assert 0 < found.kl < 0.01
    assert found.fraction == next(0.8**j for j in range(15) if underestimate * 0.64**j < 1)


@pytest.mark.parametrize("result", [(1.0, 0.0), (-1.0, 1.0), (np.nan, 0.0), (-1.0, np.nan)])
def test_a_step_that_never_passes_changes_nothing(result):
    found = step(*problem(0), lambda x: result)
    assert found.fraction == 0 and not found.parameters.any()


@pytest.mark.parametrize("value", [0.0, np.nan, np.inf])
def test_a_useless_gradient_changes_nothing(value):
    assert not step(np.eye(6), np.full(6, value), lambda x: (-1.0, 0.0)).parameters.any()
