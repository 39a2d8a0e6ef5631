"""Plants to fit, and their logs. benchmarks/fitting.py uses them too."""

import math
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np

import quickstudy as qs


class Tank(qs.OdeEnv):
    step_size, max_episode_steps = 2.0, 60
    parameters = {"area": 1.0, "outlet": 0.04}
    states = {"level": (0.5, 2.0)}
    inputs = {"pump": (0.0, 1.0)}
    set_points = {"level": (0.5, 2.0)}

    def derivative(self, t, x, u, p):
        return (0.1 * u - p["outlet"] * x**0.5) / p["area"]


class Spring(qs.OdeEnv):
    """Its speed is not measured."""

    step_size, max_episode_steps = 0.1, 100
    parameters = {"mass": 1.0, "stiffness": 4.0, "damping": 0.5}
    states = {"place": (-1.0, 1.0), "speed": (-1.0, 1.0)}
    inputs, outputs = {"force": (-5.0, 5.0)}, ["place"]
    set_points = {"place": (-1.0, 1.0)}

    def derivative(self, t, x, u, p):
        return [x[1], (u - p["stiffness"] * x[0] - p["damping"] * x[1]) / p["mass"]]


class Upright(qs.OdeEnv):
    """An inverted pendulum, which falls without feedback."""

    step_size, max_episode_steps = 0.02, 200
    parameters = {"gravity": 10.0, "motor": 20.0}
    states = {"angle": (-0.1, 0.1), "rate": (-0.1, 0.1)}
    inputs, set_points = {"torque": (-1.0, 1.0)}, {"angle": (-0.2, 0.2)}

    def derivative(self, t, x, u, p):
        return x[1], p["gravity"] * math.sin(x[0]) + p["motor"] * u[0]


class Room(gym.Env):
    """A plain class, with a wall that is not measured, and single precision."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gym.spaces.Box(0, 1, (1,), np.float32)
    observation_names, action_names = ("air", "wanted"), ("valve",)
    dt, max_episode_steps = 60.0, 50

    def __init__(self, heating=1.0, leak=0.05):
        self.heating, self.leak = heating, leak

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.air, self.wall, self.wanted = self.np_random.uniform(288, 298, 3)
        return np.float32([self.air, self.wanted]), {}

    def step(self, action):
        flow = 0.1 * (self.air - self.wall)
        self.air += self.heating * float(action[0]) - self.leak * (self.air - 283) - flow
        self.wall += 0.3 * flow
        return np.float32([self.air, self.wanted]), -abs(self.air - self.wanted), False, False, {}


class Case(NamedTuple):
    env: type
    bounds: dict
    columns: tuple
    noise: float

    def tasks(self, **options):
        vary = {key: qs.loguniform(*ends) for key, ends in self.bounds.items()}
        return qs.tasks(self.env, vary=vary, **options)

    def truth(self, seed):
        """Within the middle half of the bounds."""
        shares = np.random.default_rng(seed).uniform(0.25, 0.75, len(self.bounds))
        pairs = zip(self.bounds.items(), shares.tolist(), strict=True)
        return {key: low * (high / low) ** share for (key, (low, high)), share in pairs}


CASES = {
    "tank": Case(Tank, {"area": (0.2, 8), "outlet": (0.015, 0.12)}, ("level",), 0.01),
    "spring": Case(
        Spring, {"mass": (0.3, 3), "stiffness": (1, 16), "damping": (0.1, 4)}, ("place",), 0.02
    ),
    "upright": Case(Upright, {"gravity": (3, 30), "motor": (8, 60)}, ("angle", "rate"), 0.003),
    "room": Case(Room, {"heating": (0.2, 5), "leak": (0.01, 0.2)}, ("air",), 0.05),
}


def logged(case, truth, seed=0, rows=400, *, lag=0.0, delay=0, bias=0.0, memory=0.0):
    """Columns of time, action and readings. `memory` correlates the noise from row to row.

    The flaws are written out here, apart from the library's own.
    """
    rng, env = np.random.default_rng([seed, 1]), case.env(**truth)
    obs, (low,), (high,) = env.reset(seed=seed)[0], env.action_space.low, env.action_space.high
    step, count = getattr(env, "step_size", None) or env.dt, len(case.columns)
    table, noise, level = [], np.zeros(count), rng.uniform(low, high)
    sent, actuator = None, None
    for row in range(rows):
        noise = memory * noise + math.sqrt(1 - memory**2) * rng.normal(0, case.noise, count)
        reading = obs[:count] + noise + bias * (np.arange(count) == 0)
        level = rng.uniform(low, high) if rng.random() < 0.07 else level
        action = level
        if case.env is Upright:
            action = np.clip(0.4 * level - 2 * reading[0] - 0.35 * reading[1], low, high)
        table.append((row * step, action, *reading))
        sent, actuator = (
            [*(sent or [action] * delay), action],
            action if actuator is None else actuator,
        )
        arriving = sent.pop(0)
        if lag:
            fine = [actuator := actuator + (arriving - actuator) / lag / 50 for _ in range(50)]
            arriving = np.mean(fine)
        obs = env.step(np.array([arriving], env.action_space.dtype))[0]
    env.close()
    return dict(zip(("time", *env.action_names, *case.columns), np.array(table).T, strict=True))


def saved(columns, file="log.csv"):
    rows = (",".join(f"{x:.9g}" for x in row) for row in zip(*columns.values(), strict=True))
    Path(file).write_text("\n".join([",".join(columns), *rows, ""]))
    return file
