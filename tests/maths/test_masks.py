"""Learning under a mask, against the same problem with the masked action removed."""

import equinox as eqx
import jax
import numpy as np
import pytest
from helpers import key

import quickstudy as qs
from quickstudy.core.masks import flat_mask, masked
from quickstudy.core.spaces import Choices, vector_space
from quickstudy.core.types import Spec
from quickstudy.learning.arrays import flatten
from quickstudy.learning.distributions import entropy_by_row, kl_by_row, log_prob_by_row
from quickstudy.learning.features import ObservationLayout
from quickstudy.learning.policy import Policy
from quickstudy.learning.replay import Transitions
from quickstudy.methods.meta.maml import Learner, inner_step, meta_objective
from quickstudy.methods.meta.rounds import Round
from quickstudy.methods.meta.tesp import conditioned
from quickstudy.methods.off_policy import batches as learning
from quickstudy.methods.off_policy import dqn
from quickstudy.methods.policy_gradient import Batch
from quickstudy.methods.task_groups import copy_for_tasks

SEEN, ROWS = vector_space(2), 12
THREE, FOUR = (Choices("Discrete", (), (n,), (0,), "int64") for n in (3, 4))
MASKED = Spec(masked(SEEN, FOUR), FOUR, 1)


@pytest.fixture
def float64():
    jax.config.update("jax_enable_x64", True)  # for the whole process: tasks run in threads
    yield
    jax.config.update("jax_enable_x64", False)


def noisy_policy(rng, **options):
    policy = Policy(MASKED, (4, 3), "tanh", key=key(), **options)
    return jax.tree.map(lambda x: np.float64(x) + 0.3 * rng.normal(size=x.shape), policy)


def without_last_action(policy):
    *weights, last_weight = policy.network.weights
    *biases, last_bias = policy.network.biases
    leaves = [*weights, last_weight[:, :3], *biases, last_bias[:3]]
    return jax.tree.unflatten(
        jax.tree.structure(Policy(Spec(SEEN, THREE, 1), (4, 3), "tanh", key=key())), leaves
    )


def batch_with(rng, masks):
    action = np.argmax(masks * rng.uniform(0.1, 1, masks.shape), axis=-1)[None, :, None]
    obs = np.hstack([rng.normal(size=(ROWS, 2)), masks])[None]
    valid = (np.arange(ROWS) < ROWS - 2)[None]
    obs[~valid] = 0  # padding, whose mask is empty
    return Batch(obs, action, rng.normal(-1, 0.1, (1, ROWS)), rng.normal(size=(1, ROWS)), valid)


def objective_of(policy, support, query):
    policies = copy_for_tasks(policy, 1)
    step = jax.device_get(jax.vmap(inner_step, (0, None, 0))(policies, 0.3, support))
    rounds = [Round(policies, None, support, step.gradient), Round(step.policy, None, query)]
    return meta_objective(Learner(policy, None, 0.3, False), rounds, None, 1.0), *flatten(policy)


def test_a_masked_distribution_is_that_of_the_other_actions(float64):
    rng = np.random.default_rng(0)
    old, new = noisy_policy(rng), noisy_policy(rng)
    obs, action = rng.normal(size=(ROWS, 2)), rng.integers(3, size=(ROWS, 1))
    inputs = np.hstack([obs, np.tile([1, 1, 1, 0], (ROWS, 1))])

    def measures(old, new):
        return log_prob_by_row(old, action), entropy_by_row(old), kl_by_row(old, new)

    expected = measures(*(jax.vmap(without_last_action(x))(obs) for x in (old, new)))
    np.testing.assert_allclose(measures(*(jax.vmap(x)(inputs) for x in (old, new))), expected)
    # To TESP's policy, the second input is the embedding.
    found = conditioned(old, obs[0, 1:], np.delete(inputs[0], 1)).log_probs[:, :3]
    np.testing.assert_allclose(found, without_last_action(old)(obs[0]).log_probs)


def test_mamls_step_is_that_of_the_problem_without_the_masked_action(float64):
    rng = np.random.default_rng(1)
    policy, direction = noisy_policy(rng), noisy_policy(rng)
    batches = [batch_with(rng, np.tile([1.0, 1, 1, 0], (ROWS, 1))) for _ in range(2)]
    found, _, layout = objective_of(policy, *batches)
    plain = [each._replace(obs=each.obs[..., :2]) for each in batches]
    expected, *_ = objective_of(without_last_action(policy), *plain)

    def reduced(vector):
        return flatten(without_last_action(layout.unflatten(vector)))[0]

    change = flatten(direction)[0]
    assert found.loss == pytest.approx(expected.loss)
    np.testing.assert_allclose(reduced(found.gradient), expected.gradient, atol=1e-9)
    product = expected.curvature_product(reduced(change))
    np.testing.assert_allclose(reduced(found.curvature_product(change)), product, atol=1e-9)


def test_the_curvature_under_changing_masks_is_the_kls_second_difference(float64):
    rng = np.random.default_rng(2)
    masks = (rng.permuted(np.tile([1.0, 1, 0, 0], (ROWS, 1)), axis=1) for _ in range(2))
    objective, vector, _ = objective_of(noisy_policy(rng), *(batch_with(rng, x) for x in masks))
    direction, step = rng.normal(size=len(vector)), 1e-4
    (after, kl), (before, other_kl) = (
        objective.loss_and_kl(vector + sign * step * direction) for sign in (1, -1)
    )
    assert objective.gradient @ direction == pytest.approx((after - before) / (2 * step), 1e-5)
    bend = direction @ objective.curvature_product(direction)
    assert bend == pytest.approx((kl + other_kl) / step**2, 1e-4)


@pytest.mark.parametrize(
    ("next_mask", "best"), [([1, 1, 0, 0], 2), ([0, 0, 1, 1], 8), ([0, 0, 0, 0], 8)]
)
def test_dqns_target_takes_the_best_that_the_next_state_allows(next_mask, best):
    options = qs.DQN(hidden_sizes=(4,), gamma=0.5, reward_scale=1)
    state = options.init(MASKED, key())
    network = jax.tree.map(np.zeros_like, state.learner.target)
    network = eqx.tree_at(lambda x: x.mlp.biases[-1], network, np.float32([1, 2, 4, 8]))
    learner = dqn.Learner(state.learner.network._replace(parameters=network), network, (4,))
    obs, final_obs = (np.float32([[0, 0, *mask]]) for mask in ([1, 0, 1, 0], next_mask))
    steps = Transitions(obs, np.int32([[0]]), np.float32([1]), final_obs, np.array([False]))
    batch = learning.batch_of(
        options, ObservationLayout.of(MASKED.observation), state.scales, steps, None
    )
    assert (
        jax.jit(dqn.update, static_argnums=0)(options, learner, batch)[1]["value"] == 1 + best / 2
    )


@pytest.mark.parametrize(
    ("kind", "counts", "mask", "flags"),
    [
        ("Discrete", (3,), np.int8([1, 0, 1]), "101"),
        ("Discrete", (3,), [True, False, True], "101"),
        ("MultiDiscrete", (2, 3), (np.int8([0, 1]), [1, 1, 0]), "01110"),
        ("MultiDiscrete", (2, 3), [0, 1, 1, 1, 0], "01110"),
        ("MultiDiscrete", (2, 2), np.array([[0, 1], [1, 1]]), "0111"),
        ("MultiBinary", (2, 2), [1, 0, 1, 1], "1011"),
        ("MultiBinary", (2, 2, 2), np.int8([0, 1, 2]), "100111"),
        ("MultiBinary", (2, 2), np.array([False, True]), "1011"),
    ],
)
def test_masks_read_as_gymnasium_and_sb3_contrib_write_them(kind, counts, mask, flags):
    space = Choices(kind, (len(counts),), counts, (0,) * len(counts), "int64")
    assert flat_mask(space, mask).tolist() == [x == "1" for x in flags]
