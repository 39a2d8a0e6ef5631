"""One suite for every back end, with Gymnasium's SyncVectorEnv as the oracle."""

import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, key
from simulators import Probe

import quickstudy as qs

HORIZON = 5
TASKS = [{"task": length} for length in (1.0, 3.0, 5.0, 9.0, 2.0)]
BACK_ENDS = {
    "compiled": {},
    "compiled waves": {"num_envs": 4},
    "in-process": {"workers": 0, "num_envs": 64},
    "in-process waves": {"workers": 0, "num_envs": 1},
    "workers": {"workers": 2, "num_envs": 64},
    "worker waves": {"workers": 3, "num_envs": 7},
}


class CompiledProbe(qs.CompiledEnv):
    observation_space, action_space, horizon = Probe.observation_space, Probe.action_space, HORIZON

    def sample_task(self, rng):
        return {"task": rng.uniform(1, 9)}

    def reset(self, task, key):
        obs = jnp.array([task["task"], 0, 0])
        return obs, obs

    def step(self, task, state, action, key):
        obs = state + jnp.array([0, 1, action[0]])
        terminated = (obs[1] >= task["task"]) | (obs[2] > 1.5)
        info = {"pushed": action, "success": obs[1] == 2}
        return obs, obs, action[1] + task["task"], terminated, info


class Counting(eqx.Module):
    """Acts at random around `bias`, counts its steps, and records all that it was shown."""

    bias: object
    start: int = 0

    def initial_memory(self):
        return {"steps": jnp.int32(self.start)}

    def act(self, memory, percept, key):
        action = self.bias + jax.random.normal(key, (2,))
        extras = {"steps": memory["steps"], "bias": self.bias, **percept._asdict()}
        return action, {"steps": memory["steps"] + 1}, extras


ACTOR = Counting(qs.PerTask(np.linspace(0.5, -0.5, 10, dtype=np.float32).reshape(5, 2)))


def open_sampler(name):
    if name.startswith("compiled"):
        family = qs.tasks(CompiledProbe if "waves" in name else lambda: CompiledProbe())
    else:
        family = qs.tasks(Probe, vary={"task": qs.uniform(1, 9)}, horizon=HORIZON)
    return qs.Sampler(family, info={"pushed": (2,), "absent": ()}, **BACK_ENDS[name])


@pytest.fixture(scope="module")
def samplers():
    """All are open at once."""
    opened = {name: open_sampler(name) for name in BACK_ENDS}
    yield opened
    for each in opened.values():
        each.close()


@pytest.fixture(params=BACK_ENDS)
def sampler(request, samplers):
    return samplers[request.param]


@pytest.fixture(params=[name for name in BACK_ENDS if "waves" not in name])
def roomy_sampler(request, samplers):
    return samplers[request.param]


def assert_matches_oracle(rollout):
    slots = rollout.valid.shape[1]
    oracle = gym.vector.SyncVectorEnv(
        [
            lambda t=t: gym.wrappers.TimeLimit(Probe(**t), HORIZON)
            for t in TASKS
            for _ in range(slots)
        ],
        autoreset_mode=gym.vector.AutoresetMode.SAME_STEP,
    )
    obs, _ = oracle.reset(seed=0)
    first = np.ones(len(obs), bool)
    for t in range(rollout.valid.shape[2]):
        rows = rollout._replace(memory=None)
        row = jax.tree.map(lambda x, t=t: x[:, :, t].reshape(-1, *x.shape[3:]), rows)
        legal = np.float32([0, 6]) + np.float32([1, 4]) * np.clip(row.action, -1, 1)
        next_obs, reward, terminated, truncated, info = oracle.step(legal)
        ended = terminated | truncated
        final_obs = np.array(
            [info["final_obs"][i] if e else next_obs[i] for i, e in enumerate(ended)]
        )
        pairs = [
            (row.obs, obs),
            (row.first, first),
            (row.reward, reward),
            (row.final_obs, final_obs),
            (row.terminated, terminated),
            (row.truncated, truncated),
            (row.info["pushed"], legal),
            (row.success, final_obs[:, 1] == 2),
        ]
        for ours, theirs in pairs:
            assert_same(ours[row.valid], theirs[row.valid], atol=1e-5)
        obs, first = next_obs, ended


@pytest.mark.parametrize("quota", [1, 3])
def test_episodes_match_the_oracle_and_none_is_dropped(sampler, quota):
    before = sampler.usage.env_steps
    rollout = sampler.episodes(ACTOR, TASKS, key(), slots=3, quota=quota)
    assert rollout.valid.shape == (5, 3, quota * HORIZON)
    assert_matches_oracle(rollout)

    ended = rollout.terminated | rollout.truncated
    assert (ended.sum(axis=2) == quota).all() and (rollout.first.sum(axis=2) == quota).all()
    np.testing.assert_array_equal(rollout.valid, np.cumsum(ended, axis=2) - ended < quota)
    assert rollout.terminated.any() and (rollout.truncated & ~rollout.terminated).any()
    assert sampler.usage.env_steps - before == rollout.valid.sum()
    for array in jax.tree.leaves(rollout._replace(memory=None)):
        assert not array[~rollout.valid].any()
    assert not rollout.info["absent"].any()


def test_every_back_end_gives_the_same_rollout(sampler, samplers):
    ours, reference = (
        each.episodes(ACTOR, TASKS, key(), slots=3, quota=3)
        for each in (sampler, samplers["compiled"])
    )
    assert_same(ours, reference, atol=1e-5)


def test_each_task_gets_its_own_parameters_and_each_step_its_own_noise(sampler):
    rollout = sampler.episodes(ACTOR, TASKS, key(), slots=3)
    np.testing.assert_array_equal(rollout.extras["bias"][:, 1, 0], ACTOR.bias.value)
    noise = (rollout.action - rollout.extras["bias"])[rollout.valid]
    assert len(np.unique(noise.round(5))) == noise.size
    assert not np.allclose(sampler.episodes(ACTOR, TASKS, key(1), slots=3).action, rollout.action)


def test_memory_and_reward_cross_episode_ends_but_not_collections(sampler):
    for _ in range(2):
        rollout = sampler.episodes(ACTOR, TASKS, key(), slots=3, quota=3)
        valid, seen = rollout.valid, rollout.extras
        np.testing.assert_array_equal(seen["steps"], valid * np.arange(15))
        np.testing.assert_array_equal(seen["obs"], rollout.obs)
        np.testing.assert_array_equal(seen["first"], rollout.first)
        assert not seen["reward"][..., 0].any()
        np.testing.assert_array_equal(
            seen["reward"][..., 1:], rollout.reward[..., :-1] * valid[..., 1:]
        )


def test_rows_go_on_from_call_to_call(roomy_sampler):
    roomy_sampler.episodes(ACTOR, TASKS, key(), slots=3)  # ends any earlier stream
    parts = [roomy_sampler.rows(ACTOR, TASKS, key(i), slots=3, rows=4) for i in range(3)]
    assert [part.memory["steps"][4, 2] for part in parts] == [0, 4, 8]
    joined = jax.tree.map(
        lambda *x: np.concatenate(x, 2), *(p._replace(memory=None) for p in parts)
    )
    assert joined.valid.all()
    assert_matches_oracle(joined)

    other_tasks = roomy_sampler.rows(ACTOR, TASKS[::-1], key(), slots=3, rows=4)
    assert other_tasks.first[..., 0].all() and not other_tasks.memory["steps"].any()
    assert (other_tasks.obs[0, :, :, 0] == TASKS[-1]["task"]).all()


def test_another_actor_can_take_over_a_stream(roomy_sampler):
    random = roomy_sampler.rows(qs.RandomActor(roomy_sampler.spec), TASKS, key(), slots=3, rows=4)
    pushes = random.info["pushed"][..., 1]
    assert pushes.min() < 3 and pushes.max() > 9
    later = roomy_sampler.rows(ACTOR, TASKS, key(), slots=3, rows=4)
    ended = (random.terminated | random.truncated)[..., -1]
    np.testing.assert_array_equal(later.obs[:, :, 0][~ended], random.final_obs[:, :, -1][~ended])


def test_a_rollout_is_not_overwritten_by_the_next(sampler):
    rollout = sampler.episodes(ACTOR, TASKS, key(), slots=3)
    copy = jax.tree.map(np.array, rollout)
    sampler.episodes(ACTOR, TASKS, key(1), slots=3)
    assert_same(rollout, copy)


def test_time_is_accounted_for(sampler):
    sampler.episodes(ACTOR, TASKS, key(), slots=3)
    assert sampler.usage.environment_seconds > 0
    assert (sampler.usage.policy_seconds > 0) == (sampler.family.name == "Probe")


def test_impossible_requests_are_refused(samplers):
    with pytest.raises(qs.InputError, match="Raise num_envs"):
        samplers["in-process waves"].rows(ACTOR, TASKS, key(), slots=3, rows=4)
    with pytest.raises(qs.InputError, match="each of the 2 tasks"):
        samplers["workers"].episodes(ACTOR, TASKS[:2], key(), slots=3)
    with pytest.raises(qs.InputError, match="slots of at least 1"):
        samplers["compiled"].episodes(ACTOR, TASKS, key(), slots=0)


@pytest.mark.parametrize("name", ["compiled", "in-process"])
def test_info_of_the_wrong_shape_is_not_broadcast(name, samplers):
    sampler = qs.Sampler(samplers[name].family, info={"success": (2,)}, **BACK_ENDS[name])
    with sampler, pytest.raises(qs.InputError, match=r"shape \(\), but \(2,\)"):
        sampler.episodes(ACTOR, TASKS, key(), slots=3)


@pytest.mark.parametrize("env", [CompiledProbe, Probe, "CartPole-v1"])
def test_an_action_that_would_be_broadcast_or_rounded_is_refused(env):
    class OneFloat(eqx.Module):
        def initial_memory(self):
            return None

        def act(self, memory, percept, key):
            return jnp.full(1, 0.7), memory, {}

    refusal = pytest.raises(qs.InputError, match=r"action of shape \(1,\) and type float32")
    with qs.Sampler(qs.tasks(env, horizon=HORIZON), workers=0) as sampler, refusal:
        sampler.episodes(OneFloat(), sampler.draw(1, key()), key(), slots=2)
