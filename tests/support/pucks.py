"""The spaces of examples/puck.py on the other back ends, so that all share a learner's programs."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import quickstudy as qs

ACTIONS = {
    "box": spaces.Box(-1, 1, (2,), np.float32),
    "discrete": spaces.Discrete(3, start=-1),
    "multi-discrete": spaces.MultiDiscrete([3, 2]),
    "multi-binary": spaces.MultiBinary(2),
}


class Host(gym.Env):
    metadata, max_episode_steps = {"render_modes": ["rgb_array"]}, 4

    def __init__(self, goal=0.0, actions="box", images=False, render_mode=None):
        self.goal, self.action_space, self.render_mode = goal, ACTIONS[actions], render_mode
        self.images = images
        self.observation_space = (
            spaces.Box(0, 255, (8, 8), np.uint8) if images else spaces.Box(-np.inf, np.inf, (4,))
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.normal(size=4).astype(np.float32)
        return self._seen(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.place = self.place + np.resize(np.float32(action), 4)
        return self._seen(), -abs(float(self.place[0]) - self.goal), False, False, {"dt": 0.5}

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)

    def _seen(self):
        return np.resize(np.uint8(abs(self.place)), (8, 8)) if self.images else self.place


def compiled(actions="box"):
    import jax
    import jax.numpy as jnp

    class Compiled(qs.CompiledEnv):
        observation_space, horizon = spaces.Box(-np.inf, np.inf, (4,)), 4
        action_space = ACTIONS[actions]

        def sample_task(self, rng):
            return {"goal": rng.uniform(-1, 1)}

        def reset(self, task, key):
            return (jax.random.normal(key, (4,)),) * 2

        def step(self, task, state, action, key):
            place = state + jnp.resize(jnp.float32(action), 4)
            return place, place, -jnp.abs(place[0] - task["goal"]), False, {}

    return Compiled()
