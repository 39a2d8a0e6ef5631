"""What only environments written in Python can get wrong."""

import random

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same, differ, key, line_tasks, problems_of, simulator
from simulators import Line, Noise, OldGym, box

import quickstudy as qs
from quickstudy.sampling.layout import Layout


def collect(family, seed=0, tasks=2, slots=4, quota=1, **options):
    with qs.Sampler(family, **{"workers": 0, "num_envs": 64, **options}) as sampler:
        drawn = sampler.draw(tasks, key(seed))
        actor = qs.RandomActor(sampler.spec)
        return sampler.episodes(actor, drawn, key(seed), slots=slots, quota=quota)


def test_streams_belong_to_slots_and_not_to_workers():
    family = qs.tasks(Noise)
    streams = [collect(family, quota=2, workers=n, num_envs=5).obs[..., 0] for n in (0, 1, 3)]
    assert_same(streams[1:], streams[:1] * 2)
    both_seeds = np.stack([streams[0], collect(family, seed=1, quota=2).obs[..., 0]])
    assert len(np.unique(both_seeds)) == both_seeds.size


def test_reset_seed_fixes_the_start_but_not_what_follows():
    noise = collect(qs.tasks(Noise, reset_seed=3), quota=2).obs[..., 0]
    assert (noise[..., [0, 4]] == np.float32(np.random.default_rng(3).random())).all()
    assert len(np.unique(noise[..., [1, 5]])) == 16


class Reusing(Line):
    """All instances write into one buffer, and spoil the action that they were given."""

    buffer = np.zeros(1)

    def reset(self, **options):
        self.buffer[:], info = super().reset(**options)
        return self.buffer, info

    def step(self, action):
        self.buffer[:], *rest = super().step(action)
        action[:] = 99
        return self.buffer, *rest


def test_reused_buffers_do_no_harm():
    assert_same(collect(qs.tasks(Reusing), quota=2), collect(qs.tasks(Line), quota=2))


def test_an_environment_that_resets_itself_adds_no_phantom_step():
    wrapped = qs.tasks(lambda: gym.wrappers.Autoreset(gym.wrappers.TimeLimit(Line(), 8)))
    assert_same(collect(wrapped, quota=3), collect(qs.tasks(Line), quota=3))


def test_values_outside_the_declared_space_arrive_intact():
    class Liar(Line):
        observation_space = spaces.Box(0, 1, (1,), np.int8)

    obs = collect(qs.tasks(Liar, env_args={"offset": 1000.5})).obs[:, :, 0]
    assert (abs(obs - 1000.5) < 0.11).all()


class Nested(Line):
    observation_space = spaces.Dict(
        {"b": spaces.Tuple((spaces.Discrete(3, start=-1), box(1))), "a": spaces.MultiBinary(2)}
    )

    def reset(self, **options):
        return self._nested(super().reset(**options)[0]), {}

    def step(self, action):
        obs, *rest = super().step(action)
        return self._nested(obs), *rest

    def _nested(self, obs):
        items = [("a", [1, 0]), ("b", (-1, obs))]
        return dict(items[:: 1 if self.steps % 2 else -1])


def test_nested_observations_flatten_in_the_order_of_their_space():
    rollout, plain = collect(qs.tasks(Nested)), collect(qs.tasks(Line))
    for t in range(8):
        value = {"a": np.int8([1, 0]), "b": (-1, plain.obs[0, 0, t])}
        np.testing.assert_allclose(
            rollout.obs[0, 0, t], spaces.flatten(Nested.observation_space, value)
        )


def examined(family):
    """As before training. The probes choose each key's route, on instances that do not count."""
    problems_of(family, Layout(workers=0))
    Line.clear_counts()
    return family


def test_instances_are_capped_and_rebuilt_only_when_their_task_changes():
    family = examined(qs.tasks(Line, vary={"goal": qs.uniform(-1, 1)}))
    with qs.Sampler(family, workers=0, num_envs=8) as sampler:
        actor, tasks = qs.RandomActor(sampler.spec), sampler.draw(4, key())
        for slots in (6, 6, 1):
            sampler.episodes(actor, tasks, key(), slots=slots)
        assert Line.built == 8
        sampler.episodes(actor, [*tasks[:3], {"goal": 0.5}], key(), slots=6)
        assert Line.built == 10
        assert sampler.usage.env_steps == Line.steps_taken
    assert (Line.most_alive, Line.alive) == (8, 0)


def test_an_attribute_needs_no_rebuild_and_never_lingers():
    family = examined(qs.tasks(Line, vary={"gain": qs.uniform(0, 2)}))
    with qs.Sampler(family, workers=0, num_envs=1) as sampler:
        tasks = [{"gain": 2.0}, {"gain": 0.0}, {}]
        rollout = sampler.episodes(qs.RandomActor(sampler.spec), tasks, key(), slots=1)
    gains = (rollout.final_obs - rollout.obs) / (0.3 * rollout.action)
    np.testing.assert_allclose(gains[:, 0, 0, 0], [2, 0, 1], atol=1e-3)
    assert Line.built == 2


@pytest.mark.parametrize("workers", [0, 2])
def test_old_gym_code_runs_and_repeats(workers):
    family = qs.tasks(OldGym)
    states = random.getstate(), np.random.get_state()[1].copy()  # noqa: NPY002
    first, second, other = (collect(family, seed, quota=2, workers=workers) for seed in (0, 0, 1))
    assert_same(first, second)
    assert differ(first.obs[:, :, 0], other.obs[:, :, 0])
    assert len(np.unique(first.obs[:, :, 0])) == 8
    assert first.truncated[..., [7, 15]].all() and not first.terminated.any()
    assert random.getstate() == states[0]
    np.testing.assert_array_equal(np.random.get_state()[1], states[1])  # noqa: NPY002


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raise", "(?s)Traceback.*in step.*RuntimeError: the gearbox broke"),
        ("nan_obs", "an observation with NaN"),
        ("inf_reward", "a reward with NaN or infinity"),
        ("wrong_shape", r"expected shape \(1,\), found \(\)"),
    ],
)
def test_a_fault_is_reported_with_its_task_and_step(fault, words, workers):
    family = qs.tasks(
        str(simulator("Faulty")), vary={"goal": qs.choice(0.25)}, env_args={"fault": fault}
    )
    with pytest.raises(qs.RunError, match=words) as caught:
        collect(family, workers=workers)
    assert "Faulty at step 7 on task goal=0.25" in str(caught.value)
    assert ("(worker " in str(caught.value)) == bool(workers)


def test_success_is_absent_unless_reported():
    assert (collect(line_tasks()).success == -1).all()
