"""A tower crane that must hold a load on a target, without knowing what the load weighs.

    quickstudy train maml examples/crane.py:Crane --vary "payload=uniform(1,5)"

A trolley runs along the jib and the load swings below it. Under load the mast leans and the rope
stretches, so the hook hangs farther out and lower than the drives' encoders say. No sensor on the
crane shows by how much: the only sign is the placement error, which is the reward. A controller
that cannot adapt must therefore aim for the average payload, and miss with every other.
"""

import math

import gymnasium as gym
import numpy as np

GRAVITY = 9.81
TIME_STEP, SUBSTEPS = 0.4, 2  # seconds between decisions, and integration steps in each

TOP_SPEED = 0.4  # m/s, of the trolley and of the hoist
DRIVE_LAG, DRIVE_LAG_PER_TONNE = 0.25, 0.03  # s for a drive to reach its set speed
LEAN_PER_TONNE, STRETCH_PER_TONNE = 0.15, 0.25  # m
RATED_PAYLOAD = 3.0  # t; the encoders are calibrated for it
ROPE_AT_TARGET, SHORTEST_ROPE = 6.0, 1.0  # m
SWAY_DAMPING = 1.0  # 1/s
GUST = 0.01  # rad/s², its standard deviation


class Crane(gym.Env):
    """Actions are the set speeds of the trolley and the hoist. A step costs the miss in metres."""

    max_episode_steps = 40

    def __init__(self, payload=RATED_PAYLOAD):
        self.payload = payload
        # By the encoders, relative to the target: the trolley and the rope, and their speeds.
        # Then the sway angle and its rate.
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (6,), np.float32)
        self.action_space = gym.spaces.Box(-TOP_SPEED, TOP_SPEED, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        trolley, rope = self.np_random.uniform(-0.5, 0.5, size=2).tolist()
        self.state = (trolley, rope, 0.0, 0.0, 0.0, 0.0)
        return np.array(self.state, np.float32), {}

    def step(self, action):
        gust = GUST * self.np_random.standard_normal()
        for _ in range(SUBSTEPS):
            self._advance(*action.tolist(), gust, TIME_STEP / SUBSTEPS)
        return np.array(self.state, np.float32), -self._miss(), False, False, {}

    def _advance(self, set_trolley_speed, set_rope_speed, gust, dt):
        trolley, rope, trolley_speed, rope_speed, angle, rate = self.state
        lag = DRIVE_LAG + DRIVE_LAG_PER_TONNE * self.payload
        acceleration = (set_trolley_speed - trolley_speed) / lag
        trolley_speed += dt * acceleration
        rope_speed += dt * (set_rope_speed - rope_speed) / lag

        swing = GRAVITY * math.sin(angle) + acceleration * math.cos(angle) + 2 * rope_speed * rate
        rate += dt * (gust - swing / (ROPE_AT_TARGET + rope) - SWAY_DAMPING * rate)
        trolley, angle = trolley + dt * trolley_speed, angle + dt * rate
        rope = max(rope + dt * rope_speed, SHORTEST_ROPE - ROPE_AT_TARGET)
        self.state = (trolley, rope, trolley_speed, rope_speed, angle, rate)

    def _miss(self):
        trolley, rope, _, _, angle, _ = self.state
        excess = self.payload - RATED_PAYLOAD
        length = ROPE_AT_TARGET + rope + STRETCH_PER_TONNE * excess
        outward = trolley + LEAN_PER_TONNE * excess + length * math.sin(angle)
        return math.hypot(outward, length * math.cos(angle) - ROPE_AT_TARGET)
