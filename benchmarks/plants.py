"""Simulators whose size is set by their arguments. Workers import this file, so it has no JAX."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Plant(gym.Env):
    """One state, which the observation shows `width` times."""

    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, gain=1.0, width=2):
        self.gain = gain
        self.observation_space = spaces.Box(-np.inf, np.inf, (width,), np.float32)
        self.pattern = np.linspace(1, 2, width, dtype=np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-0.1, 0.1)
        return self.pattern * np.float32(self.state), {}

    def step(self, action):
        self.state = 0.99 * self.state + 0.3 * self.gain * float(action[0])
        return self.pattern * np.float32(self.state), -abs(self.state), False, False, {}


class Rod(gym.Env):
    """A rod that is heated at one end, with a thermometer in each cell. Nothing was tuned on it."""

    action_space, max_episode_steps = spaces.Box(0, 1, (1,), np.float32), 100

    def __init__(self, power=8.0, loss=0.05, cells=3):
        self.power, self.loss, self.cells = power, loss, cells
        self.observation_space = spaces.Box(-np.inf, np.inf, (cells,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.heat = np.full(self.cells, self.np_random.uniform(0, 20))
        return self.heat.astype(np.float32), {}

    def step(self, action):
        flows = np.concatenate([self.power * action, -0.3 * np.diff(self.heat), [0]])
        self.heat = (1 - self.loss) * self.heat - np.diff(flows)
        return self.heat.astype(np.float32), -abs(self.heat[1] - 10), False, False, {}


def rod_rule(observation):
    return [min(max(0.3 + 0.1 * (10 - observation[1]), 0), 1)]
