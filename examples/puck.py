"""A task family from an MJCF file: push a puck to a goal that it cannot see.

quickstudy train rl2 examples/puck.py:Puck --vary "mass=loguniform(0.5,4)"
"""

import numpy as np

import quickstudy as qs


class Puck(qs.MujocoEnv):
    model_file = "puck.xml"
    horizon = 30

    def sample_task(self, rng):
        return {"goal": rng.uniform(-1, 1, size=2)}

    def reward(self, task, data, velocity):
        return -np.linalg.norm(data.qpos - task["goal"], axis=1)
