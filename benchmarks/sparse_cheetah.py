"""HalfCheetah, paid 1 for each new metre and nothing else."""

import math

import gymnasium as gym


class SparseCheetah(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("HalfCheetah-v5"))

    def reset(self, *, seed=None, options=None):
        self.metres = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action):
        observation, _, terminated, truncated, info = self.env.step(action)
        new = max(math.floor(info["x_position"]) - self.metres, 0)
        self.metres += new
        return observation, float(new), terminated, truncated, {}
