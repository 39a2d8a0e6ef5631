"""The suite's own plants. Workers import this file, so it has no JAX."""

import math
from collections import deque

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import PendulumEnv


class Pendulum(PendulumEnv):
    """Pendulum-v1, whose motor may be wired either way round."""

    max_episode_steps = 200

    def __init__(self, length=1.0, sign=1):
        super().__init__()
        self.l, self.sign = length, sign

    def step(self, action):
        return super().step(self.sign * action)


class Process(gym.Env):
    """Loops in raw units. It shows each noisy measurement, and then each set-point.

    A step costs the true errors, as shares of the set-points' range.
    """

    loops, dead_steps, noise, set_points, hold_steps = 1, 0, 0.0, (0.0, 1.0), 50
    max_episode_steps = 100

    def __init__(self):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2 * self.loops,), np.float32)
        self.action_space = gym.spaces.Box(0, 1, (self.loops,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.pipe = 0, deque([[0.5] * self.loops] * self.dead_steps)
        self.outputs = self.start(self.np_random.uniform(*self.set_points, self.loops).tolist())
        return self._observation(), {}

    def step(self, action):
        self.pipe.append(action.tolist())
        self.outputs, self.steps = self.advance(*self.pipe.popleft()), self.steps + 1
        error = sum(abs(y - r) for y, r in zip(self.outputs, self.wanted, strict=True))
        reward = -error / (self.set_points[1] - self.set_points[0])
        return self._observation(), reward, False, False, {}

    def _observation(self):
        if self.steps % self.hold_steps == 0:
            self.wanted = self.np_random.uniform(*self.set_points, self.loops).tolist()
        measured = [y + self.noise * self.np_random.standard_normal() for y in self.outputs]
        return np.array([*measured, *self.wanted], np.float32)


class Exchanger(Process):
    """Steam heats a stream through two lags and a long pipe. The inlet's temperature wanders."""

    dead_steps, noise, set_points = 6, 0.3, (50.0, 70.0)

    def __init__(self, gain=80.0, lag=8.0):
        super().__init__()
        self.gain, self.lag = gain, lag

    def start(self, outputs):
        self.wall, self.inlet = outputs[0], 20.0
        return outputs

    def advance(self, valve):
        self.inlet += 0.02 * (20 - self.inlet) + 0.3 * self.np_random.standard_normal()
        self.wall += (self.inlet + self.gain * valve - self.wall) / 3
        return [self.outputs[0] + (self.wall - self.outputs[0]) / self.lag]


class Neutralizer(Process):
    """A base is dosed into an acid stream. The titration curve is steep in the middle."""

    dead_steps, noise, set_points = 2, 0.05, (5.5, 8.5)

    def __init__(self, acid=0.5, buffer=0.05):
        super().__init__()
        self.acid, self.buffer = acid, buffer

    def start(self, outputs):
        self.excess = self.buffer * math.sinh(outputs[0] - 7)
        return outputs

    def advance(self, dose):
        self.excess += (dose - self.acid - self.excess) / 6
        return [7 + math.asinh(self.excess / self.buffer)]


class Drum(Process):
    """An integrating level, which first moves the wrong way. The outflow is not measured."""

    dead_steps, noise, set_points = 1, 2.0, (400.0, 600.0)

    def __init__(self, area=1.0, outflow=0.5):
        super().__init__()
        self.area, self.outflow = area, outflow

    def start(self, outputs):
        self.water, self.feed = outputs[0], self.outflow
        return outputs

    def advance(self, feed):
        self.water += 30 * (feed - self.outflow) / self.area
        self.feed += (feed - self.feed) / 3
        return [self.water - 60 * (self.feed - self.outflow)]


class FourTanks(Process):
    """Two pumps each feed both loops, one of them through an upper tank (Johansson 2000)."""

    loops, noise, set_points, hold_steps, max_episode_steps = 2, 0.05, (9.0, 15.0), 60, 120

    def __init__(self, split=0.65, pump=1.0):
        super().__init__()
        self.split, self.pump = split, pump

    def start(self, outputs):
        self.upper = [1.5, 1.5]
        return outputs

    def advance(self, *speeds):
        flows = [3.4 * self.pump * speed for speed in speeds]
        falls = [0.5 * math.sqrt(level) for level in self.upper]
        self.upper = [
            max(level + (1 - self.split) * flow - fall, 0)
            for level, flow, fall in zip(self.upper, flows[::-1], falls, strict=True)
        ]
        return [
            max(level + self.split * flow + fall - 0.5 * math.sqrt(level), 0)
            for level, flow, fall in zip(self.outputs, flows, falls, strict=True)
        ]


class Drone(gym.Env):
    """A planar quadrotor that must hover at the origin. It is unstable, and may fly off."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (6,), np.float32)
    action_space = gym.spaces.Box(0, 1, (2,), np.float32)
    max_episode_steps = 80

    def __init__(self, mass=1.0, imbalance=0.0):
        self.mass, self.imbalance = mass, imbalance

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = [*self.np_random.uniform(-1, 1, 2), 0.0, 0.0, 0.0, 0.0]
        return np.array(self.state, np.float32), {}

    def step(self, action):
        (x, z, tilt, vx, vz, spin), (left, right) = self.state, action.tolist()
        lift = 10 * (left + right) / self.mass
        spin += 0.05 * (20 * (right - left + self.imbalance) - spin)
        vx += 0.05 * (-lift * math.sin(tilt) - 0.3 * vx)
        vz += 0.05 * (lift * math.cos(tilt) - 9.81 - 0.3 * vz)
        self.state = [x + 0.05 * vx, z + 0.05 * vz, tilt + 0.05 * spin, vx, vz, spin]
        cost = math.hypot(*self.state[:2]) + 0.1 * abs(self.state[2])
        return np.array(self.state, np.float32), -cost, False, False, {}


class Stage(gym.Env):
    """A table must reach the origin. Its drives are mounted at an unknown angle."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (2,), np.float32)
    max_episode_steps = 30

    def __init__(self, angle=0.0, speed=0.15):
        self.angle, self.speed = angle, speed

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = complex(*self.np_random.uniform(-1, 1, 2))
        return np.array([self.place.real, self.place.imag], np.float32), {}

    def step(self, action):
        turn = complex(math.cos(self.angle), math.sin(self.angle))
        self.place += self.speed * turn * complex(*action.tolist())
        seen = np.array([self.place.real, self.place.imag], np.float32)
        return seen, -abs(self.place), False, False, {}


class LoopsPI:
    """A PI for each loop of a `Process`."""

    def __init__(self, kp, ki):
        self.kp, self.ki = kp, ki

    def reset(self):
        self.integral = 0.5

    def act(self, observation):
        error = np.subtract(*np.split(observation, 2)[::-1])
        wanted = self.kp * error + self.integral
        action = np.clip(wanted, 0, 1)
        self.integral = self.integral + self.ki * error * (action == wanted)
        return action

    def follow(self, observation, action):
        self.integral = action - self.kp * np.subtract(*np.split(observation, 2)[::-1])


class Autopilot:
    """For the drone: PID on the height, and PD on the place around PID on the tilt."""

    def __init__(self, kz, dz, iz, kx, dx, kt, dt, it):
        self.height, self.place, self.tilt = (kz, dz, iz), (kx, dx), (kt, dt, it)

    def reset(self):
        self.thrust, self.trim = 0.5, 0.0

    def act(self, observation):
        (x, z, tilt, vx, vz, spin), (kz, dz, iz), (kt, dt, it) = observation, self.height, self.tilt
        error = np.clip(np.dot(self.place, (x, vx)), -0.5, 0.5) - tilt
        self.thrust, self.trim = self.thrust - iz * z, self.trim + it * error
        lift, turn = self.thrust - kz * z - dz * vz, self.trim + kt * error - dt * spin
        return np.clip([lift - turn, lift + turn], 0, 1)
