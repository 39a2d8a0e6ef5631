"""Vector environments, against the host's sampler on their single twins."""

from typing import NamedTuple

import gymnasium as gym
import jax
import masked_simulators as games
import numpy as np
import pytest
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import vector
from helpers import assert_same, key, played
from plants import OneEngine, Slider

import quickstudy as qs
from quickstudy.core.masks import flag_span
from quickstudy.learning.actors import RandomActor
from quickstudy.plants.checks.findings import try_out
from quickstudy.sampling.layout import Layout

CARTPOLES = "gymnasium.envs.classic_control.cartpole:CartPoleVectorEnv"
LENGTHS = [{"length": x} for x in (2, 3, 5, 9)]
MODES = pytest.mark.parametrize("mode", list(AutoresetMode))


class Walk(gym.Env):
    """It terminates after `length` steps, and is truncated after 6."""

    observation_space = gym.spaces.Dict(
        {"place": gym.spaces.Box(-99, 99, (1,)), "steps": gym.spaces.Discrete(7)}
    )
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, length=3):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.place, self.steps = np.zeros(1, np.float32), 0
        return {"place": self.place, "steps": 0}, {}

    def step(self, action):
        self.place, self.steps = self.place + action, self.steps + 1
        obs, ends = {"place": self.place, "steps": self.steps}, self.steps == self.length
        info = {"success": self.steps == 2} if ends else {}
        return obs, float(self.place[0]) + self.steps, ends, self.steps == 6 and not ends, info


class Remembering(NamedTuple):
    """Each action depends on all rewards and observations of the trial."""

    def initial_memory(self):
        return np.zeros(1, np.float32)

    def act(self, memory, percept, key):
        memory = 0.7 * memory + percept.reward + percept.obs.sum() + percept.first
        return jax.numpy.sin(memory), memory, {"memory": memory}


def families(mode, **options):
    def walks(num_envs, length=3):
        makers = [lambda x=x: Walk(x) for x in np.broadcast_to(length, num_envs)]
        return gym.vector.SyncVectorEnv(makers, autoreset_mode=mode)

    options = {"horizon": 6, "vary": {"length": "choice(2,3,5,9)"}} | options
    return qs.tasks(walks, **options), qs.tasks(Walk, **options)


@MODES
@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({}, {}),
        ({}, {"quota": 3}),
        ({"horizon": 4}, {"quota": 2}),
        ({"reveal_task": True, "action_delay": 1}, {"quota": 3, "rows": 7}),
    ],
)
def test_whole_episodes_are_those_of_single_environments(mode, options, sizes):
    found = []
    for family in families(mode, **options):
        with qs.Sampler(family, workers=0, num_envs=9) as sampler:
            found.append(sampler.episodes(Remembering(), LENGTHS, key(), slots=3, **sizes))
    assert_same(*found, atol=1e-5)
    assert set(found[0].success[found[0].valid]) == {-1, 0, 1}


@MODES
@pytest.mark.parametrize("horizon", [6, 4])
def test_a_stream_goes_on_and_has_only_true_transitions(mode, horizon):
    with qs.Sampler(families(mode, horizon=horizon)[0]) as sampler:
        parts = [sampler.rows(Remembering(), LENGTHS, key(n), slots=1, rows=n) for n in (7, 1, 22)]
    whole = jax.tree.map(lambda *x: np.concatenate(x, 2), *(x._replace(memory=None) for x in parts))
    for lane, task in enumerate(LENGTHS):
        own = jax.tree.map(lambda x, lane=lane: x[lane, 0][whole.valid[lane, 0]], whole)
        steps, ended = own.final_obs[:, 1:].argmax(axis=1), own.terminated | own.truncated
        np.testing.assert_allclose(own.final_obs[:, 0], own.obs[:, 0] + own.action[:, 0], atol=1e-6)
        assert len(steps) >= 20 and (steps == own.obs[:, 1:].argmax(axis=1) + 1).all()
        assert (own.first == (steps == 1)).all() and (own.first[1:] == ended[:-1]).all()
        assert (own.terminated == (steps == task["length"])).all()
        assert steps.max() == min(task["length"], horizon)
        if horizon == 6 or mode == AutoresetMode.DISABLED:
            assert (steps[own.truncated] == horizon).all()


def test_an_attribute_becomes_an_array_from_which_the_constructor_derives_others():
    family = qs.tasks(
        CartPoleVectorEnv, vary={"length": "scale(0.5,2)", "masscart": "uniform(1,3)"}
    )
    actor = qs.PPO().actor(qs.PPO().init(family.spec, key()))
    with qs.Sampler(family) as sampler:
        tasks = sampler.draw(3, key())
        found, again, other = (sampler.episodes(actor, tasks, key(n), slots=2) for n in (0, 0, 1))
    assert_same(found, again)
    assert family.spec.horizon == 500 and (found.obs[:, :, 0] != other.obs[:, :, 0]).all()
    for number, task in enumerate(tasks):
        single = CartPoleEnv()
        single.reset()
        single.length, single.masscart, single.state = *task.values(), found.obs[number, 1, 0]
        single.total_mass, single.polemass_length = 0.1 + single.masscart, 0.1 * single.length
        expected = single.step(int(found.action[number, 1, 0, 0]))[0]
        np.testing.assert_allclose(found.final_obs[number, 1, 0], expected, atol=1e-6)


def test_ppo_learns_although_rows_are_spent_on_resets():
    family = qs.tasks(gym.make_vec, env_args={"id": "CartPole-v1"})
    agent = qs.train(qs.PPO(), family, steps=30_000)
    assert qs.evaluate(agent, family, episodes=10).curve[-1].returns.mean > 150


def test_check_says_how_a_key_reaches_it_and_whether_it_matters(cli):
    found = cli(
        f"check {CARTPOLES} --vary length=scale(0.5,2) --vary screen_width=uniform(1,9) --json"
    ).json
    assert "derived values follow" in found["keys"]["length"]["route"]
    assert [x["effect"] for x in found["keys"].values()] == [True, False]


class Unseeded(CartPoleVectorEnv):
    def reset(self, *, seed=None, options=None):
        return super().reset()


def like_envpool(num_envs, seed=42):
    env = Unseeded(num_envs)
    env.np_random, env.all_env_ids, env.config = np.random.default_rng(seed), (), {"seed": seed}
    return env


def test_a_pool_is_seeded_when_it_is_made_and_an_unseeded_simulator_is_named():
    for make, topics in ((like_envpool, []), (Unseeded, ["seeding"])):
        assert [x for x, _ in try_out(qs.tasks(make), Layout()).problems] == topics
    with qs.Sampler(qs.tasks(like_envpool)) as sampler:
        actor = RandomActor(sampler.spec)
        first, other = (sampler.episodes(actor, [{}], key(n), slots=2) for n in (0, 1))
    assert (first.obs[:, :, 0] != other.obs[:, :, 0]).all()


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: gym.make_vec("CartPole-v1", 4), {}, "Give it an argument num_envs"),
        (lambda num_envs: gym.make_vec("CartPole-v1", 4), {}, "made 4 lanes"),
        (lambda num_envs: gym.vector.SyncVectorEnv([Walk] * num_envs), {}, "no step limit"),
        (CartPoleVectorEnv, {"env_args": {"num_envs": 3}}, "--num-envs caps it"),
        (CartPoleVectorEnv, {"vary": {"lenght": "uniform(1,2)"}}, "length"),
        (CartPoleVectorEnv, {"vary": {"length": "uniform(1,2)"}, "drift": 5}, "mid-episode"),
    ],
)
def test_what_cannot_work_is_refused(make, options, message):
    with pytest.raises(qs.InputError, match=message):
        qs.train(qs.PPO(), qs.tasks(make, **options), iterations=1)


def test_a_simulator_that_cannot_take_arrays_is_told_of_them():
    def pendulums(num_envs, g):
        return gym.make_vec("Pendulum-v1", num_envs, g=float(g))

    with pytest.raises(qs.RunError, match="an entry for each lane"):
        qs.train(qs.PPO(), qs.tasks(pendulums, vary={"g": "uniform(2,9)"}), iterations=1)


def lanes_of(make, kind=gym.vector.SyncVectorEnv, around=lambda env: env, **options):
    return lambda num_envs: around(kind([make] * num_envs, **options))


class Centred(gym.ObservationWrapper):
    def observation(self, obs):
        self.mean = 0.9 * getattr(self, "mean", 0) + 0.1 * obs
        return obs - self.mean


def normalized():
    return gym.wrappers.NormalizeObservation(Slider())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lanes_of(normalized), "wrapped in NormalizeObservation"),
        (lanes_of(normalized, around=vector.RecordEpisodeStatistics), "in NormalizeObservation"),
        (lanes_of(Slider, around=vector.NormalizeReward), "wrapped in NormalizeReward"),
        (lanes_of(lambda: Centred(Slider())), "wrapped in Centred"),
        (lanes_of(OneEngine), "members of .* share state"),
    ],
)
def test_what_is_refused_in_one_environment_is_refused_in_lanes(make, message):
    with pytest.raises(qs.InputError, match=message):
        played(qs.tasks(make), [{}])


def test_members_in_other_processes_are_looked_into():
    with pytest.raises(qs.InputError, match="wrapped in NormalizeObservation"):
        qs.tasks(lanes_of(normalized, gym.vector.AsyncVectorEnv, context="spawn"))


def ending(game):
    class Ending(game):
        """Lanes end at different steps, so some idle."""

        def step(self, action):
            obs, reward, _, _, info = super().step(action)
            return obs, reward, self.steps == 6 or action == 2, False, info

    return Ending


@MODES
@pytest.mark.parametrize("game", [games.Barred, games.ByMethod, games.InDict])
def test_no_lane_plays_a_masked_action(mode, game):
    """The game asserts that."""
    around = vector.DictInfoToList if mode == AutoresetMode.NEXT_STEP else lambda env: env
    family = qs.tasks(lanes_of(ending(game), around=around, autoreset_mode=mode))
    assert family.spaces == qs.tasks(game).spaces and not try_out(family, Layout()).problems
    with qs.Sampler(family) as sampler:
        actor = RandomActor(sampler.spec)
        whole = sampler.episodes(actor, [{}] * 2, key(), slots=4, quota=2)
        stream = sampler.rows(actor, [{}] * 2, key(), slots=4, rows=20)
    for rollout in (whole, stream):
        flags = rollout.obs[rollout.valid][:, slice(*flag_span(*family.spaces))]
        assert (flags.sum(axis=1) == 3).all() and len(np.unique(rollout.action[rollout.valid])) == 4


def test_a_revealed_task_leaves_the_masks_of_lanes_in_their_place():
    def make(num_envs, pay=1.0):
        pays = np.broadcast_to(pay, num_envs)
        return gym.vector.SyncVectorEnv([lambda x=x: games.Barred(x) for x in pays])

    rollout = played(qs.tasks(make, vary={"pay": "uniform(2,3)"}, reveal_task=True), [{"pay": 2.5}])
    assert (rollout.obs[..., 2] == 2.5).all() and (rollout.obs[..., 3:].sum(axis=-1) == 3).all()


@pytest.mark.parametrize(
    ("at", "mask", "message"),
    [(3, [0, 0, 0, 0], "allows no action"), (0, None, "none after reset")],
)
def test_an_unusable_mask_in_a_lane_is_named(at, mask, message):
    with pytest.raises((qs.InputError, qs.RunError), match=message):
        played(qs.tasks(lanes_of(lambda: games.Spoilt(at, mask))), [{}])
