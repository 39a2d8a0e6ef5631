"""The meta-gradient and the curvature, against float64 finite differences of a NumPy oracle."""

import jax
import numpy as np
import pytest
from helpers import key
from scipy.special import log_softmax

from quickstudy.core.spaces import Box, Choices
from quickstudy.core.types import Spec
from quickstudy.learning.arrays import flatten
from quickstudy.learning.policy import Policy
from quickstudy.methods.meta import promp
from quickstudy.methods.meta.maml import Learner, inner_step, meta_objective
from quickstudy.methods.meta.rounds import Round
from quickstudy.methods.policy_gradient import Batch
from quickstudy.methods.task_groups import copy_for_tasks

TASKS, INNER_LR = 2, 0.3
BOX = Box((2,), (-1.0,), (1.0,), "float32")
CHOICES = Choices("MultiDiscrete", (2,), (3, 3), (0, 0), "int64")


@pytest.fixture(autouse=True)
def _float64():
    jax.config.update("jax_enable_x64", True)  # for the whole process: tasks run in threads
    yield
    jax.config.update("jax_enable_x64", False)


class Case:
    def __init__(self, space, steps=1, learned_rates=False, first_order=False, rows=12, **network):
        rng = np.random.default_rng(0)
        hidden, activation = network.get("hidden", (4, 3)), network.get("activation", "tanh")
        inputs = network.get("inputs", 2)
        seen = Box((inputs,), (-1.0,), (1.0,), "float32")
        policy = Policy(Spec(seen, space, 1), hidden, activation, key=key())
        policy = jax.tree.map(lambda x: np.float64(x) + 0.2 * rng.normal(size=x.shape), policy)
        rates = jax.tree.map(lambda x: rng.normal(INNER_LR, 0.2, x.shape), policy)
        self.learner = Learner(policy, rates if learned_rates else None, INNER_LR, first_order)
        self.vector = flatten(self.learner)[0]
        self.policy, self.policy_layout = policy, flatten(policy)[1]

        def batch():
            shape = (TASKS, rows)
            action = (
                rng.normal(size=(*shape, 2)) if space is BOX else rng.integers(0, 3, (*shape, 2))
            )
            valid = np.arange(rows) < [[rows], [rows - 5]]
            obs, log_prob = rng.normal(size=(*shape, inputs)), rng.normal(-2, 0.1, shape)
            return Batch(obs, action, log_prob, rng.normal(size=shape), valid)

        self.batches = [batch() for _ in range(steps + 1)]  # the supports, then the query

    def objective(self, curvature_fraction=1.0, credits=None):
        policies, rounds = copy_for_tasks(self.policy, TASKS), []
        for support in self.batches[:-1]:
            step = jax.vmap(inner_step, (0, None, 0))(policies, self.learner.rates, support)
            rounds.append(Round(policies, None, support, step.gradient))
            policies = step.policy
        rounds.append(Round(policies, None, self.batches[-1]))
        return meta_objective(self.learner, rounds, credits, curvature_fraction)

    def distribution(self, theta, obs):
        """Written for complex numbers too, whose imaginary part carries an exact derivative."""
        policy = self.policy_layout.unflatten(theta)
        *hidden, last = zip(policy.network.weights, policy.network.biases, strict=True)
        for weight, bias in hidden:
            obs = obs @ weight + bias
            obs = np.tanh(obs) if policy.network.activation == "tanh" else obs * (obs.real > 0)
        return obs @ last[0] + last[1], policy.log_std

    def log_probs(self, theta, batch):
        out, log_std = self.distribution(theta, batch.obs)
        if log_std is not None:
            z = (batch.action - out) / np.exp(log_std)
            return (-(z**2) / 2 - log_std - np.log(2 * np.pi) / 2).sum(axis=1)
        odds = np.exp(out.reshape(-1, 2, 3))
        chosen = np.take_along_axis(odds, batch.action[..., None], axis=2)[..., 0]
        return np.log(chosen / odds.sum(axis=2)).sum(axis=1)

    def task_batches(self, task):
        return [Batch(*(x[task][batch.valid[task]] for x in batch)) for batch in self.batches]

    def adapted(self, vector, task, gradients_at=None):
        size = sum(np.prod(shape) for shape in self.policy_layout.shapes)
        theta, rates = vector[:size], vector[size:] if len(vector) > size else INNER_LR
        for support in self.task_batches(task)[:-1]:
            at = theta if gradients_at is None else gradients_at[:size]
            nudged = (at + 1e-30j * unit for unit in np.eye(size))
            losses = [-np.mean(self.log_probs(x, support) * support.advantage) for x in nudged]
            theta = theta - rates * np.imag(losses) / 1e-30
        return theta

    def loss(self, vector, **frozen):
        total = 0
        for task in range(TASKS):
            query = self.task_batches(task)[-1]
            log_probs = self.log_probs(self.adapted(vector, task, **frozen), query)
            total -= np.mean(np.exp(log_probs - query.log_prob) * query.advantage)
        return total / TASKS

    def kl(self, vector, **frozen):
        total = 0
        for task in range(TASKS):
            obs = self.task_batches(task)[-1].obs
            old, old_log_std = self.distribution(self.adapted(self.vector, task), obs)
            new, log_std = self.distribution(self.adapted(vector, task, **frozen), obs)
            if log_std is None:
                old, new = (log_softmax(x.reshape(-1, 2, 3), axis=2) for x in (old, new))
                terms = np.exp(old) * (old - new)
            else:
                spread = np.exp(2 * old_log_std) + (old - new) ** 2
                terms = log_std - old_log_std + spread / (2 * np.exp(2 * log_std)) - 0.5
            total += terms.sum() / len(obs)
        return total / TASKS


CASES = {
    "gaussian": {"space": BOX},
    "categorical": {"space": CHOICES},
    "three steps": {"space": BOX, "steps": 3},
    "meta-sgd": {"space": BOX, "steps": 2, "learned_rates": True},
    "relu": {"space": BOX, "activation": "relu", "hidden": (5, 4, 3)},
    "one hidden layer": {"space": CHOICES, "hidden": (4,)},
    "many inputs": {"space": BOX, "inputs": 17},
    "linear": {"space": BOX, "hidden": ()},
    "first order": {"space": BOX, "first_order": True},
    "first order meta-sgd": {"space": CHOICES, "first_order": True, "learned_rates": True},
}


@pytest.mark.parametrize("name", CASES)
def test_gradient_and_curvature_match_finite_differences(name):
    case = Case(**CASES[name])
    objective = case.objective()
    theta, rng = case.vector, np.random.default_rng(1)
    frozen = {"gradients_at": theta} if case.learner.first_order else {}
    assert objective.loss == pytest.approx(case.loss(theta), rel=1e-9)

    for _ in range(2):
        u, v = rng.normal(size=(2, len(theta)))
        h = 1e-6
        slope = (case.loss(theta + h * u, **frozen) - case.loss(theta - h * u, **frozen)) / (2 * h)
        assert objective.gradient @ u == pytest.approx(slope, rel=1e-6)

        h = 1e-5
        corners = [
            a * b * case.kl(theta + h * (a * u + b * v), **frozen) for a in (1, -1) for b in (1, -1)
        ]
        assert u @ objective.curvature_product(v) == pytest.approx(
            sum(corners) / (4 * h * h), rel=1e-4
        )

    moved = theta + 0.01 * u
    assert objective.loss_and_kl(moved) == pytest.approx((case.loss(moved), case.kl(moved)))
    assert objective.loss_and_kl(theta)[1] == pytest.approx(0, abs=1e-12)


def test_first_order_gradient_differs_from_the_true_one():
    cases = [Case(BOX, first_order=flag) for flag in (False, True)]
    exact, rough = (case.objective().gradient for case in cases)
    assert np.linalg.norm(exact - rough) > 0.05 * np.linalg.norm(exact)


def test_padding_reaches_neither_gradient_nor_curvature():
    case = Case(BOX)
    clean = case.objective()
    expected = clean.gradient, clean.curvature_product(case.vector)
    for batch in case.batches:
        for field in batch[:-1]:
            field[~batch.valid] = 1e6
    dirty = case.objective()
    np.testing.assert_allclose((dirty.gradient, dirty.curvature_product(case.vector)), expected)


def test_sampled_curvature_estimates_the_exact_one():
    case = Case(BOX, rows=4000)
    support = case.batches[0]
    # A signal in the advantages, so that the inner step goes somewhere.
    case.batches[0] = support._replace(advantage=support.advantage * 0.2 + support.action[..., 0])
    exact, sampled = (case.objective(share) for share in (1.0, 0.25))

    np.testing.assert_array_equal(sampled.gradient, exact.gradient)
    expected, found = (each.curvature_product(case.vector) for each in (exact, sampled))
    assert 0 < np.linalg.norm(found - expected) < 0.2 * np.linalg.norm(expected)


@pytest.mark.parametrize("learned_rates", [False, True])
def test_the_inner_step_takes_one_rate_or_one_for_each_parameter(learned_rates):
    case = Case(BOX, learned_rates=learned_rates)
    step = inner_step(case.policy, case.learner.rates, case.task_batches(1)[0])
    np.testing.assert_allclose(flatten(step.policy)[0], case.adapted(case.vector, 1))


def slope(function, vector, direction, step=1e-6):
    return (function(vector + step * direction) - function(vector - step * direction)) / (2 * step)


def test_e_maml_adds_the_credit_for_the_supports():
    case, credits = Case(BOX), np.array([0.7, -1.3])

    def loss(vector):
        supports = [case.task_batches(task)[0] for task in range(TASKS)]
        means = [case.log_probs(vector, support).mean() for support in supports]
        return case.loss(vector) - np.mean(credits * means)

    objective = case.objective(credits=credits)
    direction = np.random.default_rng(1).normal(size=case.vector.shape)
    assert objective.gradient @ direction == pytest.approx(slope(loss, case.vector, direction))
    moved = case.vector + 0.01 * direction
    assert objective.loss_and_kl(moved)[0] == pytest.approx(loss(moved))


def test_promp_differentiates_through_an_importance_weighted_inner_step():
    case, coefficients = Case(BOX), promp.Coefficients(INNER_LR, 0.3, 0.5)
    support, query = case.task_batches(1)

    def loss(theta):
        nudged = (theta + 1e-30j * unit for unit in np.eye(len(theta)))
        gains = [np.exp(case.log_probs(x, support) - support.log_prob) for x in nudged]
        adapted = theta + INNER_LR * np.imag(np.mean(gains * support.advantage, axis=1)) / 1e-30
        ratios = np.exp(case.log_probs(adapted, query) - query.log_prob)
        gain = np.minimum(ratios * query.advantage, np.clip(ratios, 0.7, 1.3) * query.advantage)
        (old, old_log_std), (new, log_std) = (
            case.distribution(x, support.obs) for x in (case.vector, theta)
        )
        spread = np.exp(2 * old_log_std) + (old - new) ** 2
        kl = log_std - old_log_std + spread / (2 * np.exp(2 * log_std)) - 0.5
        return -gain.mean() + 0.5 * kl.sum(axis=1).mean()

    padded = jax.tree.map(lambda x: x[1], case.batches)
    old = [jax.vmap(case.policy)(padded[0].obs)]
    direction, offset = np.random.default_rng(1).normal(size=(2, len(case.vector)))
    moved = case.vector + 0.05 * offset  # as in the later steps of an iteration
    (value, _), gradient = jax.jit(jax.value_and_grad(promp.outer_loss, has_aux=True))(
        case.policy_layout.unflatten(moved), coefficients, padded[:1], padded[1], old
    )
    assert value == pytest.approx(loss(moved))
    assert flatten(gradient)[0] @ direction == pytest.approx(slope(loss, moved, direction))
