"""Small plants whose conditions must be found out. Workers import this file, so it has no JAX."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Slider(gym.Env):
    """To be held at zero against a hidden drift, by a motor that may be wired the wrong way.

    `unit` and `pay` change only the units, and `paint` changes nothing.
    """

    max_episode_steps = 10
    observation_space = spaces.Dict({"place": spaces.Box(-np.inf, np.inf, (1,))})
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, drift=0.0, wiring="right", paint=0.0, unit=1.0, pay=1.0):
        self.drift, self.wiring, self.unit, self.pay = drift, wiring, unit, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-1, 1)
        return self._seen(), {}

    def step(self, action):
        push = float(action[0]) * (1 if self.wiring == "right" else -1)
        self.place += 0.5 * push + self.drift + self.np_random.normal(0, 0.02)
        return self._seen(), -self.pay * abs(self.place), False, False, {}

    def _seen(self):
        return {"place": np.array([self.unit * self.place], np.float32)}


class Doors(gym.Env):
    """One door pays and another is locked. Its tasks are its own, and are no vectors."""

    max_episode_steps = 10
    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(3)
    task = frozenset([0])

    def sample_tasks(self, count):
        return [frozenset([int(door)]) for door in self.np_random.integers(2, size=count)]

    def set_task(self, task):
        self.task = task

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {"action_mask": np.int8([1, 1, 0])}

    def step(self, action):
        assert action != 2, "a masked action"
        return 0, float(action in self.task), False, False, {"action_mask": np.int8([1, 1, 0])}


class Tagged(Slider):
    """It also shows its paint, which tells a listed unit from the others and no more."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, drift=0.0, paint=0.0):
        super().__init__(drift)
        self.paint = paint

    def _seen(self):
        return np.array([self.place, self.paint], np.float32)


class Heater(gym.Env):
    """A lagging process that should follow a set-point. `load` is a disturbance, for the tests."""

    max_episode_steps = 40
    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-1, 1, (1,))
    observation_names, action_names = ("level", "wanted"), ("power",)

    def __init__(self, gain=0.3, loss=0.05, noise=0.01, lag=2.0, load=0.0):
        self.gain, self.loss, self.noise, self.lag, self.load = gain, loss, noise, lag, load

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.level, self.wanted), self.flow = self.np_random.uniform(-1, 1, 2), 0.0
        return self._seen(), {"error": self.wanted - self.level}

    def step(self, action):
        self.flow += (self.gain * (float(action[0]) + self.load) - self.flow) / self.lag
        self.level += self.flow - self.loss * self.level
        error = self.wanted - self.level
        return self._seen(), -abs(error), False, False, {"flow": self.flow, "error": error}

    def _seen(self):
        return np.float32([self.level + self.noise * self.np_random.normal(), self.wanted])


class Fuse(Heater):
    """Its action's range is a hundred times what it can stand."""

    action_space = spaces.Box(-100, 100, (1,))

    def step(self, action):
        obs, reward, *_ = super().step(action)
        return obs, reward, bool(abs(action[0]) > 3), False, {}


class Sluggish:
    def __init__(self, kp=0.2):
        self.kp, self.followed = kp, []

    def act(self, observation):
        return [np.clip(self.kp * (observation[1] - observation[0]), -1, 1)]

    def follow(self, observation, action):
        self.followed.append(float(action[0]))


class Seeker(gym.Env):
    """It drifts, and is paid for being near a goal that it does not see."""

    max_episode_steps = 20
    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-1, 1, (2,))

    def __init__(self, drift=0.0, east=0.0, north=0.0):
        self.drift, self.goal = drift, np.array([east, north])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-0.5, 0.5, 2)
        return self.place.astype(np.float32), {}

    def step(self, action):
        self.place = self.place + 0.3 * action + self.drift
        reward = -float(np.linalg.norm(self.place - self.goal))
        return self.place.astype(np.float32), reward, False, False, {}
