"""A compiled task family: steer a barge to its berth, with a compass that is wrong.

    quickstudy train rl2 examples/barge.py:Barge

Each task turns the thrust by another hidden angle, so no fixed controller suits them all.
"""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import quickstudy as qs


class Barge(qs.CompiledEnv):
    """It sees its place relative to the berth, and a step costs the distance."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(-1, 1, (2,))
    horizon = 20

    def __init__(self, waves=0.01):  # the same in every task: --env-arg waves=0.05
        self.waves = waves

    def sample_task(self, rng):  # NumPy, on the host
        return {"compass_error": rng.uniform(-np.pi, np.pi), "speed": rng.uniform(0.1, 0.2)}

    def reset(self, task, key):  # JAX, for one episode: the sampler batches and compiles it
        bearing = jax.random.uniform(key, maxval=2 * np.pi)
        place = jnp.stack([jnp.cos(bearing), jnp.sin(bearing)])
        return place, place  # the state and the observation

    def step(self, task, state, action, key):
        cos, sin = jnp.cos(task["compass_error"]), jnp.sin(task["compass_error"])
        thrust = jnp.array([[cos, -sin], [sin, cos]]) @ action
        place = state + task["speed"] * thrust + self.waves * jax.random.normal(key, (2,))
        distance = jnp.linalg.norm(place)
        berthed = distance < 0.1
        return place, place, -distance, berthed, {"success": berthed}

    def render(self, task, state):  # optional, for `quickstudy play`; NumPy again
        y, x = np.mgrid[2:-2:300j, -2:2:300j]
        picture = np.full((300, 300, 3), (214, 232, 245), np.uint8)
        picture[np.hypot(x, y) < 0.1] = (40, 150, 90)
        picture[np.hypot(x - state[0], y - state[1]) < 0.07] = (30, 40, 60)
        return picture
