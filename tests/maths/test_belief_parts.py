"""`belief`'s maths, against slow loops, closed forms and brute force."""

import itertools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conditioned_plants import Slider
from helpers import key, replayed
from hypothesis import given
from hypothesis import strategies as st

import quickstudy as qs
from quickstudy.belief import calibration, losses
from quickstudy.belief.actor import Explorer
from quickstudy.belief.controls import Rewiring, told_of
from quickstudy.belief.critic_route import look_ahead
from quickstudy.belief.estimator import (
    EvidenceMemory,
    Posterior,
    Transition,
    Trust,
    accumulate,
    running_sums,
    sums_after_rest,
    sums_to_learn_from,
)
from quickstudy.belief.networks import Critic, Features, SoftPolicy, value_of
from quickstudy.belief.settings import Round
from quickstudy.belief.trials import (
    RewardUnits,
    Schedule,
    Steps,
    View,
    has_clock,
    played,
    with_trials,
)
from quickstudy.belief.tuning import TUNING
from quickstudy.core.spaces import Choices
from quickstudy.core.task_space import TaskSpace
from quickstudy.learning.features import action_features
from quickstudy.learning.normalizer import Whitener
from quickstudy.plants.transforms.revealed import revealed, revealed_columns

SPACE = TaskSpace.of([{"a": n, "b": n, "c": "xy"[n % 2]} for n in range(10)], {})


def sums_of(memory, start, inputs, begins=False):
    """After each step."""
    begins = np.broadcast_to(begins, len(inputs))
    return running_sums(jnp.asarray(start), jax.vmap(memory.encode)(inputs), begins)[1]


def test_evidence_is_a_discounted_sum_since_the_trial_began():
    memory, inputs = (
        EvidenceMemory(3, 8, 32, key=key()),
        np.random.default_rng(0).normal(size=(9, 3)),
    )
    empty, begins = memory.initial_state(), np.arange(9) == 4
    terms = [accumulate(empty, memory.encode(x), np.False_) for x in jnp.asarray(inputs)]
    sums = sums_of(memory, empty, jnp.asarray(inputs), begins)
    weights, rates = np.array(terms)[:, 1:], np.geomspace(*TUNING.forgetting_rates, 32)
    kept = 1 - rates * weights / (weights + 0.3)
    for now in range(9):
        since = range(4 if now >= 4 else 0, now + 1)
        expected = sum(np.prod(kept[then + 1 : now + 1], axis=0) * terms[then] for then in since)
        np.testing.assert_allclose(sums[now], expected, atol=1e-5)


def test_a_rest_is_taking_the_same_step_again_and_again():
    memory, start = EvidenceMemory(3, 8, 32, key=key()), jnp.ones((2, 32))
    terms = jax.vmap(memory.encode)(jnp.ones((4, 3)).at[2:].set(5))  # then another task's
    expected = sums_of(memory, start, jnp.ones((300, 3)))[-1]
    np.testing.assert_allclose(
        sums_after_rest(start, terms, np.arange(4) == 2, 300.0), expected, rtol=1e-3
    )


def test_some_trials_are_learned_from_as_a_second_episode_and_some_after_a_jump():
    memory, inputs = EvidenceMemory(3, 8, 32, key=key()), jax.random.normal(key(1), (20, 3))
    empty, begins = memory.initial_state(), np.isin(np.arange(20), [0, 4, 14])
    evidence = jax.vmap(memory.encode)(inputs)
    before, after = running_sums(jnp.asarray(empty), evidence, begins)
    found = sums_to_learn_from(evidence, begins, before, after, True, 2)
    for start, stop in ((0, 4), (14, 20)):
        again = sums_of(memory, after[stop - 1], inputs[start : stop - 1])
        np.testing.assert_allclose(found[start + 1 : stop], again, 1e-5, 1e-6)
    jump = 4 + int(2 * (1 + 5**0.5) / 2 % 1 * 9)
    np.testing.assert_array_equal(found[4 : jump + 1], before[4 : jump + 1])
    jumped = sums_of(memory, after[jump + 10], inputs[jump:13])
    np.testing.assert_allclose(found[jump + 1 : 14], jumped, 1e-5, 1e-6)


def test_a_critics_target_sums_a_few_rewards_and_stops_at_the_end_of_an_episode():
    ended, begins = np.arange(6) == 3, np.isin(np.arange(6), [0, 5])
    steps = SimpleNamespace(reward=np.arange(1.0, 7), discount=0.5 * ~ended, begins=begins)
    steps.transition = SimpleNamespace(ended=ended)
    last, reward, discount = look_ahead(Round(steps, *[None] * 7), 3)
    assert last.tolist() == [2, 3, 3, 3, 4, 5] and discount.tolist() == [0.125, 0, 0, 0, 0.5, 0.5]
    assert reward.tolist() == [1 + 2 / 2 + 3 / 4, 2 + 3 / 2 + 4 / 4, 3 + 4 / 2, 4, 5, 6]


def test_a_set_points_jumps_do_not_raise_the_threshold_of_another_column():
    peaks = np.random.default_rng(0).uniform(0.9, 1.1, (64, 3, 2)) * [1.2, 30]
    found = calibration.thresholds(peaks)
    assert (found[:, 0] < 1.6).all() and not (peaks > found).any()


def test_rewiring_gives_the_same_layer_where_the_old_inputs_follow_from_the_new():
    rng = np.random.default_rng(0)
    new, weight, bias = rng.normal(size=(50, 2)), rng.normal(size=(4, 5)), rng.normal(size=5)
    old, action = new @ rng.normal(size=(2, 3)) + 7, rng.normal(size=(50, 1))
    own_weight, own_bias = Rewiring.of([old], [new]).layer(weight, bias)
    expected = np.hstack([old, action]) @ weight + bias
    np.testing.assert_allclose(
        np.hstack([new, action]) @ own_weight + own_bias, expected, atol=1e-4
    )


def test_an_oracles_columns_are_recovered_from_the_encoded_tasks():
    vary = {"drift": "loguniform(0.001,1)", "wiring": "choice(right,wrong)", "paint": "choice(2,5)"}
    family = qs.tasks(Slider, vary=vary)
    space, tasks = family.task_space(), family.sample(np.random.default_rng(0), 60, "train")
    vectors, told = space.vectors(tasks), revealed_columns(revealed(family), tasks)
    found = told_of(space, vectors[:40], told[:40])(vectors[40:])
    np.testing.assert_allclose(found, told[40:], atol=1e-4)


def test_the_learner_replays_what_the_actor_saw():
    family, options = (
        qs.tasks(Slider, vary={"drift": "uniform(-1,1)"}),
        qs.Belief(hidden_sizes=(4,)),
    )
    state = options.init(family.spec, key())
    with qs.Sampler(family, workers=0) as sampler:
        for _ in range(2):  # the first gives the scales
            explorer, features = Explorer(options.actor(state), np.array(True)), state.features
            (trials,) = played(
                Schedule.of(80, 10), sampler, explorer, features, lambda x: np.eye(2), key()
            )
            state = state._replace(features=features.updated(trials))
    readers = (features, state.estimation.average, state.units, 0.9)
    steps, rows = replayed(
        with_trials(state.replay, trials), 100, np.random.default_rng(0), *readers
    )
    order = np.asarray(steps.task)[[0, 40]].argmax(axis=1)
    believed = trials.extras["mean"][order].reshape(rows, -1)
    np.testing.assert_allclose(steps.now.belief[:rows, :8], believed, atol=1e-5)
    assert np.ptp(believed, axis=0).min() > 1e-3
    goes_on = ~np.asarray(steps.transition.ended[:rows])
    for now, following in zip(steps.now[:2], steps.next[:2], strict=True):
        np.testing.assert_allclose(following[:rows][goes_on], now[1 : rows + 1][goes_on], atol=1e-5)
    assert (np.asarray(steps.discount) == np.float32(0.9)).all()  # a time limit is no end


@given(st.integers(0, 10**6), st.integers(1, 30))
def test_shifting_rewards_changes_every_return_by_the_same_amount(seed, length):
    rng, gamma = np.random.default_rng(seed), 0.9
    rewards, units = rng.normal(size=length), RewardUnits(rng.normal(), rng.uniform(0.5, 2), 1, 0)
    discounts = gamma ** np.arange(length)
    shifted = np.asarray(units(rewards, np.arange(length) == length - 1, gamma))
    expected = (discounts @ rewards - units.zero / (1 - gamma)) / units.size
    assert discounts @ shifted == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("column", "is_clock"),
    [
        (lambda start, step: 1 - step / 30, True),
        (lambda start, step: start + step, False),  # it tells nothing of the limit
        (lambda start, step: 5 + 0 * step, False),
        (lambda start, step: start * step, False),
    ],
)
def test_a_clock_is_a_column_that_counts_from_one_start(column, is_clock):
    starts, steps = np.meshgrid([1.0, 2.0], np.arange(30), indexing="ij")
    obs, final_obs = (
        np.stack([np.sin(x), column(starts, x)], -1, dtype="f4") for x in (steps, steps + 1)
    )
    trials = SimpleNamespace(obs=obs, final_obs=final_obs, valid=steps < 29, first=steps == 0)
    assert has_clock(trials) == is_clock


def units_after(*iterations):
    units = RewardUnits.empty()
    for rewards in iterations:
        flags = np.zeros(len(rewards), bool)
        units = units.after(
            SimpleNamespace(reward=rewards, valid=~flags, terminated=flags), 0.9, 0.6
        )
    return units


def test_the_unit_follows_a_controller_that_improves():
    costs = -np.linspace(0, 1, 101)  # zero is -0.1, and 60% lie within 0.5 of it
    assert units_after(costs).size == pytest.approx(0.5 / (1 - 0.9) / 4)
    assert units_after(costs, *[costs / 10] * 200).size == pytest.approx(0.125, rel=1e-3)
    assert units_after(costs, *[costs * 1e-9] * 200).size == pytest.approx(0.0375, rel=1e-3)


def test_the_unit_keeps_a_rare_prize_and_outlasts_rewards_that_do_not_differ():
    prize, nothing = np.eye(1000)[0], np.zeros(1000)
    assert units_after(nothing).size == 0
    assert units_after(nothing, prize, *[nothing] * 50).size == pytest.approx(1)
    assert units_after(-prize, *[nothing] * 50).size == pytest.approx(units_after(-prize).size)


@given(st.floats(-20, 20))
def test_a_values_slope_is_its_derivative(output):
    value, slope = map(float, value_of(jnp.float32(output)))
    assert value == pytest.approx(max(output, 0) + np.sinh(min(output, 0)), rel=1e-4, abs=1e-6)
    assert jax.grad(lambda x: value_of(x)[0])(jnp.float32(output)) == pytest.approx(slope, 1e-4)


@pytest.mark.parametrize("size", [1, 1000])
def test_a_critic_is_at_rest_at_the_mean_of_returns_that_have_a_rare_loss(size):
    spec = qs.tasks("Pendulum-v1", vary={"g": "uniform(2,14)"}).spec
    state = qs.Belief(hidden_sizes=(4,), knows="nothing").init(spec, key())
    view, none = View(jnp.zeros(state.features.situation_size), jnp.zeros(0), None), jnp.zeros(1)
    rewards, task = -size * jnp.array([1.0] * 9 + [21.0]), jnp.zeros(0)

    def loss(output, reward):
        step = Steps(view, view, Transition(None, none, None, None), reward, 0, task, None, None)
        return losses.critic_loss((lambda *_: output,), state.sac, step, none)

    def slope(value):
        return jax.vmap(jax.grad(loss), (None, 0))(jnp.arcsinh(value), rewards).mean()

    assert slope(-3.0 * size) == pytest.approx(0, abs=1e-4)
    assert slope(-3.3 * size) < -0.1 and slope(-2.7 * size) > 0.1


def test_tempering_is_the_prior_times_the_likelihood_to_a_power():
    said = Posterior(np.array([0.8, -1.5]), np.array([0.3, 0.1]), np.log([0.9, 0.1]))
    found = said.tempered(Trust(np.full(4, 0.25), np.zeros(4)), SPACE, np)
    x = np.linspace(-6, 6, 4001)[:, None]
    weights = np.exp(-(x**2) / 2 + 0.25 * (x**2 / 2 - ((x - said.mean) / said.std) ** 2 / 2))
    mean = (weights * x).sum(axis=0) / weights.sum(axis=0)
    variance = (weights * (x - mean) ** 2).sum(axis=0) / weights.sum(axis=0)
    np.testing.assert_allclose([found.mean, found.std**2], [mean, variance], atol=1e-6)
    assert np.exp(found.log_probs[0] - found.log_probs[1]) == pytest.approx(9**0.25)


def test_calibrating_widens_an_overconfident_estimate_and_drops_a_made_up_one():
    rng, count = np.random.default_rng(0), 400
    truths = np.hstack([rng.normal(size=(count, 2)), np.eye(2)[rng.integers(2, size=count)]])
    means = np.stack([truths[:, 0] + rng.normal(0, 0.2, count), rng.normal(size=count)], axis=1)
    guesses = np.log(0.01 + 0.98 * np.eye(2)[rng.integers(2, size=count)])
    said = Posterior(*(x[:, None] for x in (means, np.full_like(means, 0.05), guesses)))
    trust = calibration.best_trust(
        calibration.Tests(said, truths[:, None], None, np.ones(count)), SPACE
    )
    found = said.tempered(trust, SPACE, np)
    np.testing.assert_allclose(found.std[0, 0], [0.2, 1], rtol=0.2)
    np.testing.assert_allclose(np.exp(found.log_probs), 0.5, atol=0.1)


@pytest.mark.parametrize(("prefers_quiet", "quiet"), [(False, 16), (True, 40)])
def test_calibration_can_keep_the_trials_that_are_most_like_deployment(prefers_quiet, quiet):
    features = Features.empty(qs.tasks(Slider).spec, remembers=True, told_task=False)
    found, zeros = calibration.Calibration.empty(None, features), np.zeros((16, 5, 0))
    extras = dict.fromkeys(Posterior._fields, zeros) | {"surprise": np.ones((16, 5, 3, 3))}
    extras["is_noise_free"] = np.arange(16)[:, None] % 4 == 0
    trials = SimpleNamespace(valid=np.ones((16, 5), bool), extras=extras, info={"task": zeros})
    trials.first, trials.action = ~trials.valid, np.ones((16, 1, 1)) * np.arange(5)[:, None] / 10
    for _ in range(10):
        found = found.after(trials, None, prefers_quiet)
    assert found.usual_move == pytest.approx(0.1, rel=0.1)
    assert (found.tests.weights > 1).sum() == quiet and found.tests.weights.all()


def test_a_discrete_policys_value_is_the_mean_over_its_allowed_actions():
    space, inputs = Choices("MultiDiscrete", (2,), (3, 2), (0, 0), "int64"), jnp.arange(4.0)
    policy, critic = SoftPolicy(4, [8], space, key=key(1)), Critic(4, [8], space, key=key(2))
    policy, mask = jax.tree.map(lambda x: 3 * x, policy), jnp.array([1.0, 0, 1, 1, 1])
    actions = jnp.array(list(itertools.product([0, 2], [0, 1])))
    log_probs = jax.vmap(policy(inputs, mask).log_prob)(actions)
    values = jax.vmap(critic, (None, 0))(inputs, action_features(space, actions))
    mean_action, mean_log_prob, _ = policy.drawn(inputs, mask, None)
    np.testing.assert_allclose(critic(inputs, mean_action), jnp.exp(log_probs) @ values, atol=1e-6)
    np.testing.assert_allclose(mean_log_prob, jnp.exp(log_probs) @ log_probs, atol=1e-6)


@given(st.integers(1, 3000), st.integers(1, 2000))
def test_an_iteration_is_at_least_two_whole_trials_and_fits_its_room(steps, horizon):
    schedule = Schedule.of(steps, horizon)
    assert schedule.trials >= 2 and schedule.rows == schedule.quota * horizon
    assert schedule.short_rows < schedule.rows
    assert schedule.trials % 2 == schedule.short_trials % 2 == 0  # two workers share them
    taken = schedule.short_steps + schedule.trials * schedule.rows
    while taken < steps:
        taken += schedule.trials * schedule.rows
    assert taken <= schedule.most_steps


def test_whitening_makes_the_difference_of_two_close_inputs_about_as_large_as_their_sum():
    close = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], 5000)
    whitener = Whitener.empty(2)
    for _ in range(200):
        whitener = whitener.updated(close)
    first, second = whitener(close).T / np.sqrt(2)
    # Each variance v becomes v / (0.98 v + 0.02).
    found = [np.var(first + second), np.var(first - second)]
    np.testing.assert_allclose(found, [1.9 / 1.882, 0.1 / 0.118], rtol=0.05)
