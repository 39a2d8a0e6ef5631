"""An oven whose heater and insulation differ from unit to unit."""

from collections import deque

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Oven(gym.Env):
    """A slow process in raw units: a lagging element, dead time, and a noisy thermometer.

    The action is the heater's duty. Each step of 10 s costs the error in kelvin. `draught` is a
    heat loss in watts, and `set_point` holds the set-point that otherwise jumps every 60 steps.
    """

    max_episode_steps = 120
    observation_space = spaces.Box(250, 600, (2,), np.float32)
    action_space = spaces.Box(0, 1, (1,), np.float32)
    observation_names, action_names = ("temperature", "set-point"), ("duty",)
    observation_units, step_size = ("K", "K"), 10.0
    ambient, capacity, dead_steps, set_points = 293.0, 3000.0, 3, (330.0, 370.0)

    def __init__(self, power=1500.0, loss=8.0, draught=0.0, set_point=None):
        self.power, self.loss, self.draught, self.held = power, loss, draught, set_point

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.temperature, self.element, self.steps = self.np_random.uniform(320, 370), 0.0, 0
        self.duties = deque([0.0] * self.dead_steps)
        return self._observation(), {}

    def step(self, action):
        self.duties.append(float(action[0]))
        self.element += 0.4 * (self.power * self.duties.popleft() - self.element)
        lost = self.loss * (self.temperature - self.ambient) + self.draught
        self.temperature += 10 * (self.element - lost) / self.capacity
        reward, self.steps = -abs(self.temperature - self.set_point), self.steps + 1
        return self._observation(), reward, False, False, {}

    def _observation(self):
        if self.steps % 60 == 0:
            self.set_point = self.held or self.np_random.uniform(*self.set_points)
        measured = self.temperature + self.np_random.normal(0, 0.2)
        return np.array([measured, self.set_point], np.float32)
