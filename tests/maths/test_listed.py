"""Moving replayed trials to new tasks."""

import dataclasses
import functools
import tempfile
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from conditioned_plants import Tagged
from helpers import key

import quickstudy as qs
from quickstudy.belief.listed import TaskList, answered
from quickstudy.belief.state import sampled, steps_of


@functools.cache
def played():
    """Random play on listed units, with a sample of it and the reader of samples."""
    options = qs.Belief(
        route="model", hidden_sizes=(8,), iteration_steps=800, updates_per_step=0.01
    )
    with tempfile.TemporaryDirectory() as folder:
        units, file = (
            np.random.default_rng(0).uniform(-0.3, 0.3, (32, 2)),
            Path(folder, "units.csv"),
        )
        np.savetxt(file, units, delimiter=",", header="drift,paint", comments="")
        family = qs.tasks(Tagged, conditions=file)
    spec = dataclasses.replace(family.spec, task=family.task_space())
    with qs.Sampler(family, workers=0) as sampler:
        sampler.spec = spec
        state, _ = options.iterate(options.init(spec, key()), sampler, key())
    sample = sampled(options, state, spec, np.random.default_rng(0))
    return state, spec, sample, functools.partial(steps_of, options, state, spec)


@pytest.mark.parametrize("seed", range(3))
def test_new_tasks_have_the_lists_mean_and_covariance_and_stay_near_their_own(seed):
    rng = np.random.default_rng(seed)
    listed = rng.normal(size=(30, 3)) @ rng.normal(size=(3, 3)) + 5
    marks = np.tile(listed, (2000, 1))
    moved = marks + TaskList(marks, np.arange(30), np.arange(0)).shifts(rng)
    np.testing.assert_allclose(moved.mean(axis=0), listed.mean(axis=0), atol=0.03)
    np.testing.assert_allclose(np.cov(moved.T), np.cov(listed.T, ddof=0), rtol=0.03, atol=0.03)
    assert 0.7 < np.corrcoef(moved[:, 0], marks[:, 0])[0, 1] < 0.9


def test_a_column_that_shows_a_key_moves_with_it():
    state, spec, sample, _ = played()
    tasks = TaskList.of(sample, state.features, 2)
    moved, paint = tasks.shifted(sample, np.random.default_rng(0)), spec.task.quantities[1]
    shown = moved.info["task"][:, 1] * paint.std[0] + paint.mean[0]
    assert tasks.columns.tolist() == [1] and np.abs(shown - sample.stored.obs[:, 1]).mean() > 0.03
    np.testing.assert_allclose(moved.stored.obs[:, 1], shown, atol=1e-5)
    assert (moved.stored.obs[:, 0] == sample.stored.obs[:, 0]).all()


def test_with_an_exact_model_a_moved_step_is_what_the_plant_would_have_done():
    state, spec, sample, read = played()
    features, drift = state.features, spec.task.quantities[0]
    model = jax.tree.map(np.zeros_like, state.modelling.model.average)
    linear = np.zeros_like(model.linear)
    linear[-2, 0] = drift.std[0] / features.changes.std()[0]  # the drift adds to the place
    scale = state.modelling.model.average.scale
    model = eqx.tree_at(lambda x: (x.linear, x.scale), model, (linear, scale))
    moved = TaskList.of(sample, features, 2).shifted(sample, np.random.default_rng(0))
    moved = answered(moved, read(sample), read(moved), model, features, 1.0)

    def noise(x):
        drifts = x.info["task"][:, 0] * drift.std[0] + drift.mean[0]
        return (x.stored.final_obs - x.stored.obs)[:, 0] - 0.5 * x.stored.action[:, 0] - drifts

    assert np.abs(moved.info["task"] - sample.info["task"]).mean() > 0.3
    np.testing.assert_allclose(noise(moved), noise(sample), atol=1e-5)
    assert noise(moved).std() == pytest.approx(0.02, rel=0.1)


def test_a_moved_reward_is_also_the_next_steps_last_reward():
    state, _, sample, read = played()
    moved = TaskList.of(sample, state.features, 2).shifted(sample, np.random.default_rng(0))
    model = state.modelling.model.average
    moved = answered(moved, read(sample), read(moved), model, state.features, 1.0)
    (last, has_last), rewards = moved.info["reward"][1 : sample.rows].T, moved.stored.reward
    assert np.abs(rewards - sample.stored.reward).mean() > 1e-3
    np.testing.assert_allclose(last, has_last * rewards[: sample.rows - 1], atol=1e-5)
