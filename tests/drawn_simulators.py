"""Environments with navigation's spaces, which draw themselves in each way that there is."""

import os
import time

import gymnasium as gym
import numpy as np

RED = (255, 0, 0)


class Blind(gym.Env):
    """It never ends, and each step pays `pay`."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(-0.1, 0.1, (2,))

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        return np.zeros(2), {}

    def step(self, action):
        return np.zeros(2), self.pay, False, False, {}


class Painter(Blind):
    def __init__(self, pay=1.0, render_mode=None, fault=None):
        self.pay, self.render_mode, self.fault, self.drawn = pay, render_mode, fault, 0

    def render(self):
        self.drawn += 1
        if self.drawn > 2 and self.fault == "abort":
            os.abort()
        if self.drawn > 2 and self.fault == "hang":
            time.sleep(600)
        if self.fault == "import":
            raise ModuleNotFoundError("No module named 'pygame'")
        if self.render_mode == "rgb_array":
            return "text" if self.fault == "text" else np.full((7, 11, 3), RED, np.uint8)
        return None


def wrapped():
    """It has no way to pass a render mode on."""
    return gym.wrappers.RecordEpisodeStatistics(Painter())


class OldPainter:
    observation_space, action_space = Blind.observation_space, Blind.action_space

    def reset(self):
        return np.zeros(2)

    def step(self, action):
        return np.zeros(2), 1.0, False, {}

    def render(self, mode="human"):
        return np.full((7, 11, 4), (1.0, 0, 0, 1)) if mode == "rgb_array" else None
