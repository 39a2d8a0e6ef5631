"""pcgym's stirred reactor. The package leaves the set-points and the ranges to its user."""

import numpy as np
from pcgym import make_env
from pcgym.model_classes import cstr


class Reactor(make_env):
    def __init__(self, model: cstr | None = None):
        # Concentration in mol/L, temperature in K, and the set-point. The action is the coolant's.
        low, high = np.float32([[0.7, 300, 0.8], [1, 350, 0.9]])
        spaces = {"o_space": {"low": low, "high": high}}
        spaces["a_space"] = {"low": np.float32([295]), "high": np.float32([302])}
        start = {"x0": np.array([0.8, 330, 0.85]), "SP": {"Ca": [0.85] * 60}, "N": 60, "tsim": 25}
        plant = {"custom_model": model or cstr(), "r_scale": {"Ca": 1e3}}
        super().__init__(spaces | start | plant)

    def reset(self, *, seed=None, options=None):
        self.np_random = self.np_random if seed is None else np.random.default_rng(seed)
        self.SP = {"Ca": np.repeat(self.np_random.uniform(0.82, 0.9, 3), 20)}
        self.env_params["x0"][2] = self.SP["Ca"][0]
        return super().reset()
