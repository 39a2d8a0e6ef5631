"""Relabelled steps, against the environment's own rules."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same, key, simulator
from simulators import Seeker

import quickstudy as qs
from quickstudy.learning.arrays import as_rows
from quickstudy.learning.replay import Replay
from quickstudy.methods.off_policy import hindsight
from quickstudy.plants.goals import open_goals


def replayed(family, strategy="future", share=1.0):
    """The buffer, some of its rows, and their steps as they were and as they are relabelled."""
    spec, rng = family.spec, np.random.default_rng(0)
    replay = Replay.empty(spec.observation, 3, 33, 5)
    with open_goals(family) as goals:
        with qs.Sampler(family, info={k: x.shape for k, x in goals.info.items()}) as sampler:
            for number in range(41):  # the ring wraps, and the last episodes are unfinished
                rollout = sampler.rows(qs.RandomActor(spec), [{}] * 3, key(number), slots=1, rows=5)
                hindsight.require_true_relabelling(as_rows(rollout), goals)
                replay = replay.added(as_rows(rollout), np.arange(3))
        rows = replay.uniform_rows(rng, 4000)
        new = hindsight.relabelled(replay, *rows, goals, strategy, share, spec.horizon, rng)
    return replay, rows, replay.transitions(*rows), new


class Batched(Seeker):
    """As Stable-Baselines3 asks."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        met = np.linalg.norm(achieved_goal - desired_goal, axis=1) < self.tolerance
        return met - 1 - np.array([each["effort"] for each in info])


class Telling(Seeker):
    """For a batch, this gives one wrong answer and no error."""

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) < self.tolerance)


@pytest.mark.parametrize("env", [Seeker, Batched, Telling])
def test_rewards_and_endings_are_those_of_the_new_goal(env):
    *_, old, new = replayed(qs.tasks(env, env_args={"tolerance": 0.25}))
    position, goal = new.final_obs[:, :2], new.obs[:, 2:]
    assert_same((new.final_obs[:, 2:], position), (goal, old.final_obs[:, :2]))
    met, fell = np.linalg.norm(position - goal, axis=1) < 0.25, abs(position).max(axis=1) > 1
    effort = 0.1 * np.square(0.3 * old.action).sum(axis=1)
    np.testing.assert_allclose(new.reward, met - 1 - effort, atol=1e-5)
    assert met.any() and not met.all() and fell.any()
    assert_same(new.terminated, fell | (met if env is Telling else met & old.terminated))


def test_an_ending_at_the_old_goal_goes_with_it():
    *_, old, new = replayed(qs.tasks(Seeker, env_args={"tolerance": 0.25}), "episode")
    stale = (old.reward > -0.5) & (new.reward < -0.5)
    assert stale.any() and old.terminated[stale].all() and not new.terminated[stale].any()


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_goals_come_from_the_right_part_of_the_same_episode(strategy):
    replay, (lanes, rows), _, new = replayed(qs.tasks(Seeker), strategy)
    held = replay.oldest[lanes, None] + np.arange(33)
    stored = replay.store.take(lanes[:, None], held)
    is_source = (stored["final_obs"][..., :2] == new.obs[:, None, 2:]).all(axis=-1)
    own_goal = replay.transitions(lanes, rows).obs[:, None, 2:]  # which tags the episode
    in_episode = (stored["obs"][..., 2:] == own_goal).all(axis=-1)
    assert (is_source.sum(axis=1) == 1).all() and in_episode[is_source].all()
    offsets, last = held[is_source] - rows, np.where(in_episode, held, 0).max(axis=1)
    if strategy == "final":
        assert_same(held[is_source], last)
    else:
        assert offsets.max() == 6 and offsets.min() == (0 if strategy == "future" else -6)


def test_the_share_that_is_relabelled():
    *_, old, new = replayed(qs.tasks(Seeker), share=0.8)
    kept = (old.obs == new.obs).all(axis=1)
    assert kept.mean() == pytest.approx(0.2, abs=0.02)
    assert_same(old.reward[kept], new.reward[kept])


def test_bit_flip_by_its_definition():
    *_, old, new = replayed(qs.tasks("bit-flip", env_args={"bits": 4}))
    for steps in (old, new):
        (before, goal, _), (after, _, shown) = (
            np.split(x, 3, 1) for x in (steps.obs, steps.final_obs)
        )
        assert_same((abs(after - before), shown), (np.eye(4)[steps.action[:, 0]], after))
        met = (after == goal).all(axis=1)
        assert met.any()
        assert_same((steps.reward, steps.terminated), (met - 1.0, met))
    assert (old.obs[:, :4] != old.obs[:, 4:8]).any(axis=1).all()


def test_discrete_goals_reach_the_environment_as_its_own_values():
    class Floors(Seeker):
        observation_space = spaces.Dict(
            {k: spaces.Discrete(5, start=-2) for k in ("achieved_goal", "desired_goal")}
        )

        def _obs(self):
            return {"achieved_goal": 0, "desired_goal": 1}

        def compute_reward(self, achieved_goal, desired_goal, info):
            return 10 * achieved_goal + desired_goal

    with open_goals(qs.tasks(Floors)) as goals:
        assert goals.reward(np.eye(5)[[0, 4]], np.eye(5)[[3, 1]], {}).tolist() == [-19, 19]


class Dense(Seeker):
    """It pays the distance, and ends near the goal."""

    def step(self, action):
        obs, _, *rest, info = super().step(action)
        distance = np.linalg.norm(self.position - self.goal)
        return obs, -distance, *rest, {**info, "distance": distance}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.linalg.norm(achieved_goal - desired_goal)


class Unpaid(Seeker):
    compute_reward = Dense.compute_reward


class RareBonus(Seeker):
    def step(self, action):
        obs, reward, *rest, info = super().step(action)
        return obs, reward + info["is_success"], *rest, info


class FromInfo(Dense):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return -info["distance"]


class DenseAndTelling(Dense):
    compute_terminated = Telling.compute_terminated


class OnTheEdge(Seeker):
    """Every step lies just outside the tolerance, and once rounded to float32 often inside."""

    def step(self, action):
        self.position = self.goal + np.array([self.tolerance + 1e-12, 0])
        return super().step(0 * action)


def warm_up(env, **options):
    algorithm = qs.SAC(her=True, hidden_sizes=(8,), iteration_steps=400)
    return qs.train(algorithm, qs.tasks(env, **options), iterations=1, workers=0)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Unpaid, {}, "compute_reward gives .* for a step that paid"),
        (RareBonus, {}, "compute_reward gives .* for a step that paid"),
        (FromInfo, {}, "gives the same whether a goal is met or not"),
        (Dense, {}, "Add a method compute_terminated"),
        (Seeker, {"on_failure": "end"}, "cannot be used with --on-failure end"),
    ],
)
def test_goals_that_would_be_relabelled_wrongly_are_refused(env, options, message):
    with pytest.raises(qs.InputError, match=message):
        warm_up(env, **options)


@pytest.mark.parametrize("env", [DenseAndTelling, OnTheEdge])
def test_sound_goals_are_not_refused(env):
    assert warm_up(env, allow_no_effect=True).state.collections == 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sac Pendulum-v1 --her", "a Dict with achieved_goal and desired_goal"),
        ("sac mine.py:Silent --her", "a method compute_reward("),
        ("sac mine.py:Unequal --her", "of one kind and shape"),
        ("dqn bit-flip --her-strategy final", "need --her"),
        ("dqn bit-flip --her --env-arg bits=0", "bits must be at least 1"),
    ],
)
def test_what_is_missing_is_named(arguments, message, cli):
    Path("mine.py").write_text(
        "from simulators import Seeker, box, spaces\n"
        "class Silent(Seeker): compute_reward = None\n"
        "class Unequal(Seeker):\n"
        "    observation_space = spaces.Dict({'achieved_goal': box(2), 'desired_goal': box(1)})\n"
        "    def _obs(self): return {'achieved_goal': self.position, 'desired_goal': [0]}\n"
    )
    result = cli("train", arguments, "--workers 0 --out run")
    assert result.status == 2 and message in result.err and not Path("run").exists()


def test_info_reaches_the_reward_from_worker_processes(cli):
    options = "--her --workers 2 --iterations 1 --iteration-steps 80 --warmup-steps 40"
    result = cli("train ddpg", simulator("Seeker"), options, "--hidden-sizes 8 --batch-size 16")
    assert result.status == 0, result.err
