"""A co-simulation FMU as an environment. Start at `env`."""
