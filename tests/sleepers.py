"""Simulators that take time or memory, or warn. Workers import this file, so it has no JAX."""

import time

import gymnasium as gym
from simulators import Line, box


class Sleeper(Line):
    """Ends after `length` steps, or after `later_length` once the clock has passed `change_at`."""

    def __init__(
        self, goal=1.0, step=0.0, reset=0.0, build=0.0, length=None, later_length=None, change_at=0
    ):
        super().__init__(goal)
        self.seconds, self.lengths, self.change_at = (
            (step, reset),
            (length, later_length),
            change_at,
        )
        time.sleep(build)

    def reset(self, *, seed=None, options=None):
        time.sleep(self.seconds[1])
        return super().reset(seed=seed)

    def step(self, action):
        time.sleep(self.seconds[0])
        obs, reward, *_ = super().step(action)
        length = self.lengths[0 < self.change_at < time.monotonic()]
        return obs, reward, length is not None and self.steps >= length, False, {}


class Grumbler(Line):
    def __init__(self, goal=1.0):
        super().__init__(goal)
        gym.logger.warn("the bounds are loose")

    def step(self, action):
        gym.logger.warn("the solver is stiff")
        return super().step(action)


class Wide(Line):
    observation_space = box(2000)
