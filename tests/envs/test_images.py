import gymnasium as gym
import numpy as np
import pytest
from helpers import key, simulator
from simulators import Camera

import quickstudy as qs
from quickstudy.core.spaces import SpaceMismatch, describe_space
from quickstudy.learning.features import ObservationLayout

SMALL = {"hidden_sizes": (8,), "num_envs": 8, "rollout_steps": 8}


def camera(**arguments):
    return qs.tasks(str(simulator("Camera")), env_args=arguments)


@pytest.mark.parametrize("workers", [0, 2])
def test_pixels_reach_the_actor_as_uint8(workers):
    class Looker(qs.RandomActor):
        def act(self, memory, percept, key):
            return *super().act(memory, percept, key)[:2], {"seen": percept.obs}

    with qs.Sampler(camera(), workers=workers) as sampler:
        rollout = sampler.rows(Looker(sampler.spec), [{}], key(), slots=4, rows=3)
    assert rollout.obs.dtype == rollout.final_obs.dtype == rollout.extras["seen"].dtype == np.uint8
    np.testing.assert_array_equal(rollout.extras["seen"], rollout.obs)
    assert ((rollout.obs == 255).sum(axis=-1) == 4 * 9 * 3).all()


@pytest.mark.parametrize("shape", [(9, 11, 3), (3, 9, 11), (9, 11)])
@pytest.mark.parametrize("with_vector", [False, True])
def test_an_image_is_found_in_any_layout(shape, with_vector):
    env = Camera(shape, with_vector=with_vector)
    obs, space = env.reset(seed=0)[0], describe_space(env.observation_space)
    flat, layout = space.flatten(obs), ObservationLayout.of(space)
    pixels = obs["b"] if with_vector else obs
    expected = pixels.transpose(1, 2, 0) if shape[0] == 3 else np.atleast_3d(pixels)
    np.testing.assert_array_equal(layout.images(flat), [expected])
    assert layout.vector(flat, np).tolist() == [0.5, -700.25] * with_vector


def test_what_is_not_whole_pixels_is_never_cast_to_them():
    space = describe_space(gym.spaces.Box(0, 255, (8, 8), np.uint8))
    assert space.flatten(np.full((8, 8), 255.0)).dtype == np.uint8
    for wrong in (0.5, 256, -1, np.nan):
        with pytest.raises(SpaceMismatch, match="0 to 255"):
            space.flatten(np.full((8, 8), wrong))
    assert not describe_space(gym.spaces.Box(0, 255, (128,), np.uint8)).is_image


@pytest.mark.parametrize(
    ("algorithm", "arguments"),
    [
        (qs.PPO(**SMALL, minibatch_size=32), {"with_vector": True}),
        (qs.TRPO(**SMALL, max_kl=0.05), {}),
        (qs.A2C(**SMALL, updates=8), {}),
    ],
    ids=["ppo", "trpo", "a2c"],
)
def test_a_policy_learns_from_pixels(algorithm, arguments):
    qs.train(algorithm, camera(**arguments), iterations=12, workers=0, out="run")
    controller, env = qs.load("run").controller(deterministic=True), Camera(**arguments)
    rewards = [env.step(controller.act(env.reset(seed=seed)[0]))[1] for seed in range(20)]
    assert np.mean(rewards) == 1


@pytest.mark.exhaustive
def test_rl2_adapts_from_pixels():
    tasks = qs.tasks(Camera, vary={"flipped": qs.choice(False, True)})
    algorithm = qs.RL2(memory_size=16, hidden_sizes=(16,), epochs=2)
    agent = qs.train(algorithm, tasks, iterations=120, workers=0)
    assert qs.evaluate(agent, tasks, num_tasks=64, episodes=1).curve[1].returns.low > 0.7


def test_methods_without_a_cnn_are_refused_by_name(cli):
    result = cli("train maml", simulator("Camera"), "--vary flipped=choice(true,false)")
    assert result.status == 2 and "takes no images" in result.err and "rl2" in result.err
