"""Small environments whose right answers are known. Workers import this file, so it has no JAX."""

import os
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def box(size, bound=np.inf):
    return spaces.Box(-bound, bound, (size,), np.float32)


class Probe(gym.Env):
    """Shows (task, step, sum of actions). It ends at step `task`, or when pushed past 1.5."""

    observation_space = box(3)
    action_space = spaces.Box(np.float32([-1, 2]), np.float32([1, 10]))

    def __init__(self, task=3.0):
        self.task = task

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.total = 0, np.float32(0)
        return np.float32([self.task, 0, 0]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps += 1
        self.total += action[0]
        terminated = bool(self.steps >= self.task or self.total > 1.5)
        info = {"pushed": action.copy(), "success": self.steps == 2}
        obs = np.float32([self.task, self.steps, self.total])
        return obs, float(action[1] + self.task), terminated, False, info


class Noise(gym.Env):
    """Shows its own random stream, its process, and whether that has imported JAX."""

    observation_space, action_space, max_episode_steps = box(3), box(1, 1), 4

    def __init__(self, delay=0.0):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._obs(), {}

    def step(self, action):
        time.sleep(self.delay)
        return self._obs(), 0.0, False, False, {"time": time.monotonic() % 10_000}

    def _obs(self):
        return np.float32([self.np_random.random(), os.getpid(), "jax" in sys.modules])


class Line(gym.Env):
    """Reach a hidden goal on a line. The class counts its instances and steps."""

    observation_space, action_space, max_episode_steps = box(1), box(1, 0.3), 8
    built = alive = most_alive = steps_taken = 0

    def __init__(self, goal=1.0, offset=0.0, unused=0.0):
        self.goal, self.offset, self.gain = goal, offset, 1.0
        Line.built += 1
        Line.alive += 1
        Line.most_alive = max(Line.most_alive, Line.alive)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.steps = self.np_random.uniform(-0.1, 0.1), 0
        return np.array([self.position + self.offset]), {}

    def step(self, action):
        Line.steps_taken += 1
        self.steps += 1
        self.position += self.gain * float(action[0])
        reward = -abs(self.position - self.goal)
        return np.array([self.position + self.offset]), reward, False, False, {}

    def close(self):
        Line.alive -= 1

    @classmethod
    def clear_counts(cls):
        Line.built = Line.alive = Line.most_alive = Line.steps_taken = 0


class Faulty(Line):
    """Goes wrong at step 7: always, or only once `trigger` exists, which `once` then removes."""

    def __init__(self, goal=1.0, fault="raise", trigger=None, once=False):
        super().__init__(goal)
        self.fault, self.trigger, self.once = fault, trigger, once

    def step(self, action):
        obs, reward, *rest = super().step(action)
        if self.steps == 7 and self._triggered():
            match self.fault:
                case "raise":
                    raise RuntimeError("the gearbox broke")
                case "exit":
                    os._exit(17)
                case "hang":
                    time.sleep(3600)
                case "hang_with_gil":
                    Path(f"{self.trigger}.hung").touch()
                    sum(range(10**15))
                case "nan_obs":
                    obs = obs * np.nan
                case "inf_reward":
                    reward = np.inf
                case "wrong_shape":
                    obs = float(obs[0])
        return obs, reward, *rest

    def _triggered(self):
        if self.trigger is None:
            return True
        try:
            Path(self.trigger).unlink() if self.once else Path(self.trigger).stat()
        except FileNotFoundError:
            return False
        return True


class Noisy(Line):
    def step(self, action):
        print("chatter from Python")
        os.write(1, b"chatter from native code\n")
        return super().step(action)


class OwnTasks(Line):
    def sample_tasks(self, count):
        return [{"goal": goal} for goal in self.np_random.uniform(-1, 1, count)]

    def set_task(self, task):
        self.goal = task["goal"]


class OldGym:
    """Old Gym's API, with no base class, the global generator, and tasks that are numbers."""

    observation_space, action_space = box(1), box(1, 0.3)

    def __init__(self):
        self.lock = threading.Lock()  # cannot be pickled

    def sample_tasks(self, count):
        return np.random.uniform(-1, 1, count)  # noqa: NPY002

    def reset_task(self, task):
        self.goal = task

    def reset(self):
        self.position, self.steps = np.random.uniform(-0.1, 0.1), 0  # noqa: NPY002
        return [self.position]

    def step(self, action):
        self.steps += 1
        self.position += action[0]
        done = self.steps == 8
        return [self.position], -abs(self.position - self.goal), done, {"TimeLimit.truncated": done}


ACTION_SPACES = {
    "box": (spaces.Box(2, 10, (2, 1), np.float32), ([[3], [9]], [[9], [3]])),
    "discrete": (spaces.Discrete(3, start=-1), (-1, 1)),
    "multi_discrete": (spaces.MultiDiscrete([2, 3], start=[5, -3]), ([5, -1], [6, -3])),
    "multi_binary": (spaces.MultiBinary(3), ([1, 0, 1], [0, 1, 0])),
}


class Guess(gym.Env):
    """One step. It pays for closeness to one of two answers, and takes only legal actions."""

    observation_space, max_episode_steps = box(1), 1

    def __init__(self, kind="box", side=0):
        self.action_space, answers = ACTION_SPACES[kind]
        self.answer, self.gap = np.array(answers[side]), np.abs(np.subtract(*answers)).sum()

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = -np.abs(action - self.answer).sum() / self.gap
        return np.zeros(1, np.float32), reward, True, False, {}


class Cue(gym.Env):
    """Shows a side at the first step only, and pays for naming it at the last."""

    observation_space, action_space, max_episode_steps = box(1), spaces.Discrete(2), 4

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.steps = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.side - 1]), {}

    def step(self, action):
        self.steps += 1
        ended = self.steps == 4
        return np.zeros(1, np.float32), float(ended and action == self.side), ended, False, {}


class Camera(gym.Env):
    """Shows a bright patch on the left or the right, and pays for naming its side."""

    action_space, max_episode_steps = spaces.Discrete(2), 1

    def __init__(self, shape=(9, 11, 3), flipped=False, with_vector=False):
        self.shape, self.flipped, self.with_vector = tuple(shape), flipped, with_vector
        self.observation_space = image = spaces.Box(0, 255, self.shape, np.uint8)
        if with_vector:
            self.observation_space = spaces.Dict({"a": box(1), "b": image, "c": box(1)})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        pixels = self.np_random.integers(0, 50, self.shape, np.uint8)
        np.moveaxis(pixels, self.shape.index(11), 0)[7 * self.side :][:4] = 255
        self.obs = {"a": [0.5], "b": pixels, "c": [-700.25]} if self.with_vector else pixels
        return self.obs, {}

    def step(self, action):
        return self.obs, float((action == self.side) != self.flipped), True, False, {}


class Paid(Line):
    """The same task, paid in other units."""

    def __init__(self, goal=1.0, scale=1.0):
        super().__init__(goal)
        self.scale = scale

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, self.scale * reward, *rest


class Steady(gym.Env):
    """Pays 1 a step, for 3 steps. It then terminates, or is only cut off."""

    observation_space, max_episode_steps = box(1), 3

    def __init__(self, discrete=False, terminates=False):
        self.action_space = spaces.Discrete(2) if discrete else box(1, 1)
        self.terminates = terminates

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.float32([self.steps]), 1.0, self.terminates and self.steps == 3, False, {}


class Seeker(gym.Env):
    """Has the goal interface, for one goal at a time. Its reward reads `info`, it ends at the goal
    without saying so in `compute_terminated`, and it also ends beyond ±1."""

    observation_space = spaces.Dict({k: box(2) for k in ("achieved_goal", "desired_goal")})
    action_space, max_episode_steps = box(2, 0.3), 7

    def __init__(self, tolerance=0.1):
        self.tolerance = tolerance

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-0.7, 0.7, (2, 2))
        return self._obs(), {}

    def step(self, action):
        self.position = self.position + action
        info = {"effort": 0.1 * float(action @ action), "label": "text"}
        met = np.linalg.norm(self.position - self.goal) < self.tolerance
        reward, fell = met - 1 - info["effort"], abs(self.position).max() > 1
        return self._obs(), reward, bool(met or fell), False, {**info, "is_success": met}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (np.linalg.norm(achieved_goal - desired_goal) < self.tolerance) - 1 - info["effort"]

    def _obs(self):
        return {"achieved_goal": self.position, "desired_goal": self.goal}
