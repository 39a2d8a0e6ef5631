"""The suite's own plant. Workers import this file, so it has no JAX."""

from gymnasium.envs.classic_control import PendulumEnv


class Pendulum(PendulumEnv):
    """Pendulum-v1, whose motor may be wired either way round."""

    max_episode_steps = 200

    def __init__(self, length=1.0, sign=1):
        super().__init__()
        self.l, self.sign = length, sign

    def step(self, action):
        return super().step(self.sign * action)
