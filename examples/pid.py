"""A PI controller for oven.py, as a baseline. quickstudy tunes its arguments."""


class PI:
    def __init__(self, kp=0.05, ki=0.002, bias=0.2):
        self.kp, self.ki, self.bias = kp, ki, bias

    def reset(self):
        self.integral = self.bias

    def act(self, observation):
        temperature, set_point = observation
        error = set_point - temperature
        wanted = self.kp * error + self.integral
        duty = min(max(wanted, 0.0), 1.0)
        if duty == wanted:  # it does not wind up while the heater is at a limit
            self.integral += self.ki * error
        return [duty]

    def follow(self, observation, action):
        """Another's action was applied. Set the integral so that it would have given the same."""
        temperature, set_point = observation
        self.integral = min(max(action[0] - self.kp * (set_point - temperature), 0.0), 1.0)
