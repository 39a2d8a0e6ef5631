"""The model route's maths, against finite differences and against the real episodes."""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conditioned_plants import Slider
from gymnasium import spaces
from helpers import key, replayed
from jax.flatten_util import ravel_pytree

import quickstudy as qs
from quickstudy.belief import model
from quickstudy.belief.contest import Contest
from quickstudy.belief.losses import imagined_loss
from quickstudy.belief.model import imagined, saturated, tamed, world_of
from quickstudy.belief.model_route import policy_gradient, window_sampler
from quickstudy.belief.networks import Demand
from quickstudy.belief.settings import Round, Settings
from quickstudy.belief.tuning import TUNING

SETTINGS = Settings(0.0, 16, 10.0, 6, TUNING.with_model, None, 1.0)


class Mirrored(Slider):
    """Two observations that move together, which the whitener then mixes, and a constant one."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))

    def _seen(self):
        return np.array([self.place, 300 + 5 * np.tanh(self.place), 7], np.float32)


@functools.cache
def untrained():
    """Random networks, with the scales and the steps of random play."""
    options = qs.Belief(route="model", hidden_sizes=(8,), iteration_steps=80)
    family = qs.tasks(Mirrored, vary={"drift": "uniform(-0.3,0.3)"})
    spec = dataclasses.replace(family.spec, task=family.task_space())
    with qs.Sampler(family, workers=0) as sampler:
        sampler.spec = spec
        state, _ = options.iterate(options.init(spec, key()), sampler, key())
    readers = (state.features, state.estimation.average, state.units, 0.9)
    steps, rows = replayed(state.replay, 240, np.random.default_rng(0), *readers)
    this = Round(steps, rows, None, state.features, 1, 12, 1, None)
    drawn = window_sampler(SETTINGS, this)(np.random.default_rng(0), 1)
    world = world_of(state.modelling.model.average, state.features, steps, None)
    return state, steps, world, jax.tree.map(lambda x: x[0], drawn)


def test_advancing_a_history_gives_the_one_that_the_next_observation_does():
    state, steps, *_ = untrained()
    seen = steps.response
    after = jax.vmap(state.features.advanced)(seen.before, steps.transition.action, seen.change)
    np.testing.assert_allclose(after, seen.after, atol=1e-3)
    assert np.abs(seen.after - seen.before).max() > 1


def test_under_the_recorded_actions_an_imagined_rollout_is_the_real_episode():
    _, steps, world, windows = untrained()
    windows = windows._replace(action_noise=0 * windows.action_noise)
    actions = steps.transition.action[windows.rows]

    def rollout(nudges):
        return imagined(lambda *_: Demand(0.0), world, windows, nudges, lambda x: x).after

    real, recorded = world.response.after[windows.rows], windows.is_recorded
    np.testing.assert_allclose(rollout(actions)[recorded], real[recorded], atol=1e-3)
    assert np.abs(rollout(-actions) - real)[recorded].max() > 0.5


def test_a_window_stays_within_its_episode():
    _, steps, _, windows = untrained()
    ended, goes_on = np.asarray(steps.transition.ended)[windows.rows], windows.is_recorded[1:]
    assert (goes_on == ~ended[:-1]).all() and 0 < goes_on.mean() < 1
    assert (np.diff(windows.rows, axis=0) == goes_on).all()
    assert windows.counts.all()  # with no clock, the plant would run on past the time limit


@pytest.mark.parametrize("seed", range(3))
def test_the_gradient_through_the_model_is_the_slope_of_the_imagined_loss(seed, monkeypatch):
    state, _, world, windows = untrained()
    policy = state.modelling.policy.average
    weights, unravel = ravel_pytree((policy.mlp, policy.linear))

    def policy_with(weights):
        return eqx.tree_at(lambda x: (x.mlp, x.linear), policy, unravel(weights))

    # Unsaturated, uncapped and with equal weights, the loss is smooth and its gradient is exact.
    monkeypatch.setattr(model, "TUNING", TUNING._replace(half_weight_stakes=np.inf))
    world = world._replace(best_reward=jnp.inf)
    rng = np.random.default_rng(seed)
    weights = 0.3 * weights + 0.02 * rng.standard_normal(len(weights), np.float32)

    @jax.jit
    def loss(weights):
        nudges = jnp.zeros_like(windows.action_noise)
        rollouts = imagined(policy_with(weights), world, windows, nudges, lambda x: x)
        return imagined_loss(rollouts, 1.0)[0], jnp.abs(rollouts.demand).max()

    gradient = policy_gradient(policy_with(weights), world, windows, 1.0, lambda x: x)[0]
    gradient = ravel_pytree((gradient.mlp, gradient.linear))[0]
    direction = gradient / np.linalg.norm(gradient) + rng.normal(0, 0.05, len(weights))
    (above, demand), (below, _) = (loss(weights + h * direction) for h in (1e-3, -1e-3))
    assert demand < 1
    np.testing.assert_allclose(gradient @ direction, (above - below) / 2e-3, rtol=0.02)


def test_taming_shrinks_every_gradient_and_clips_the_outlier():
    slopes = jnp.array([[3.0, 4], [0, 5], [0, 0], [5e3, 0]])
    found = jax.grad(lambda x: (tamed(0.5, x) * slopes).sum())(jnp.ones((4, 2)))
    usual = (5 * 5 * 5e3) ** (1 / 3)  # a rollout that has no gradient does not count
    expected = 0.5 * np.array([[3, 4], [0, 5], [0, 0], [TUNING.gradient_clip * usual, 0]])
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_a_saturated_action_is_clipped_and_passes_only_a_gradient_that_leads_back():
    values, slopes = jax.vmap(jax.value_and_grad(saturated))(jnp.array([-3, 0.5, 2]))
    expected = [[-1, 0.5, 1], [0, 1, TUNING.saturated_slope]]  # descending lowers each demand
    np.testing.assert_allclose([values, slopes], expected, rtol=1e-6)


def test_the_critics_join_late_and_take_over_only_by_winning():
    contest, noise = Contest.empty(100), np.tile([-4.0, 4.0], 8)
    assert contest.routes == ("model",) and not contest.is_match_due
    contest = contest.after_training(1000, 2 * TUNING.challenge_updates)
    assert contest.routes == ("model", "critic") and not contest.is_match_due  # it costs too much
    contest = contest.after_training(9000, 0)
    assert contest.routes == ("model", "critic") and contest.is_match_due
    begun = contest.after_batch(noise[:4] + 9, 100)
    assert begun.routes == ("model", "critic") and begun.is_match_due
    begun = begun.after_batch(noise[:4], 100)
    assert begun.routes == ("critic", "model") and not begun.critic_wins
    # The standard error is 4 / √15, which is 1.03.
    tied, won = (contest.after_batch(noise + lead, 100) for lead in (1.0, 1.1))
    assert tied.routes == ("model", "critic") and not tied.is_match_due
    assert won.routes == ("critic", "model")
    assert won.after_batch(noise, 100).routes == ("model", "critic")
    assert won.after_batch(noise + 2, 100).routes == ("critic",)
