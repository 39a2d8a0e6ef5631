"""A classical controller for each simulator. The .sh files give the ranges to tune them in."""

import sys
from functools import cache, partial
from unittest.mock import MagicMock

import numpy as np


class PI:
    """It does not wind up while the action is at a limit."""

    low, high = -1.0, 1.0

    def __init__(self, kp, ki, bias):
        self.kp, self.ki, self.bias = kp, ki, bias

    def reset(self):
        self.integral = self.bias

    def act(self, observation):
        error = self.error(observation)
        wanted = self.kp * error + self.integral
        action = min(max(wanted, self.low), self.high)
        if action == wanted:
            self.integral += self.ki * error
        return [action]


class TankPI(PI):
    low = 0.0

    def error(self, observation):
        return 1.0 - observation[0]


class ReactorPI(PI):
    def error(self, observation):
        """pcgym scales its observations to ±1. Warmer coolant lowers the concentration."""
        return (0.85 + 0.15 * observation[0]) - (0.85 + 0.05 * observation[2])


class Cascade:
    """gym-electric-motor's own speed and current loops, by the symmetric optimum with this `a`."""

    def __init__(self, a):
        self.loops = _drive_maker()(a=a, block_diagram=False, plot_references=False)
        # It leaves the nominal resistance unset, which fails under today's NumPy.
        self.loops.controller.torque_controller.torque_to_current_stage.resistance = [0.016]

    def reset(self):
        self.loops.reset()

    def act(self, observation):
        return np.clip(self.loops.control(*observation), -1, 1)


@cache
def _drive_maker():
    # It imports a package that only draws its diagrams, and that would bring in Qt.
    for part in ("", ".components", ".predefined_components"):
        sys.modules.setdefault(f"control_block_diagram{part}", MagicMock())
    import gem_controllers
    import gym_electric_motor

    name = "Cont-SC-PermExDc-v0"
    return partial(
        gem_controllers.GemController.make, gym_electric_motor.make(name).unwrapped, name
    )


def steer(observation, offset, heading, slip, yaw):
    """State feedback."""
    errors = (observation["state"] - observation["reference_state"]).ravel()
    return [np.clip(-errors @ (offset, heading, slip, yaw), -1, 1)]


class BaseStock:
    """Each echelon orders up to so many periods of a smoothed demand."""

    def __init__(self, shop, depot, factory, smoothing):
        self.cover, self.smoothing = np.cumsum([shop, depot, factory]), smoothing

    def reset(self):
        self.demand = None

    def act(self, observation):
        sold, backlog, stock = observation[0], observation[1], observation[2:5]
        if sold:
            usual = sold if self.demand is None else self.demand
            self.demand = usual + self.smoothing * (sold - usual)
        ordered = [observation[5:9].sum(), observation[9:13].sum(), 0]
        position = np.cumsum(stock + ordered) - backlog
        return np.clip(self.cover * (self.demand or 0) - position, 0, 3200)


class Gait:
    """Each joint follows a sine by PD control, and the hip also leans against the torso's tilt."""

    def __init__(self, hertz, swing, lag, crouch, ankle, stiffness, damping, lean, lean_rate):
        self.hertz, self.gains, self.lean = hertz, (stiffness, damping), (lean, lean_rate)
        self.swing, self.lag = swing * np.array([0.3, 0.6, 1]), lag * np.arange(3)
        self.rest = np.array([-crouch / 2, -crouch, ankle])

    def reset(self):
        self.seconds = 0.0

    def act(self, observation):
        self.seconds += 0.008
        wanted = self.rest + self.swing * np.sin(2 * np.pi * self.hertz * self.seconds - self.lag)
        torque = self.gains[0] * (wanted - observation[2:5]) - self.gains[1] * observation[8:11]
        torque[0] += self.lean @ observation[[1, 7]]
        return np.clip(torque, -1, 1)
