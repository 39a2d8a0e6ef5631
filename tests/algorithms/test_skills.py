import shutil

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same, key
from hypothesis import given
from hypothesis import strategies as st
from simulators import box

import quickstudy as qs
from quickstudy.methods.hierarchy.manager import decisions
from quickstudy.methods.hierarchy.skills import information_bonus, progress, skill_inputs

SMALL = {"hidden_sizes": (16,), "batch_episodes": 24}
FLAGS = "--hidden-sizes 16 --batch-episodes 24"


class Drift(gym.Env):
    """Goes its own way, whatever it is told. Its position is only in `info`."""

    observation_space, action_space, max_episode_steps = box(1), box(1, 1), 4

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = np.zeros(2)
        return np.zeros(1), {}

    def step(self, action):
        self.place = self.place + self.np_random.normal(size=2)
        return np.zeros(1), 0.0, False, False, {"place": self.place}


@pytest.fixture(scope="module")
def skills():
    algorithm = qs.Skills(position=("0:2",), **SMALL)
    return qs.train(algorithm, qs.tasks("rover"), iterations=50)


def test_each_skill_has_weights_of_its_own():
    inputs = skill_inputs(np.float32([[2, 3]]), np.array([1]), 3, np)
    assert inputs.tolist() == [[2, 3, 0, 1, 0, 0, 0, 2, 3, 0, 0]]


@given(st.lists(st.tuples(st.integers(-2, 1), st.integers(0, 2), st.integers(0, 3)), min_size=1))
def test_the_bonus_against_counting(steps):
    cells = [step[:2] for step in steps]
    expected = [np.log(steps.count(step) / cells.count(step[:2])) for step in steps]
    np.testing.assert_allclose(information_bonus(np.array(cells), np.array(steps)[:, 2]), expected)


@pytest.mark.parametrize("window", [1, 4, 100])
def test_steady_travel_earns_one_a_step(window):
    places = np.arange(9.0)[:, None] * [3, -4]
    np.testing.assert_allclose(progress(places, np.arange(9) < 7, window), [0, 1, 1, 1, 1, 1, 1])


def test_wagging_earns_nothing_within_the_window():
    places, valid = np.resize([0.0, 1, 2, 1, 0, -1, -2, -1], 17)[:, None], np.ones(17, bool)
    assert progress(places, valid, 1).sum() == 16
    assert progress(places, valid, 17).sum() == pytest.approx(0, abs=1e-9)


@pytest.mark.learns("skills")
def test_skills_go_far_and_apart_without_seeing_the_position(skills):
    scores = qs.evaluate(skills, qs.tasks("rover")).skills
    assert scores.distance > 3 and scores.accuracy > 0.8
    chosen = [
        skills.controller(True, skill=n).act([x, x, 0, 0]) for n, x in ((0, 0), (0, 9), (1, 0))
    ]
    assert (chosen[0] == chosen[1]).all() and (chosen[0] != chosen[2]).any()


def test_skills_that_change_nothing_are_told_apart_by_chance():
    tasks = qs.tasks(Drift, allow_no_effect=True)
    agent = qs.train(qs.Skills(position=("place",), num_skills=4, **SMALL), tasks, iterations=1)
    assert qs.evaluate(agent, tasks, episodes=800).skills.accuracy == pytest.approx(0.25, abs=0.06)


def test_a_skill_is_held_for_its_period_and_is_then_one_discounted_step(skills):
    tasks, manager = qs.tasks("gather", horizon=12), qs.Manager(period=5, **SMALL)
    agent = qs.train(manager, tasks, skills=skills, iterations=1)
    switching = skills.algorithm._actor(skills.state, 5)
    with qs.Sampler(tasks) as sampler:
        for actor in (switching, agent.algorithm.actor(agent.state)):
            rollout = sampler.episodes(actor, [{}], key(), slots=24)
            changes = np.diff(rollout.extras["skill"][0]).any(axis=0)
            assert np.flatnonzero(changes).tolist() == [4, 9]
    picked = decisions(rollout._replace(reward=np.ones_like(rollout.reward)), 5, 0.9)
    np.testing.assert_allclose(picked.info["discount"][0, 0], [0.9**5, 0.9**5, 0.9**2], 1e-6)
    np.testing.assert_allclose(picked.reward[0, 0], [4.0951, 4.0951, 1.9], 1e-6)
    np.testing.assert_array_equal(picked.final_obs[:, :, :2], picked.obs[:, :, 1:])
    assert picked.truncated[0, 0].tolist() == [False, False, True]


@pytest.mark.learns("manager")
def test_a_manager_solves_the_maze_and_needs_its_skills_run_no_more(skills, cli):
    skills.save("skills")
    assert cli(f"train manager maze --skills skills {FLAGS} --iterations 2 --out run").status == 0
    shutil.rmtree("skills")
    assert cli("resume run --iterations 25 --json").json["curve"][0]["success"]["mean"] > 0.8
    assert_same(qs.load("run").state.skills.policy, skills.state.trpo.learner.policy.parameters)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("skills maze", "--position 0 1"),
        ("skills rover --position 3 4", "--position 4 is not a column"),
        ("skills Pendulum-v1 --position x --workers 0", "nor a number in its info"),
        ("manager maze", "needs --skills"),
        ("manager navigation --skills skills", "same actions"),
        ("ppo maze --skills skills", "takes no --skills"),
    ],
)
def test_refusals(skills, cli, arguments, message):
    skills.save("skills")
    result = cli("train", arguments)
    assert result.status == 2 and message in result.err, result.err
