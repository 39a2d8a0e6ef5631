"""A tank, some variants that can mislead a verdict, and controllers for them. No JAX."""

import atexit
import ctypes
import datetime
import os
import random
import sys
import time
from pathlib import Path
from time import perf_counter

import gymnasium as gym
import numpy as np
from simulators import box

LEAK = 0.25


class Tank(gym.Env):
    """It shows its level and its set-point, and a step costs the error."""

    observation_space, max_episode_steps = box(2), 20
    action_space = gym.spaces.Box(0, 1, (1,), np.float32)

    def __init__(self, inflow=0.5, price=0.0):
        self.inflow, self.price = inflow, price

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = self.np_random.uniform(0.3, 0.8, 2), 0
        return self.state.astype("f4"), {}

    def step(self, action):
        self.steps += 1
        self.state[0] += self.inflow * float(action[0]) - LEAK * self.state[0]
        cost = abs(self.state[0] - self.state[1]) + self.price * float(action[0])
        return self.state.astype("f4"), -cost, False, False, {}


class Spilling(Tank):
    """Every step costs 1, and a spill ends the episode."""

    def __init__(self, inflow=0.5, reward=-1.0, says_success=False):
        super().__init__(inflow)
        self.reward, self.says_success = reward, says_success

    def step(self, action):
        obs = super().step(action)[0]
        spills = bool(obs[0] > 1)
        return obs, self.reward, spills, False, {"success": spills} if self.says_success else {}


class SpillingWithError(Tank):
    def step(self, action):
        obs, reward, *_ = super().step(action)
        return obs, reward - 1, bool(obs[0] > 1), False, {}


class Truncating(Tank):
    """It reports a spill as truncated."""

    def step(self, action):
        obs, reward, *_ = super().step(action)
        return obs, reward, False, bool(obs[0] > 1), {}


class Shifts(Tank):
    """Its time limit depends on the start, and not on the actions."""

    def step(self, action):
        obs, reward, *_ = super().step(action)
        return obs, reward, False, self.steps >= 20 * self.state[1], {}


class Done(Tank):
    """It reports both a spill and its time limit as terminated."""

    def step(self, action):
        obs, reward, *_ = super().step(action)
        return obs, reward + 1, bool(obs[0] > 1 or self.steps == 20), False, {}


class Fouling(Tank):
    """Its reward falls with time, whatever the controller does."""

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward - self.steps / 100, *rest


class Breaking(Tank):
    """It goes wrong once the file `trigger` exists."""

    def __init__(self, inflow=0.5, fault="hang"):
        super().__init__(inflow)
        self.fault = fault

    def step(self, action):
        if self.steps == 9 and Path("trigger").exists():
            match self.fault:
                case "hang":
                    time.sleep(3600)
                case "native":  # it holds the GIL, and no signal wakes it
                    ctypes.PyDLL(None).system(b"while kill -0 $PPID; do sleep 0.1; done 2>&-")
                case "segfault":
                    ctypes.string_at(0)
                case "stop":
                    ctypes.CDLL(None).exit(0)
                case "nan":
                    self.state[0] = np.nan
        return super().step(action)


class Talking(Tank):
    """Its library also crashes as the process exits, as native code sometimes does."""

    def __init__(self, inflow=0.5):
        super().__init__(inflow)
        if sys.argv[0].endswith("__main__.py"):
            atexit.register(os.abort)

    def reset(self, *, seed=None, options=None):
        ctypes.CDLL(None).puts(b"solver 4.2 is ready")
        print(f"seeded with {seed}", file=sys.stdout)
        return super().reset(seed=seed)


class Resonant(gym.Env):
    """Units whose `size` lies in a narrow band have four times the gain."""

    observation_space, action_space, max_episode_steps = box(1), box(1, 1e4), 8

    def __init__(self, size=0.0, band=0.97):
        self.gain = 4 if band < size <= band + 0.03 else 1

    def reset(self, *, seed=None, options=None):
        self.error = 1.0
        return np.float32([1]), {}

    def step(self, action):
        self.error += self.gain * float(action[0])
        return np.float32([self.error]), -abs(self.error), False, False, {}


def against_error(observation, kp):
    return -kp * observation


def weak(observation):
    return np.clip([0.3 + 0.2 * (observation[1] - observation[0])], 0, 1)


def shut(observation):
    return [0.0]


class PI:
    def __init__(self, kp=1.0, ki=0.3):
        self.kp, self.ki, self.integral = kp, ki, 0.25

    def act(self, observation):
        return self.over(observation, 1.0)

    def over(self, observation, dt):
        error = observation[1] - observation[0]
        self.integral = np.clip(self.integral + self.ki * error * dt, 0, 1)
        return np.clip([self.kp * error + self.integral], 0, 1)


class SampledPI(PI):
    """As PID libraries do, it repeats its output until its sample time has passed."""

    def __init__(self, seconds=0.01):
        super().__init__()
        self.seconds, self.due = seconds, 0.0

    def act(self, observation):
        if time.monotonic() >= self.due:
            self.due, self.output = time.monotonic() + self.seconds, super().act(observation)
        return self.output


class AliasedPI(PI):
    def act(self, observation):
        last, self.now = getattr(self, "now", perf_counter()), perf_counter()
        return self.over(observation, self.now - last)


class DatedPI(PI):
    def act(self, observation):
        last, self.now = getattr(self, "now", None), datetime.datetime.now()
        return self.over(observation, (self.now - (last or self.now)).total_seconds())


class ScannedPI(PI):
    """It integrates once a minute, by the date."""

    def act(self, observation):
        now = datetime.datetime.now(datetime.UTC)
        self.due = getattr(self, "due", now + datetime.timedelta(minutes=1))
        return self.over(observation, float(now > self.due))


class DitheredPI(PI):
    shared = np.random.default_rng(0)

    def __init__(self):
        super().__init__()
        self.own = random.Random()

    def act(self, observation):
        dither = self.shared.normal(0, 1e-3) + self.own.gauss(0, 1e-3)
        return np.clip(super().act(observation) + dither, 0, 1)


class SharedPI(PI):
    errors: list = []

    def reset(self):
        self.errors.clear()

    def act(self, observation):
        self.errors.append(observation[1] - observation[0])
        return np.clip([0.5 + 0.01 * sum(self.errors)], 0, 1)


class TimedPI(PI):
    """It reads the clock only to log and to wait, and dithers its output."""

    def act(self, observation):
        self.started = time.perf_counter()
        while time.perf_counter() < self.started + 1e-5:
            pass
        return np.clip(super().act(observation) + np.random.default_rng().normal(0, 1e-3), 0, 1)


class NeedsTime:
    def act(self, observation, time):
        return [0.0]


class HangingPI(PI):
    def act(self, observation):
        while Path("trigger").exists():
            pass
        return super().act(observation)
