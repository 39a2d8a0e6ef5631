"""Hold a tank's level, whatever its area and its leak. The plant is an FMU.

pythonfmu build -f examples/outside/tank_model.py -d examples/outside/tank.fmu
quickstudy train rl2 examples/outside/tank.py:Tank --minutes 2 --out tank \
    --vary 'area=uniform(0.5,2)' --vary 'leak=uniform(0.02,0.1)'
"""

import quickstudy as qs


class Tank(qs.FmuEnv):
    fmu, step_size, max_episode_steps = "tank.fmu", 1.0, 100
    inputs, outputs = {"valve": (0.0, 1.0)}, ["level"]

    def start_values(self, rng):
        return {"level": rng.uniform(0.2, 1.5)}

    def reward(self, values):
        return -abs(values["level"] - 1.0)
