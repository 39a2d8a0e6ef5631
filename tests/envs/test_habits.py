"""Simulators as people write them: each is run rightly, or is refused."""

import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import plants
import pytest
from helpers import SMALL_FLAGS, assert_same_episodes, key, played, problems_of, read_metrics
from hypothesis import given
from hypothesis import strategies as st
from plants import Compounding, OneEngine, OneLicence, OneSetting, Slider, Stiff

import quickstudy as qs
from quickstudy.core.episodes import slot_returns
from quickstudy.core.types import Traits
from quickstudy.plants.checks.findings import try_out
from quickstudy.plants.checks.survey import survey
from quickstudy.sampling.layout import Layout
from quickstudy.sampling.waves import plan_waves

MASS = {"mass": qs.uniform(1, 3)}
MASS_FLAG = "--vary mass=uniform(1,3)"
HERE = Layout(workers=0)


def plant(name):
    return Path(f"{plants.__file__}:{name}")


def drawn(family, count=4):
    return family.sample(np.random.default_rng(0), count, "train")


def unseeded(base):
    class Unseeded(base):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=int(np.random.default_rng().integers(2**31)))

    return Unseeded


def test_a_sound_simulator_has_no_traits():
    family = qs.tasks(Slider, vary=MASS)
    assert not problems_of(family, HERE) and family.traits == Traits()


@pytest.mark.parametrize("env", [OneEngine, OneSetting, OneLicence, plants.singleton])
def test_instances_that_share_state_never_share_a_process(env):
    family = qs.tasks(env, vary=MASS)
    by_hand = lambda task: Slider(task["mass"])  # noqa: E731
    assert_same_episodes(family, drawn(family), by_hand, num_envs=None)
    assert any(
        "share state" in message for _, message in problems_of(qs.tasks(env, vary=MASS), HERE)
    )


def test_shared_state_shows_through_noise():
    assert "instances" in dict(problems_of(qs.tasks(unseeded(OneEngine), vary=MASS), HERE))
    assert "instances" not in dict(problems_of(qs.tasks(unseeded(Slider), vary=MASS), HERE))


def test_trying_a_shared_object_out_leaves_it_as_it_was():
    for _ in range(2):
        family = qs.tasks(plants.singleton, vary={"mass": "scale(2,2)"})
        assert drawn(family, 1) == [{"mass": 2}]
        played(family, drawn(family))


def test_a_stream_on_one_engine_gets_a_process_for_each_slot():
    def rows(env, **layout):
        family = qs.tasks(env, vary=MASS)
        with qs.Sampler(family, **layout) as sampler:
            actor = qs.RandomActor(sampler.spec)
            return sampler.rows(actor, drawn(family, 3), key(), slots=1, rows=12).obs

    assert np.array_equal(rows(OneEngine), rows(Slider))
    with pytest.raises(qs.InputError, match=r"share state.*--workers"):
        rows(OneEngine, workers=0)


@given(st.integers(1, 12), st.integers(1, 12), st.integers(1, 9))
def test_as_many_lanes_as_shards_leaves_each_one_instance(tasks, slots, shards):
    waves = plan_waves(tasks, slots, shards, shards)
    assert {wave.shape for shard in waves for wave in shard} == {(1, 1)}


def test_a_task_that_compounds_gets_a_new_instance():
    family = qs.tasks(Compounding)
    assert_same_episodes(family, drawn(family), lambda task: Slider(task["task"]["scale"]))
    for env in (Compounding, unseeded(Compounding)):
        assert "rebuilt for each task" in dict(problems_of(qs.tasks(env), HERE))["instances"]

    def doubling(env, task):
        env.mass *= task["factor"]

    family = qs.tasks(Slider, vary={"factor": qs.uniform(1, 2)}, setter=doubling)
    assert_same_episodes(family, drawn(family), lambda task: Slider(task["factor"]))


def test_a_reset_that_seeds_itself_is_named_by_check_and_by_the_report(cli):
    Path("sim.py").write_text(
        "from plants import Slider\n"
        "class Reseeding(Slider):\n"
        "    def reset(self, *, seed=None, options=None):\n"
        "        return super().reset(seed=42)\n"
    )
    checked = cli("check sim.py:Reseeding --workers 0 --json", MASS_FLAG).json
    (seeding,) = (each for each in checked["findings"] if each["topic"] == "seeding")
    assert not seeding["ok"] and "seed changes nothing" in seeding["message"]

    for run, env in (("same", "sim.py:Reseeding"), ("varied", plant("Slider"))):
        cli("train maml", env, MASS_FLAG, SMALL_FLAGS, "--workers 0 --iterations 1 --out", run)
        assert cli("report", run, "--tasks 4").status == 0
        assert ("covers one start" in Path(run, "report.html").read_text()) == (run == "same")


def test_a_simulator_without_randomness_is_fit_and_has_one_start():
    class Still(Slider):
        def reset(self, *, seed=None, options=None):
            self.state = np.zeros(2)
            return self.state.copy(), {}

    family = qs.tasks(Still, vary=MASS)
    assert not problems_of(family, HERE) and family.traits.one_start


@pytest.mark.parametrize("fallback", [lambda: 42, lambda: np.random.SeedSequence().entropy])
def test_later_episodes_differ_and_repeat_where_reset_invents_a_seed(fallback):
    class Inventive(Slider):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=fallback() if seed is None else seed)

    first, second = (played(qs.tasks(Inventive), [{}] * 4) for _ in range(2))
    assert len(np.unique(first.obs[first.first][:, 0])) == 8
    assert np.array_equal(first.obs, second.obs)


class Whitening(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.stats = {"mean": np.zeros(2), "seen": 0}

    def observation(self, obs):
        self.stats["seen"] += 1
        self.stats["mean"] += (obs - self.stats["mean"]) / self.stats["seen"]
        return obs - self.stats["mean"]


@pytest.mark.parametrize(
    "wrapper", [gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward, Whitening]
)
def test_running_statistics_are_refused(wrapper):
    family = qs.tasks(lambda mass: gym.Wrapper(wrapper(Slider(mass))), vary=MASS)
    with pytest.raises(qs.InputError, match=rf"{wrapper.__name__}.*normalizes .* by itself"):
        problems_of(family, HERE)


def test_frozen_or_logged_statistics_are_fine():
    class Logging(Whitening):
        def observation(self, obs):
            super().observation(obs)
            return obs

    def frozen(env):
        wrapper = gym.wrappers.NormalizeObservation(env)
        wrapper.update_running_mean = False
        return wrapper

    for wrapper in (frozen, Logging, gym.wrappers.RecordEpisodeStatistics):
        assert not problems_of(qs.tasks(lambda mass: wrapper(Slider(mass)), vary=MASS), HERE)  # noqa: B023


class Wearing(Slider):
    def step(self, action):
        self.drag += 0.1 * abs(action[0])
        return super().step(action)


def test_state_that_outlives_a_reset_reaches_no_other_episode():
    family = qs.tasks(Wearing, vary=MASS)
    tasks = drawn(family, 1) * 3

    class Renewed(Wearing):
        def reset(self, **options):
            self.drag = 0.0
            return super().reset(**options)

    assert_same_episodes(family, tasks, lambda task: Renewed(task["mass"]), quota=1)
    ((_, message),) = problems_of(qs.tasks(Wearing, vary=MASS), HERE)
    assert "rebuilt for each episode" in message


def test_a_parts_own_generator_gives_each_episode_its_own_noise():
    class Sensed(Slider):
        def __init__(self):
            super().__init__()
            self.sensor = {"rng": np.random.default_rng(0)}

        def step(self, action):
            _, *rest = super().step(action)
            return self.sensor["rng"].random(2), *rest

    one, many = (played(qs.tasks(Sensed), [{}] * 3, num_envs=n).final_obs for n in (1, 3))
    assert np.array_equal(one, many) and len(np.unique(one)) == one.size


def test_a_reset_that_moves_on_to_the_next_scenario_is_refused():
    class Rotating(Slider):
        day = 0

        def reset(self, **options):
            self.day += 1
            self.drag = self.day % 7 / 10
            return super().reset(**options)

    with pytest.raises(qs.InputError, match=r"depends on the ones before.*np_random"):
        played(qs.tasks(Rotating, vary=MASS), [{}])


def test_a_script_sees_none_of_our_arguments(cli, monkeypatch):
    Path("script.py").write_text(
        "import argparse\nfrom plants import Slider\n"
        "parser = argparse.ArgumentParser()\nparser.add_argument('--drag', default=0.5)\n"
        "parser.parse_args()\n"
        "def make(mass=1):\n    return Slider(mass, parser.parse_args().drag)\n"
    )
    monkeypatch.setattr(sys, "argv", ours := ["quickstudy", "check", "--vary"])
    assert cli("check script.py:make --workers 0 --json", MASS_FLAG).json["fit"]
    assert sys.argv is ours

    Path("strict.py").write_text(
        "import argparse\np = argparse.ArgumentParser()\np.add_argument('x')\np.parse_args()"
    )
    status, _, err = cli("check strict.py:make")
    assert status == 2 and "Give its flags defaults" in err


@pytest.mark.parametrize(
    ("reward", "words"),
    [
        (np.zeros(2), r"has shape \(2,\)"),
        ((1.0, 2.0, 3.0), r"has shape \(3,\)"),
        ({"speed": 1.0}, "is a dict of speed"),
        (None, "is None"),
        ("1.5", "is '1.5'"),
        (1j, "is 1j"),
    ],
)
@pytest.mark.parametrize("on_failure", ["stop", "end"])
def test_a_reward_must_be_one_number(reward, words, on_failure):
    class Odd(Slider):
        def step(self, action):
            obs, usual, *rest = super().step(action)
            self.steps = getattr(self, "steps", 0) + 1
            return obs, reward if self.steps > 12 else np.array([[usual]]), *rest

    for use in (
        lambda family: problems_of(family, HERE),
        lambda family: played(family, [{}]),
    ):
        with pytest.raises(qs.InputError, match=f"reward {words}, and must be one number"):
            use(qs.tasks(Odd, on_failure=on_failure))


@pytest.mark.parametrize("fault", ["raise", "nan", "overflow"])
def test_a_failure_ends_the_episode_and_never_pays(fault):
    def episodes(limit, on_failure="end"):
        arguments = {"fault": fault, "limit": limit}
        family = qs.tasks(Stiff, vary=MASS, env_args=arguments, on_failure=on_failure)
        with qs.Sampler(family, workers=0, num_envs=4) as sampler:
            actor = qs.RandomActor(sampler.spec)
            return sampler.episodes(actor, drawn(family), key(), slots=16), sampler.usage.failures

    (sound, none), (failing, count) = episodes(2), episodes(0.8)
    pushed = sound.action[..., 0] > 0.8
    failed = pushed.any(axis=-1)
    assert none == 0 and 20 < count == failed.sum() < 60
    assert (failing.valid.sum(axis=-1) == np.where(failed, pushed.argmax(axis=-1) + 1, 8)).all()
    assert (failing.terminated.any(axis=-1) == failed).all() and np.isfinite(
        failing.final_obs
    ).all()
    gain = slot_returns(failing) - slot_returns(sound)
    assert (gain[failed] < 0).all() and not gain[~failed].any()
    with pytest.raises(qs.RunError, match="--on-failure end"), np.errstate(over="ignore"):
        episodes(0.8, "stop")


def test_failures_are_counted_in_every_result(cli):
    train = ("train maml", plant("Stiff"), MASS_FLAG, SMALL_FLAGS, "--iterations 2 --json")
    status, _, err = cli(*train, "--out stopped")
    assert status == 1 and "did not converge" in err and "--on-failure end" in err

    assert cli(*train, "--on-failure end --workers 1 --out run").json["failures"] > 0
    first, second = (line["failures"] for line in read_metrics("run"))
    assert 0 < first < second
    assert "The simulator failed in" in cli("eval run --tasks 4").out
    assert cli("eval run --tasks 4 --env-arg limit=2 --json").json["failures"] == 0
    assert cli("eval run --tasks 4 --on-failure stop").status == 1

    status, _, err = cli(*train, "--on-failure end --env-arg limit=-2 --out never")
    assert status == 1 and "first step of every episode" in err and "did not converge" in err


class Ignoring(Slider):
    def __init__(self, mass=1.0, colour=1.0):
        super().__init__(mass)


class Gusty(Ignoring):
    """Its noise is its own, and so rare that two episodes usually agree."""

    def step(self, action):
        self.state[1] += np.random.default_rng().random() < 0.02
        return super().step(action)


@pytest.mark.parametrize("env", [Ignoring, unseeded(Ignoring), Gusty])
def test_randomness_is_not_taken_for_an_effect(env):
    found = try_out(qs.tasks(env, vary=MASS | {"colour": qs.uniform(1, 3)}), HERE)
    assert {name: x.effect for name, x in found.keys.items()} == {"mass": True, "colour": False}
    assert found.refusal is None and any("in colour" in message for _, message in found.problems)


def test_an_effect_that_needs_held_actions_is_found():
    class Walled(Slider):
        max_episode_steps = 30

        def __init__(self, wall=9.0):
            super().__init__()
            self.wall = wall

        def step(self, action):
            self.state[1] = np.clip(self.state[1], -self.wall, self.wall)
            return super().step(action)

    assert try_out(qs.tasks(Walled, vary={"wall": qs.uniform(1.8, 2)}), HERE).keys["wall"].effect


def test_a_family_in_which_no_key_has_an_effect_is_refused_unless_that_is_allowed(cli):
    idle = (Path(f"{__file__}:Ignoring"), "--vary colour=uniform(1,3) --workers 0")
    checked = cli("check", *idle, "--json").json
    assert not checked["fit"] and checked["parameters"]["mass"] == 1
    assert checked["keys"] == {"colour": {"route": "a constructor argument", "effect": False}}

    train = ("train maml", *idle, SMALL_FLAGS, "--iterations 1 --out run")
    status, _, err = cli(*train)
    assert status == 2 and "--allow-no-effect" in err and "  mass=1" in err
    assert not Path("run").exists()
    assert cli(*train, "--allow-no-effect").status == 0


def test_check_lists_what_can_vary(cli):
    listed = cli("check CartPole-v1 --workers 0").out
    assert "\n  masspole=0.1\n" in listed and '--vary "gravity=scale(0.7,1.3)"' in listed
    assert "state" not in listed.partition("Its numbers")[2]


def test_a_slow_first_build_is_not_taken_for_the_cost_of_every_build():
    class Importing(Slider):
        waits = ()

        def __init__(self, *arguments, **named):
            time.sleep(sum(Importing.waits))
            Importing.waits = ()
            super().__init__(*arguments, **named)

    family = qs.tasks(Importing, horizon=5)
    Importing.waits = (0.8,)
    assert survey(family, side_by_side=False).cost.build_seconds < 0.8
