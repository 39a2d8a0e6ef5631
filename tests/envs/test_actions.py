"""Actions that change nothing or lack a bound are refused, at a cost that suits the simulator."""

import os
from collections import Counter, deque
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from helpers import problems_of
from plants import Slider
from simulators import box

import quickstudy as qs
from quickstudy.plants.adapters.host import probes
from quickstudy.plants.checks import findings
from quickstudy.plants.checks.refusals import require_suitable
from quickstudy.sampling.layout import Layout

HERE = Layout(workers=0)


def plant(force, space=None, steps=30, delay=0, cost=lambda action: 0):
    class Plant(Slider):
        action_space, max_episode_steps = space or box(3, 1), steps

        def reset(self, **options):
            self.pipe = deque([0.0] * delay)
            return super().reset(**options)

        def step(self, action):
            self.pipe.append(force(action))
            obs, reward, *ends, _ = super().step([self.pipe.popleft()])
            return obs, reward - cost(action), *ends, {"dt": 1.0}

    return Plant


def in_lanes(env):
    return lambda num_envs: gym.vector.SyncVectorEnv([env] * num_envs)


class Compiled(qs.CompiledEnv):
    observation_space, action_space, horizon = box(1), box(3, 1), 5

    def sample_task(self, rng):
        return {}

    def reset(self, task, key):
        return None, jnp.zeros(1)

    def step(self, task, state, action, key):
        return None, action[:1], action[2], False, {}


def noise():
    return os.urandom(1)[0] / 2550


OUTER = plant(lambda a: a[0] - a[2])


@pytest.mark.parametrize(
    ("env", "options", "dead"),
    [
        (OUTER, {}, "action[1]"),
        (OUTER, {"discount_rate": 0.1}, "action[1]"),
        (in_lanes(OUTER), {}, "action[1]"),
        (Compiled, {}, "action[1]"),
        (plant(lambda a: a[1]), {}, "action[0] or action[2]"),
        (plant(lambda a: 1.0, spaces.Discrete(3)), {}, "action[0]"),
        (plant(lambda a: a[0], spaces.MultiDiscrete([2, 4])), {}, "action[1]"),
        (plant(lambda a: a[0] + noise(), box(2, 1), steps=4), {}, "action[1]"),
    ],
)
def test_each_action_that_changes_nothing_is_named(env, options, dead):
    with pytest.raises(qs.InputError, match="--allow-no-effect") as refusal:
        problems_of(qs.tasks(env, **options), HERE)
    assert f"Moving {dead} changed no" in str(refusal.value)
    allowed = problems_of(qs.tasks(env, allow_no_effect=True, **options), HERE)
    assert dead in dict(allowed)["spaces"]


def test_a_package_may_have_a_spare_action_but_not_only_dead_ones(monkeypatch):
    monkeypatch.setattr(findings, "is_users_file", lambda file: False)
    assert "Moving action[1] changed no" in str(problems_of(qs.tasks(OUTER), HERE))
    with pytest.raises(qs.InputError, match="--allow-no-effect"):
        problems_of(qs.tasks(plant(lambda a: 1.0)), HERE)


@pytest.mark.parametrize(
    "env",
    [
        plant(sum, steps=1300, delay=1200),
        plant(lambda a: sum(a > 0.9999)),
        plant(lambda a: float(all(a > 0.99))),
        plant(lambda a: sum(a**2)),
        plant(lambda a: a[0], cost=lambda a: a[1] + a[2]),
        plant(lambda a: a[0], spaces.Box(np.float32([0, 2]), np.float32([1, 2]))),
        plant(lambda a: float(a == 17), spaces.Discrete(40), steps=1),
    ],
    ids=["dead time", "threshold", "together", "even", "reward", "fixed", "one choice of many"],
)
def test_an_effect_that_is_hard_to_meet_is_found(env):
    assert not problems_of(qs.tasks(env), HERE)


Heater = plant(lambda a: a[0] / 500, spaces.Box(0, np.inf, (1,)), steps=10)
Regulator = plant(sum, box(1), steps=10)


@pytest.mark.parametrize(
    "env",
    [
        Heater,
        in_lanes(Heater),
        plant(lambda a: a[0], spaces.Box(100, np.inf, (1,))),
        plant(lambda a: -float(a[0] > 50), box(1)),
    ],
)
def test_an_action_that_needs_more_than_one_unit_is_refused_for_every_method(env):
    with pytest.raises(qs.InputError, match=r"lack a bound.*action_space = Box"):
        qs.train(qs.PPO(), qs.tasks(env), iterations=1, workers=0)


def test_only_methods_that_can_leave_one_unit_take_an_unbounded_action(cli):
    regulator = f"{__file__}:Regulator"
    found = cli("check", Path(regulator), "--workers 0 --json").json
    assert not found["fit"] and "ppo" in found["algorithms"] and "sac" not in found["algorithms"]
    status, _, err = cli("study", Path(regulator), "--vary mass=uniform(1,2) --steps 100")
    assert status == 2 and "belief would keep them within ±1" in err

    require_suitable("sac", qs.SAC(), qs.tasks("navigation", env_args={"actions": "clip"}))
    with pytest.raises(qs.InputError, match="lack a bound"):
        require_suitable("sac", qs.SAC(), qs.tasks("cheetah-vel", env_args={"action_scale": 10}))


def test_a_dicts_mask_of_the_wrong_length_is_refused():
    class Short(Slider):
        observation_space = spaces.Dict(action_mask=spaces.MultiBinary(2))
        action_space = spaces.Discrete(3)

    with pytest.raises(qs.InputError, match="has 2 flags, and Discrete"):
        qs.tasks(Short)


@pytest.mark.parametrize("slow", ["reset_seconds", "build_seconds"])
def test_a_slow_simulator_is_started_about_ten_times(slow, monkeypatch):
    class Counted(Slider):
        calls: ClassVar = Counter()

        def __init__(self, mass=1.0):
            self.calls["build_seconds"] += 1
            super().__init__(mass)

        def reset(self, **options):
            self.calls["reset_seconds"] += 1
            return super().reset(**options)

    measure = probes.measure_cost
    monkeypatch.setattr(probes, "measure_cost", lambda *x: measure(*x)._replace(**{slow: 2.0}))
    monkeypatch.setattr(probes, "SLOW_SECONDS", 0)  # for the measuring itself
    assert not problems_of(qs.tasks(Counted, vary={"mass": qs.uniform(1, 3)}), HERE)
    assert Counted.calls[slow] <= 11
