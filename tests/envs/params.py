"""A module that serves as a simulator's parameters."""

load = 1.0
mass = 1 + load


def drag():
    return 0.1 * load
