"""`--on-end`: what a failure is charged on each back end, and when a study needs to be told."""

import time

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import key
from process_plants import Shifts, Spilling, Tank, Truncating
from simulators import box

import quickstudy as qs
from quickstudy.core.episodes import by_episode
from quickstudy.plants.checks.check import check
from quickstudy.plants.checks.fairness import ending_that_pays, require_fair
from quickstudy.sampling.layout import Layout

HORIZON = 20


class CompiledSpilling(qs.CompiledEnv):
    observation_space, action_space, horizon = box(1), box(1, 1), HORIZON

    def sample_task(self, rng):
        return {}

    def reset(self, task, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, task, level, action, key):
        return level + action, level + action, jnp.float32(-1), level[0] + action[0] > 1, {}


def lanes(mode):
    return lambda num_envs=1: gym.vector.SyncVectorEnv([Spilling] * num_envs, autoreset_mode=mode)


KINDS = {
    "host": Spilling,
    "compiled": CompiledSpilling,
    **{mode.value: lanes(mode) for mode in gym.vector.AutoresetMode},
}


@pytest.mark.parametrize("kind", KINDS)
def test_where_every_step_costs_the_same_a_failure_saves_nothing(kind):
    with qs.Sampler(qs.tasks(KINDS[kind], horizon=HORIZON, on_end="failure"), workers=0) as sampler:
        actor = qs.RandomActor(sampler.spec)
        whole = sampler.episodes(actor, [{}], key(), slots=8, quota=2)
        parts = [sampler.rows(actor, [{}], key(n), slots=1, rows=25) for n in range(4)]
    returns, lengths, _ = by_episode(whole, 2)
    assert (lengths < HORIZON).sum() > 4 and (returns == -HORIZON).all()

    reward, ends = (
        np.concatenate([get(x)[x.valid] for x in parts])
        for get in (lambda x: x.reward, lambda x: x.terminated | x.truncated)
    )
    totals = np.cumsum(reward)[ends]
    assert len(totals) > 5 and (totals == -HORIZON * np.arange(1, len(totals) + 1)).all()


class CompiledDocking(CompiledSpilling):
    def step(self, *arguments):
        *outcome, ends, _ = super().step(*arguments)
        return *outcome, ends, {"is_success": ends}


def docking():
    return Spilling(says_success=True)


@pytest.mark.parametrize(
    "env",
    [docking, CompiledDocking, lambda num_envs=1: gym.vector.SyncVectorEnv([docking] * num_envs)],
)
def test_an_ending_that_reports_success_is_not_charged(env):
    with qs.Sampler(qs.tasks(env, horizon=HORIZON, on_end="failure"), workers=0) as sampler:
        rollout = sampler.episodes(qs.RandomActor(sampler.spec), [{}], key(), slots=16)
    returns, lengths, _ = by_episode(rollout, 1)
    assert (lengths < HORIZON).any() and (returns == -lengths).all()


def test_a_penalty_that_is_paid_once_is_not_charged_for_each_step():
    class Fined(Spilling):
        def step(self, action):
            obs, reward, spills, *rest = super().step(action)
            return obs, reward - 100 * spills, spills, *rest

    with qs.Sampler(qs.tasks(Fined, on_end="failure"), workers=0) as sampler:
        rollout = sampler.episodes(qs.RandomActor(sampler.spec), [{}], key(), slots=16)
    spilled = rollout.terminated.any(axis=-1)
    assert spilled.any() and (rollout.reward.sum(axis=-1) == -HORIZON - 100 * spilled).all()


@pytest.mark.parametrize(
    ("env", "options", "pays"),
    [
        (Spilling, {}, True),
        (CompiledSpilling, {}, True),
        (KINDS["NextStep"], {"horizon": HORIZON}, True),
        (Spilling, {"on_end": "natural"}, False),
        (Spilling, {"env_args": {"reward": 1.0}}, False),
        (Spilling, {"env_args": {"says_success": True}}, False),
        (Tank, {}, False),
        (Truncating, {}, True),
        (Truncating, {"on_end": "failure"}, True),
        (Truncating, {"on_end": "natural"}, False),
        (Shifts, {}, False),
    ],
)
def test_an_ending_that_pays_is_found(env, options, pays):
    assert ("--on-end" in (ending_that_pays(qs.tasks(env, **options)) or "")) is pays


def test_check_names_the_option():
    found = check(qs.tasks(Spilling), Layout(0))
    assert not found["fit"] and "--on-end failure" in found["findings"][2]["message"]
    assert check(qs.tasks(Spilling, on_end="failure"), Layout(0))["fit"]


def test_a_key_that_only_the_reward_shows_is_named():
    vary = {"inflow": "uniform(0.4,0.6)", "price": "uniform(0,1)"}
    with pytest.raises(qs.InputError, match=r"^price shows only in .* --give-reward"):
        require_fair(qs.tasks(Tank, vary=vary), True)
    with pytest.raises(qs.InputError, match=r"^goal shows only in"):
        require_fair(qs.tasks("navigation"), True)
    assert require_fair(qs.tasks(Tank, vary=vary), False).rows.size


def test_a_key_behind_a_slow_simulators_dead_time_is_not_refused():
    class Analysed(Tank):
        def step(self, action):
            time.sleep(0.02)
            obs, *rest = super().step(action)
            return obs * (self.steps > 17), *rest

    assert require_fair(qs.tasks(Analysed, vary={"inflow": "uniform(0.4,0.6)"}), True).rows.size
