"""Meta-World's benchmarks, with its own classes as the oracle. `make test-metaworld` runs these."""

import pickle
from collections import Counter
from pathlib import Path

import gymnasium as gym
import metaworld
import numpy as np
import pytest
from helpers import assert_same, key
from metaworld.env_dict import ALL_V3_ENVIRONMENTS, ML45_V3

import quickstudy as qs
from quickstudy.core.spaces import describe_action_space, describe_space, without_bounds
from quickstudy.extras import meta_world
from quickstudy.extras.meta_world import MetaWorldInstance, SpareSimulators

REACH = "metaworld/ML1/reach-v3"
TINY = "--horizon 5 --hidden-sizes 8 --meta-batch-size 4 --iterations 2"


def positions(tasks):
    return [tuple(pickle.loads(task.data)["rand_vec"]) for task in tasks]


@pytest.fixture(scope="module")
def ml1():
    return metaworld.ML1("reach-v3", seed=0)


@pytest.fixture
def few_goals(monkeypatch, tmp_path):
    """Each goal costs a reset, so the larger benchmarks are built with three for a class."""
    monkeypatch.setattr(metaworld, "_N_GOALS", 3)
    monkeypatch.setenv("QUICKSTUDY_CACHE_DIR", str(tmp_path))


def test_the_splits_are_the_benchmarks_own_and_follow_its_seed(ml1):
    def drawn(split, **arguments):
        tasks = qs.tasks(REACH, env_args=arguments).sample(np.random.default_rng(0), 50, split)
        return {tuple(task["positions"]) for task in tasks}

    assert drawn("train") == drawn("validation") == set(positions(ml1.train_tasks))
    assert drawn("test") == set(positions(ml1.test_tasks))
    assert len(drawn("train") | drawn("test") | drawn("test", seed=7)) == 150


def test_goals_are_built_once_and_a_damaged_cache_is_rebuilt(few_goals, tmp_path, monkeypatch):
    built, build = [], meta_world._build
    monkeypatch.setattr(meta_world, "_build", lambda benchmark: built.append(1) or build(benchmark))
    first, again = (qs.tasks(REACH).task_from({"goal": 2})["positions"] for _ in range(2))
    assert len(built) == 1
    (cache,) = (tmp_path / "metaworld").iterdir()
    cache.write_text(cache.read_text()[:40])
    assert_same([first, again], [qs.tasks(REACH).task_from({"goal": 2})["positions"]] * 2)


def test_workers_match_a_plain_loop_while_lanes_change_class(few_goals):
    benchmark, family = metaworld.ML10(seed=0), qs.tasks("metaworld/ML10", horizon=6)
    with qs.Sampler(family, workers=2, num_envs=4) as sampler:
        tasks = sampler.draw(20, key())
        rollout = sampler.episodes(qs.RandomActor(family.spec), tasks, key(), slots=1, quota=2)
    assert Counter(task["name"] for task in tasks) == dict.fromkeys(benchmark.train_classes, 2)
    assert not rollout.obs[..., -3:].any()  # the goal is hidden

    envs = {name: cls() for name, cls in benchmark.train_classes.items()}
    for number, task in enumerate(tasks):
        env = envs[task["name"]]
        env.set_task([t for t in benchmark.train_tasks if t.env_name == task["name"]][task["goal"]])
        for row, action in enumerate(rollout.action[number, 0]):
            if row % 6 == 0:
                np.testing.assert_allclose(rollout.obs[number, 0, row], env.reset()[0], atol=1e-6)
            obs, reward, _, _, info = env.step(action)
            np.testing.assert_allclose(rollout.final_obs[number, 0, row], obs, atol=1e-6)
            assert rollout.reward[number, 0, row] == pytest.approx(reward, abs=1e-5)
            assert rollout.success[number, 0, row] == info["success"]
    assert without_bounds(describe_space(env.observation_space)) == without_bounds(family.spaces[0])
    assert describe_action_space(env.action_space) == family.spaces[1]


def test_no_class_remembers_an_earlier_goal_or_draws_random_numbers(few_goals):
    """So a lane may take any spare simulator, and needs no seed."""
    family = qs.tasks("metaworld/ML45")
    assert [*family.goals("test")] == [*ML45_V3["test"]]
    classes = family.goals("train") | family.goals("test")
    assert classes.keys() == ALL_V3_ENVIRONMENTS.keys()
    for name, (first, second, _) in classes.items():
        lane, traces = MetaWorldInstance(SpareSimulators("v2"), first), []
        for task in (first, second, first):
            lane.assign(task)
            start = lane.reset(len(traces))
            traces.append(np.hstack([start, *(np.hstack(lane.step(np.ones(4))[:2]) for _ in "ab")]))
        assert np.array_equal(traces[0], traces[2]), name
        assert len(family.task_fields(first)["positions"]) == 6


def test_only_the_reward_shows_the_entries_that_are_said_to():
    family = qs.tasks(REACH)
    task, places = family.task_from({}), family.task_space().with_reward_only(family.reward_only)
    moved = task["positions"] + 0.02 * np.isin(np.arange(6), places.reward_only)
    lane, steps = MetaWorldInstance(SpareSimulators("v2"), task), []
    for each in (task, {**task, "positions": moved}):
        lane.assign(each)
        lane.reset(0)
        steps.append(lane.step(np.ones(4, np.float32)))
    (obs, reward, *_), (other_obs, other_reward, *_) = steps
    assert len(places.reward_only) == 3 and (obs == other_obs).all() and reward != other_reward


def test_success_does_not_end_an_episode():
    task = qs.tasks(REACH).task_from({})
    lane, steps = MetaWorldInstance(SpareSimulators("v2"), task), []
    obs = lane.reset(0)
    for _ in range(500):
        obs, *rest = lane.step(np.append(np.clip(10 * (task["positions"][3:] - obs[:3]), -1, 1), 0))
        steps.append(rest)
    _, terminated, truncated, infos = zip(*steps, strict=True)
    assert any(info["success"] for info in infos[:100]) and not any(terminated)
    assert truncated.index(True) == 499


def test_upstream_ml1_train_id_serves_the_test_goals(ml1):
    """If this fails, Meta-World has mended it: take the warning out of docs/metaworld.md."""
    envs = gym.make_vec("Meta-World/ML1-train", env_name="reach-v3", seed=0, meta_batch_size=1)
    assert positions(envs.get_attr("tasks")[0]) == positions(ml1.test_tasks)


def test_train_eval_and_adapt(cli):
    result = cli("train maml", REACH, TINY, "--fast-batch-size 2 --out run --json").json
    assert result["held_out"] and result["episodes"] == 3
    assert qs.load("run")._config.recipe.env_args == {"seed": 0, "reward_function_version": "v2"}

    result = cli("eval run --json").json
    scores = result["metaworld"]
    assert len({each["goal"] for each in scores["goals"]}) == result["tasks"] == 40
    assert scores["departures"] == ["episodes cut at 5 steps"]
    assert scores["adaptation_episodes"] == 2
    assert scores["classes"][0]["return"] == pytest.approx(result["curve"][1]["return"]["mean"])

    other = cli("eval run --stages 0 --env-arg reward_function_version=v1 --json").json
    assert "v1 rewards" in other["metaworld"]["departures"]

    assert cli("report run --tasks 4 --out page.html").status == 0
    page = Path("page.html").read_text(encoding="utf-8")
    assert "positions[0]" in page
    assert "--vary-ood" not in page and "--tasks 200" not in page

    assert cli("adapt run --task name=reach-v3 goal=7 --out one").status == 0
    assert cli("eval one --episodes 2 --json").json["metaworld"]["goals"][0]["goal"] == 7
    assert "The goal must be at most 49" in cli("adapt run --task goal=50 --out two").err


def test_the_revealed_task_holds_the_positions():
    family = qs.tasks(REACH, reveal_task=True, horizon=2)
    with qs.Sampler(family, workers=0) as sampler:
        (task,) = sampler.draw(1, key())
        rollout = sampler.episodes(qs.RandomActor(family.spec), [task], key(), slots=1)
    np.testing.assert_allclose(rollout.obs[0, 0, 1, -6:], task["positions"], atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("metaworld/ML1/reach-v2", "Did you mean metaworld/ML1/reach-v3"),
        ("metaworld/ML1", "metaworld/ML1/CLASS"),
        (f"{REACH} --vary mass=uniform(1,2)", "Leave out --vary"),
        (f"{REACH} --horizon 501", "end after 500"),
        (f"{REACH} --env-arg sed=1", "Did you mean seed"),
        (f"{REACH} --env-arg seed=-1", "seed must be at least 0"),
        (f"{REACH} --env-arg reward_function_version=3", "v1 or v2"),
    ],
)
def test_refusals(arguments, message, cli):
    result = cli("check", arguments)
    assert result.status == 2 and message in result.err
