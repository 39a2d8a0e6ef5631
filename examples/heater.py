"""A heater from its equation. heater.csv is a simulated log of a unit that differs from it."""

import quickstudy as qs


class Heater(qs.OdeEnv):
    step_size, max_episode_steps = 10.0, 120
    parameters = {"power": 400.0, "loss": 5.0}
    states = {"temperature": (20.0, 50.0)}
    inputs = {"duty": (0.0, 1.0)}
    set_points = {"temperature": (35.0, 60.0)}

    def derivative(self, t, x, u, p):
        return (p["power"] * u - p["loss"] * (x - 20)) / 1500
