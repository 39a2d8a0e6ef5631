"""Simulators with the habits that people's own have. Workers import this file, so it has no JAX."""

import gymnasium as gym
import numpy as np
from simulators import box


class Slider(gym.Env):
    """The sound one: a mass on a rail that should stop at 1."""

    observation_space, action_space, max_episode_steps = box(2), box(1, 1), 8

    def __init__(self, mass=1.0, drag=0.0):
        self.mass, self.drag = mass, drag

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array([self.np_random.uniform(-0.5, 0.5), 0.0])
        return self.state.copy(), {}

    def step(self, action):
        self.state[1] += 0.2 * (action[0] - self.drag * self.state[1]) / self.mass
        self.state[0] += 0.2 * self.state[1]
        return self.state.copy(), -abs(self.state[0] - 1), False, False, {}


ENGINE = {"state": np.zeros(2), "mass": 1.0, "connections": 0}


class OneEngine(Slider):
    def reset(self, **options):
        observation, info = super().reset(**options)
        ENGINE["state"][:] = self.state
        self.state = ENGINE["state"]
        return observation, info


class OneSetting(Slider):
    def __init__(self, mass=1.0):
        ENGINE["mass"], self.drag = mass, 0.0

    mass = property(lambda self: ENGINE["mass"])


class OneLicence(Slider):
    def __init__(self, mass=1.0):
        if ENGINE["connections"]:
            raise OSError("the licence is in use")
        ENGINE["connections"] += 1
        super().__init__(mass)

    def close(self):
        ENGINE["connections"] -= 1


class Fragile(Slider):
    def close(self):
        self.step = None


THE_ONE = Fragile()


def singleton():
    return THE_ONE


class Compounding(Slider):
    def sample_tasks(self, count):
        return [{"scale": scale} for scale in self.np_random.uniform(0.5, 2, count)]

    def set_task(self, task):
        self.mass *= task["scale"]


class Stiff(Slider):
    """Fails when it is pushed hard, and stays broken, as a solver with NaN in its state does."""

    def __init__(self, mass=1.0, fault="raise", limit=0.8):
        super().__init__(mass)
        self.fault, self.limit, self.broken = fault, limit, False

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.broken |= action[0] > self.limit
        if self.broken and self.fault == "raise":
            raise RuntimeError("the solver did not converge")
        if self.broken:
            obs, reward = (obs * np.nan, reward) if self.fault == "nan" else (obs, -1e300)
        return obs, reward, *rest
