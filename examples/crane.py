"""A gantry crane that must hoist and carry a load whose mass it cannot measure.

    quickstudy train maml examples/crane.py:Crane --vary 'payload=uniform(1,5)'

The trolley runs on a rail, and the load hangs below it on a rope of changing length. Both drives
take a force. The winch has to bear the load's weight before it can position it, so a controller
tuned for one payload lets a heavier one sag and pulls a lighter one too high. Only positions and
speeds are measured.
"""

import math

import gymnasium as gym
import numpy as np

GRAVITY = 9.81
TIME_STEP = 0.1  # s between decisions
SUBSTEPS = 2

TROLLEY_MASS = 4.0  # t, as are all masses; forces are in kN
TROLLEY_FORCE = 8.0
TROLLEY_DRAG = 4.0
WINCH_INERTIA = 6.0  # the drum and gears, as a mass on the rope
WINCH_FORCE = 90.0
WINCH_DRAG = 30.0
SWAY_DAMPING = 0.3

SHORTEST_ROPE, LONGEST_ROPE = 1.0, 9.0  # m
TARGET_ROPE = 4.0


class Crane(gym.Env):
    """Bring the load to x = 0 on a rope of 4 m. The cost of a step is its distance from there."""

    max_episode_steps = 50

    def __init__(self, payload=3.0):
        self.payload = payload
        # Trolley position and speed, rope length and speed, sway angle and its rate.
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (6,), np.float32)
        self.action_space = gym.spaces.Box(
            np.float32([-TROLLEY_FORCE, 0]), np.float32([TROLLEY_FORCE, WINCH_FORCE])
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        position = self.np_random.uniform(-1, 1)
        rope = TARGET_ROPE + self.np_random.uniform(-0.5, 0.5)
        self.state = (position, 0.0, rope, 0.0, 0.0, 0.0)
        return np.float32(self.state), {}

    def step(self, action):
        push, pull = action.tolist()
        for _ in range(SUBSTEPS):
            self.state = self._advance(push, pull, TIME_STEP / SUBSTEPS)
        position, _, rope, _, angle, _ = self.state
        miss = math.hypot(position + rope * math.sin(angle), rope * math.cos(angle) - TARGET_ROPE)
        return np.float32(self.state), -miss, False, False, {}

    def _advance(self, push, pull, dt):
        position, speed, rope, rope_speed, angle, angle_speed = self.state
        sin, cos = math.sin(angle), math.cos(angle)
        weight = self.payload * (GRAVITY * cos + rope * angle_speed**2)
        rope_accel = (weight - pull - WINCH_DRAG * rope_speed) / (self.payload + WINCH_INERTIA)
        tension = weight - self.payload * rope_accel
        accel = (push + tension * sin - TROLLEY_DRAG * speed) / TROLLEY_MASS
        angle_accel = -(GRAVITY * sin + accel * cos + 2 * rope_speed * angle_speed) / rope

        speed += dt * accel
        rope_speed += dt * rope_accel
        angle_speed += dt * (angle_accel - SWAY_DAMPING * angle_speed)
        rope += dt * rope_speed
        if not SHORTEST_ROPE < rope < LONGEST_ROPE:  # the limit switches
            rope, rope_speed = min(max(rope, SHORTEST_ROPE), LONGEST_ROPE), 0.0
        return position + dt * speed, speed, rope, rope_speed, angle + dt * angle_speed, angle_speed
