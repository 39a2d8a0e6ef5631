"""Estimating the numbers that only the reward shows."""

import dataclasses
import functools

import equinox as eqx
import jax
import numpy as np
import pytest
from conditioned_plants import Seeker
from helpers import key

import quickstudy as qs
from quickstudy.belief.candidates import Candidates
from quickstudy.belief.model import compressed
from quickstudy.belief.state import sampled, steps_of
from quickstudy.core.task_space import TaskSpace
from quickstudy.core.types import Percept
from quickstudy.plants.checks.fairness import only_in_reward
from quickstudy.runs.run import _task_space
from quickstudy.sampling.layout import Layout

VARY = {"drift": "uniform(-0.1,0.1)", "east": "uniform(-1,1)", "north": "uniform(-1,1)"}
OPTIONS = qs.Belief(route="model", hidden_sizes=(8,), iteration_steps=80, updates_per_step=0.2)


@functools.cache
def agent():
    return qs.train(OPTIONS, qs.tasks(Seeker, vary=VARY), iterations=1, workers=0)


def test_a_run_finds_which_keys_only_the_reward_shows():
    space = agent().spec.task
    assert [space.entry_names[place] for place in space.reward_only] == ["east", "north"]
    assert TaskSpace.from_json(dataclasses.asdict(space)) == space


def test_a_key_that_only_the_last_reward_shows_is_left_to_the_network():
    class Thrower(Seeker):
        def reset(self, **options):
            self.steps = 0
            return super().reset(**options)

        def step(self, action):
            obs, reward, *rest = super().step(action)
            self.steps += 1
            return obs, reward * (self.steps == self.max_episode_steps), *rest

    family = qs.tasks(Thrower, vary=VARY)
    assert only_in_reward(family) == ["east", "north"]
    assert _task_space(family, Layout(workers=0), hides_reward=False).reward_only == ()


def test_a_named_entry_counts_unless_it_never_varies():
    space = TaskSpace.of([{"at": [n, 2 * n, 0], "size": n} for n in (1, 2)], {})
    assert space.with_reward_only(["at[1]", "at[2]"]).reward_only == (1,)
    assert space.with_reward_only(["at", "size"]).reward_only == (0, 1, 3)


def test_there_are_none_without_the_reward_or_without_such_a_key():
    spec = agent().spec
    shown = dataclasses.replace(spec.task, reward_only=())
    for change in ({"hides_reward": True}, {"task": shown}):
        assert OPTIONS.init(dataclasses.replace(spec, **change), key()).candidates is None


def test_each_misfit_is_the_models_error_for_that_task():
    state, rng = agent().state, np.random.default_rng(0)
    candidates = state.candidates
    before, after = rng.standard_normal((2, state.features.history_size), np.float32)
    belief, reward = np.float32([0.7, 9, 9, 1, 1, 1]), np.float32(-0.8)
    tasks = np.array(candidates.values) + np.float32([[0.7, 0, 0]])
    predicted = jax.vmap(candidates.model.outcome, (None, None, 0))(before, after, tasks).reward
    expected = np.abs(predicted - compressed((reward - candidates.zero) / candidates.unit))
    found = candidates.misfits(before, after, reward, belief)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_exact_distances_from_a_few_places_give_the_goal(seed):
    candidates, rng = Candidates.of(agent().spec.task, None), np.random.default_rng(seed)
    goal, places = rng.uniform(-1.7, 1.7, 2), rng.uniform(-2, 2, (6, 2))
    distances = np.linalg.norm(candidates.values[:, None, 1:] - places, axis=2)
    misfits = np.abs(distances - np.linalg.norm(goal - places, axis=1)).sum(axis=1)
    belief = np.float32([0.7, 9, 9, 0.2, 9, 9])
    drift, *mean, drift_std, east_std, _ = candidates.refined(belief, misfits.astype("f4"))
    assert np.linalg.norm(mean - goal) < 0.3 and east_std < 0.25
    assert (drift, drift_std) == (belief[0], belief[3])
    unknown = candidates.refined(belief, np.zeros(len(misfits), "f4"))
    np.testing.assert_allclose(unknown[1:3], 0, atol=1e-5)
    assert unknown[4] > 1


def test_replay_gives_the_beliefs_that_the_actor_holds():
    state, spec = agent().state, agent().spec
    with qs.Sampler(qs.tasks(Seeker, vary=VARY), workers=0) as sampler:
        sampler.spec = spec
        state, _ = OPTIONS.iterate(OPTIONS.init(spec, key()), sampler, key())
    sample = sampled(OPTIONS, state, spec, np.random.default_rng(0))
    expected, rows = steps_of(OPTIONS, state, spec, sample).now.belief, sample.stored
    actor = dataclasses.replace(
        state.actor("model"), estimator=state.estimation.estimator.parameters
    )

    @eqx.filter_jit
    def step(memory, percept, action):
        memory = actor.perceived(memory, percept)
        return actor.acted(memory, percept.obs, action), actor.belief(memory, percept.obs)

    memory, found = actor.initial_memory(), []
    for row in range(40):  # a trial of two episodes
        percept = Percept(rows.obs[row], rows.reward[row - 1], np.array(row % 20 == 0))
        memory, belief = step(memory, percept, rows.action[row])
        found.append(belief)
    assert np.abs(np.diff(found, axis=0))[:, 1].max() > 0.1
    np.testing.assert_allclose(found, expected[:40], atol=2e-3)
