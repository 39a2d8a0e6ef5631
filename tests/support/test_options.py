"""Every option changes what its algorithm does."""

import dataclasses
import functools
import typing

import numpy as np
import pytest
from gymnasium import spaces
from helpers import arrays_of, differ, key
from pucks import Host
from sizes import own_fields, small_options

import quickstudy as qs
from quickstudy.core.options import option_types
from quickstudy.learning.registry import ALGORITHMS, algorithm_class

# Where halving or doubling would not show in so short a run, or there is no default to halve.
VALUES = {
    "anneal_iterations": 1,
    "body": ("2",),
    "buffer_size": 2,
    "cell_size": 100.0,
    "cg_steps": 1,
    "clip_range": 1e-5,
    "curvature_fraction": 1.0,
    "demo_steps": 2,
    "epsilon": 0.9,
    "epsilon_steps": 1,
    "freeze_normalizer_after": 1,
    "gamma": 0.5,
    "her_goals": 1.0,
    "her_strategy": "final",
    "iteration_steps": 100,
    "learning_rate": 0.03,
    "max_grad_norm": 1e-6,
    "max_kl": 1e-9,
    "max_tolerance": 1e-9,
    "memory_size": 3,
    "minibatch_size": 4,
    "minibatch_trials": 1,
    "patience": 1,
    "position": ("1", "2"),
    "reward_scale": 3.0,
    "speed_window": 1,
    "switch_every": 2,
    "target_noise_clip": 0.0,
    "tolerance": 100.0,
    "validation_share": 0.0,
    "worst_case": 0.2,
}
# What must be set for an option to come into play.
BESIDE = {
    "anneal_clip_range": {
        "clip_range": 0.01,
        "anneal_iterations": 1,
        "learning_rate": 0.05,
        "epochs": 4,
    },
    "curvature_fraction": {"fast_batch_size": 80, "num_envs": 80, "batch_episodes": 160},
    "epsilon": {"epsilon_steps": 1},
    "her_goals": {"her": True},
    "her_strategy": {"her": True},
    "memory_size": {"recurrent": True},
    # The first collection of an iteration never lags, and random actions hide a lag.
    "overlap": {"iteration_steps": 100, "epsilon_steps": 1},
    "patience": {"learning_rate": 10.0},
    "recovery_steps": {"tolerance": 0.0, "tolerance_growth": 0.0},
}


class Goals(Host):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        parts = dict.fromkeys(
            ("achieved_goal", "desired_goal", "observation"), self.observation_space
        )
        self.observation_space = spaces.Dict(parts)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(self.compute_reward(self.place, obs["desired_goal"], {})), *rest

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(axis=-1)

    def _seen(self):
        desired = np.full(4, self.goal)
        return {"achieved_goal": self.place, "desired_goal": desired, "observation": self.place}


class Still(Host):
    """Any action costs, so the spread falls, and meets a floor."""

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, -float(np.square(action).sum()), *rest


ENVIRONMENTS = {"her": Goals, "her_goals": Goals, "her_strategy": Goals, "min_std": Still}


@functools.cache
def outcome(algorithm, env):
    """The state after training, and after adapting one stage further than in training."""
    name = next(x for x in ALGORITHMS if algorithm_class(x) is type(algorithm))
    arguments = {"actions": "discrete" if name == "dqn" else "box"}
    vary = {"goal": qs.uniform(-1, 1)}
    tasks = qs.tasks(env, vary=vary, env_args=arguments, allow_no_effect=env is Still)
    inputs, rng, lines = {}, np.random.default_rng(0), []
    if name in ("bc", "mcpo"):
        shown = [(rng.normal(size=(5, 4)), rng.uniform(-0.3, 0.3, (4, 2))) for _ in range(3)]
        inputs["demos"] = [qs.Episode(*each) for each in shown]
    if name == "manager":
        inputs["skills"] = qs.train(
            qs.Skills(**small_options("skills")), tasks, iterations=1, workers=0
        )
    agent = qs.train(algorithm, tasks, iterations=4, workers=0, callback=lines.append, **inputs)
    state = agent.state
    if stages := algorithm.plan(tasks.spec).stages:
        with qs.Sampler(tasks, workers=0) as sampler:
            for stage in range(stages + 1):
                state = algorithm.adapt(state, sampler, sampler.draw(2, key()), key(stage))
    return arrays_of((agent.state, state, len(lines)))


def other_value(algorithm, option):
    now, kind = getattr(algorithm, option), option_types(algorithm)[option]
    if option in VALUES:
        return VALUES[option]
    if option == "min_std":
        return 0.99999 * algorithm.initial_std
    if typing.get_origin(kind) is typing.Literal:
        return next(each for each in typing.get_args(kind) if each != now)
    if isinstance(now, tuple):
        return (*now, 3)
    return {bool: not now, int: 2 * now, float: now / 2 or 0.5}[kind]


def cases():
    """An option that several algorithms inherit is tried on all of them only when asked."""
    seen = set()
    for name in ALGORITHMS:
        for field in own_fields(name):
            marks = [pytest.mark.exhaustive] * ((field.name, field.metadata["help"]) in seen)
            seen.add((field.name, field.metadata["help"]))
            yield pytest.param(name, field.name, marks=marks)


@pytest.mark.parametrize(("name", "option"), list(cases()))
def test_it_changes_the_outcome(name, option):
    own = {field.name for field in own_fields(name)}
    beside = {key: x for key, x in BESIDE.get(option, {}).items() if key in own}
    usual = algorithm_class(name)(**small_options(name) | beside)
    changes = {option: other_value(usual, option)}
    if option == "meta_batch_size" and name == "pearl":
        changes[option] = 1
    changed, env = dataclasses.replace(usual, **changes), ENVIRONMENTS.get(option, Host)
    assert differ(outcome(usual, env), outcome(changed, env))
