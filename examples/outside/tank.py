"""A tank whose model is an FMU, which tank.sh builds."""

import quickstudy as qs


class Tank(qs.FmuEnv):
    fmu, step_size, max_episode_steps = "tank.fmu", 1.0, 100
    inputs, outputs = {"valve": (0.0, 1.0)}, ["level"]

    def start_values(self, rng):
        return {"level": rng.uniform(0.2, 1.5)}

    def reward(self, values):
        return -abs(values["level"] - 1.0)
