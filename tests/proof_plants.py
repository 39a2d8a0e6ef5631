"""Plants and controllers for the tests of proof, whose right answers are known. No JAX."""

import gymnasium as gym
import numpy as np
from simulators import box


class Echo(gym.Env):
    """Shows its gain, the action that reached it, and a random start. It keeps `gain` as `k`."""

    observation_space, action_space, max_episode_steps = box(3), box(1, 2), 6

    def __init__(self, gain=1.0, derived=1.0):
        self.k, self.twice, self.derived, self.bias = gain, 2 * derived, derived, 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start, self.steps = self.np_random.random(), 0
        return np.float32([self.k, 0, self.start]), {}

    def step(self, action):
        self.steps += 1
        info = {"steps": self.steps} | ({"last": 1.0} if self.steps == 6 else {})
        obs = np.float32([self.k, action[0], self.start])
        return obs, self.twice + self.bias, False, self.steps >= 6, info


class Stops(Echo):
    def step(self, action):
        obs, reward, _, is_over, info = super().step(action)
        return obs, reward, is_over, False, info


class Freezes(Echo):
    def step(self, action):
        if self.steps < 6:
            self.obs, reward, *rest = super().step(action)
            return self.obs, reward, *rest
        return self.obs, 0.0, False, True, {}


class Scheduled(Echo):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start = 0.0
        return np.float32([0, 0, 0]), {}

    def step(self, action):
        self.start = self.steps // 3
        obs, *rest = super().step(action)
        return obs + np.float32([self.np_random.random(), 0, 0]), *rest


class Push(gym.Env):
    """A step costs the distance from zero. The motor is wired either way, if `sign` varies."""

    observation_space, action_space, max_episode_steps = box(1), box(1, 1), 10
    observation_names = ("<b>place</b>",)

    def __init__(self, sign=1.0, gain=0.5):
        self.sign, self.gain = sign, gain

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1)
        return np.float32([self.x]), {}

    def step(self, action):
        self.x += self.sign * self.gain * float(action[0])
        return np.float32([self.x]), -abs(self.x), False, False, {}


class Trips(gym.Env):
    """Effort is paid for, but costs 5 if it is past the limit."""

    observation_space, action_space, max_episode_steps = box(1), box(1, 2), 1

    def __init__(self, limit=1.0):
        self.limit = limit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([0]), {}

    def step(self, action):
        return np.float32([0]), float(action[0] - 5 * (action[0] > self.limit)), False, False, {}


def steady(observation, effort):
    return [effort]


def proportional(observation, kp=1.0):
    return np.clip(-kp * observation, -1, 1)


def too_strong(observation):
    return [3.0]


class Broken:
    def act(self, observation):
        return 1 / 0
