import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize

from quickstudy.methods.imitation.mcpo import squared_mmd
from quickstudy.methods.trust_region import (
    Case,
    Constraint,
    Surrogate,
    TrustRegionOptions,
    constrained_step,
    linearized_step,
    trust_region_step,
)

DELTA = 0.5
SETTINGS = TrustRegionOptions(max_kl=DELTA, cg_steps=10, cg_damping=0.0)


@settings(max_examples=300)
@given(
    st.integers(0, 10**6),
    st.integers(1, 5),
    st.sampled_from(["any", "any", "no reward", "flat", "parallel", "opposed"]),
    st.sampled_from([-1.5, -0.99, -0.5, 0.0, 0.3, 0.99, 1.5]),
)
def test_the_step_is_what_a_general_optimizer_finds(seed, size, kind, reach):
    rng = np.random.default_rng(seed)
    root, (g, b) = rng.standard_normal((size, size)), rng.standard_normal((2, size))
    fisher = root @ root.T + 0.3 * np.eye(size)
    g = {"no reward": 0 * g, "parallel": 2 * b, "opposed": -2 * b}.get(kind, g)
    c = reach * np.sqrt(2 * DELTA * b @ np.linalg.solve(fisher, b))
    b = 0 * b if kind == "flat" else b

    def solve(vector):
        return np.linalg.solve(fisher, vector), vector @ np.linalg.solve(fisher, vector)

    case, step = linearized_step(g, b, c, DELTA, solve)
    if reach < -1 or (kind == "flat" and reach < 0):
        assert case == Case.INFEASIBLE and not step.any()
        return
    limits = [lambda x: c - b @ x, lambda x: DELTA - x @ fisher @ x / 2]
    constraints = [{"type": "ineq", "fun": each} for each in limits]
    best = minimize(
        lambda x: g @ x, np.zeros(size), method="SLSQP", constraints=constraints, tol=1e-9
    )
    assert min(each(step) for each in limits) > -1e-9
    assert g @ step == pytest.approx(best.fun, abs=1e-4)
    assert case == Case.SLACK or b @ step == pytest.approx(c)


def problem(gradient=(1.0, 0.0)):
    g = np.array(gradient)
    return Surrogate(np.zeros(2), 0.0, g, lambda x: x, lambda x: (g @ x, x @ x))


def test_a_slack_constraint_gives_trpos_step():
    case, step = constrained_step(SETTINGS, problem(), Constraint(0, np.ones(2), 9, np.sum))
    expected = trust_region_step(SETTINGS, problem())
    assert case == Case.SLACK and 0 < step.fraction == expected.fraction < 1
    np.testing.assert_array_equal(step.parameters, expected.parameters)


def test_the_line_search_checks_the_true_constraint():
    """Its gradient is zero here, so the linear model allows any step."""
    bowl = Constraint(0.0, np.zeros(2), 0.01, lambda x: x @ x)
    _, step = constrained_step(SETTINGS, problem(), bowl)
    assert 0.005 < bowl.at(step.parameters) <= 0.01


def test_from_outside_the_loss_may_rise():
    slope = Constraint(0.5, np.array([-1.0, 0]), 0.0, lambda x: 0.5 - x[0])
    case, step = constrained_step(SETTINGS, problem(), slope)
    assert case == Case.ACTIVE and step.parameters == pytest.approx([0.5, 0])


@pytest.mark.parametrize(("g", "b", "value"), [(np.nan, 1, 0), (1, np.inf, 0), (1, 1, np.nan)])
def test_a_non_finite_step_changes_nothing(g, b, value):
    constraint = Constraint(value, np.array([b, 0.0]), 0.1, np.sum)
    case, step = constrained_step(SETTINGS, problem((g, 0.0)), constraint)
    assert case == Case.NOT_FINITE and not step.parameters.any()


def test_mmd_against_a_slow_loop():
    rng = np.random.default_rng(0)
    states, actions, others = rng.standard_normal((3, 7, 2), np.float32)
    x, y = np.hstack([states, actions]), np.hstack([states, others])

    def mean_kernel(first, second):
        return np.mean([np.exp(-((a - b) ** 2).sum() / 2) for a in first for b in second])

    expected = mean_kernel(x, x) + mean_kernel(y, y) - 2 * mean_kernel(x, y)
    assert squared_mmd(states, actions[None], others) == pytest.approx(expected, abs=1e-6)
    assert squared_mmd(states, others[None], others) == pytest.approx(0, abs=1e-6)
