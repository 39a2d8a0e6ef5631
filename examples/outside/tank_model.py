"""A tank that a valve fills and a leak drains. pythonfmu makes an FMU of it: see tank.sh."""

import math

from pythonfmu import Fmi2Causality, Fmi2Initial, Fmi2Slave, Fmi2Variability, Real


class TankModel(Fmi2Slave):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.area = 1.0  # m²
        self.leak = 0.05  # m³/s for each metre of level
        self.inflow = 0.2  # m³/s through the open valve
        self.valve = 0.0
        self.level = 0.5  # m
        fixed = {"causality": Fmi2Causality.parameter, "variability": Fmi2Variability.fixed}
        for name in ("area", "leak", "inflow"):
            self.register_variable(Real(name, **fixed))
        self.register_variable(Real("valve", causality=Fmi2Causality.input))
        self.register_variable(
            Real("level", causality=Fmi2Causality.output, initial=Fmi2Initial.exact)
        )

    def exit_initialization_mode(self):
        self.time_constant = self.area / self.leak

    def do_step(self, current_time, step_size):
        settled = self.inflow * self.valve / self.leak
        self.level = settled + (self.level - settled) * math.exp(-step_size / self.time_constant)
        return True
