import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import differ, key
from scipy.spatial.distance import pdist

import quickstudy as qs
from quickstudy.core.tasks import task_id
from quickstudy.extras.families.navigation import Navigation
from quickstudy.plants.names import FAMILIES

COMPILED = [name for name, family in FAMILIES.items() if family.gymnasium_id]


def random_play(name, tasks=None, slots=200, **arguments):
    with qs.Sampler(qs.tasks(name, env_args=arguments)) as sampler:
        tasks = tasks or sampler.draw(1, key())
        return tasks[0], sampler.episodes(qs.RandomActor(sampler.spec), tasks, key(), slots=slots)


@pytest.mark.parametrize(("actions", "scale"), [("scale", 0.1), ("clip", 1.0)])
def test_navigation_follows_its_definition(actions, scale):
    goal = np.array([0.1, -0.1])
    _, rollout = random_play("navigation", [{"goal": goal}], actions=actions)
    valid = rollout.valid[0]
    positions = np.cumsum(np.clip(scale * rollout.action[0], -0.1, 0.1), axis=1)[valid]
    np.testing.assert_allclose(rollout.final_obs[0][valid], positions, atol=1e-5)
    distances = np.linalg.norm(positions - goal, axis=1)
    np.testing.assert_allclose(rollout.reward[0][valid], -distances, atol=1e-5)
    arrived = (abs(positions - goal) < 0.01).all(axis=1)
    np.testing.assert_array_equal(rollout.terminated[0][valid], arrived)
    assert arrived.any() and valid.sum(axis=1).max() == 100


def test_standing_still_scores_the_mean_distance_of_a_uniform_square():
    goals = [task["goal"] for task in qs.Sampler(qs.tasks("navigation")).draw(20_000, key())]
    expected = (np.sqrt(2) + np.arcsinh(1)) / 6
    assert np.linalg.norm(goals, axis=1).mean() == pytest.approx(expected, abs=0.004)


@pytest.mark.parametrize("rewards", ["bernoulli", "gaussian"])
def test_each_arm_pays_its_mean(rewards):
    task, rollout = random_play("bandit", slots=12_000, arms=3, rewards=rewards)
    assert rollout.terminated.all() and not rollout.obs.any()
    for arm, mean in enumerate(task["means"]):
        paid = rollout.reward[rollout.action[..., 0] == arm]
        assert paid.mean() == pytest.approx(mean, abs=0.06)
        variance = mean * (1 - mean) if rewards == "bernoulli" else 1
        assert paid.var() == pytest.approx(variance, abs=0.08)


def test_tabular_follows_its_tables():
    task, rollout = random_play("tabular", slots=4000, states=3, actions=2)
    state, successor = rollout.obs.argmax(axis=-1), rollout.final_obs.argmax(axis=-1)
    assert not state[..., 0].any() and rollout.truncated[..., 9].all()
    assert not rollout.terminated.any()
    for s, a in np.ndindex(3, 2):
        here = (state == s) & (rollout.action[..., 0] == a)
        shares = np.bincount(successor[here], minlength=3) / here.sum()
        np.testing.assert_allclose(shares, task["transitions"][s, a], atol=0.04)
        assert rollout.reward[here].mean() == pytest.approx(task["mean_rewards"][s, a], abs=0.08)


@pytest.mark.parametrize("name", COMPILED)
def test_tasks_differ_but_the_first_observation_does_not_show_it(name):
    sampler = qs.Sampler(qs.tasks(name))
    first, second = (random_play(name, [task])[1] for task in sampler.draw(2, key()))
    assert differ(first.reward, second.reward)
    np.testing.assert_array_equal(first.obs[:, :, 0], second.obs[:, :, 0])


@pytest.mark.parametrize("name", COMPILED)
def test_splits_never_share_a_task(name):
    sampler = qs.Sampler(qs.tasks(name))
    drawn = [sampler.draw(50, key(), split) for split in ("train", "validation", "test", "test")]
    assert len({task_id(task) for tasks in drawn for task in tasks}) == 150


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize("name", COMPILED)
def test_gymnasium_accepts_the_registered_family(name):
    env = gym.make(FAMILIES[name].gymnasium_id)
    check_env(env.unwrapped)
    (task,) = env.unwrapped.sample_tasks(1)
    env.unwrapped.set_task(task)
    env.reset(seed=0)
    env.action_space.seed(0)
    horizon = qs.tasks(name).spec.horizon
    ends = [any(env.step(env.action_space.sample())[2:4]) for _ in range(horizon)]
    assert ends[-1] and task_id(env.unwrapped.task) == task_id(task)


def test_the_registered_navigation_uses_its_task():
    env = gym.make("quickstudy/Navigation-v0", task={"goal": np.array([0.4, 0.4])})
    env.reset()
    assert env.step(np.float32([0.1, 0]))[1] == pytest.approx(-0.5)


def test_older_ids_name_their_own_variants():
    assert qs.tasks("Bandit-K10-v0").spec.action.counts == (10,)
    assert (
        qs.tasks("2DNavigation-v0").spec
        == qs.tasks("navigation", env_args={"actions": "clip"}).spec
    )


def test_a_compiled_task_can_be_varied():
    far = qs.uniform([2, 3], [2.5, 3.5])
    sampler = qs.Sampler(qs.tasks("navigation", vary_ood={"goal": far}))
    assert all(task["goal"][1] > 3 for task in sampler.draw(9, key(), "ood"))
    assert all(task["goal"][1] < 1 for task in sampler.draw(9, key(), "test"))
    with pytest.raises(qs.InputError, match=r"shape \(2,\)"):
        qs.tasks("navigation", vary={"goal": qs.uniform(0, 1)})


def test_a_whole_number_default_does_not_truncate_varied_values():
    class Whole(Navigation):
        def sample_task(self, rng):
            return {"goal": np.array([1, 1])}

    assert qs.tasks(Whole).task_from({"goal": [0.5, 1.7]})["goal"].tolist() == [0.5, 1.7]


def test_point_goal_has_fixed_sets_of_goals_that_keep_apart():
    family, splits = qs.tasks("point-goal"), ("train", "validation", "test", "ood")

    def goals(split, seed):
        drawn = family.sample(np.random.default_rng(seed), 100, split)
        return np.unique([task["goal"] for task in drawn], axis=0)

    for split in splits:
        inner, outer = (0.7, 1) if split == "ood" else (0.2, 0.7)
        radii = np.hypot(*goals(split, 0).T)
        assert len(radii) == 100 and inner < radii.min() < radii.max() < outer
        np.testing.assert_array_equal(goals(split, 0), goals(split, 1))
    assert pdist(np.concatenate([goals(split, 0) for split in splits])).min() > 0.01
    assert [0.0976, 0.4304] in goals("train", 0).round(4).tolist()  # in every release


def test_point_goal_moves_a_twentieth_at_most_and_ends_on_the_goal():
    env = gym.make("quickstudy/PointGoal-v0", task={"goal": np.array([0.1, -0.045])})
    env.reset(seed=0)
    steps = [env.step(np.float32([1, -0.025])) for _ in range(2)]
    np.testing.assert_allclose([step[1] for step in steps], [-np.hypot(0.05, 0.02), -0.005], 1e-4)
    assert [step[2] for step in steps] == [False, True]
