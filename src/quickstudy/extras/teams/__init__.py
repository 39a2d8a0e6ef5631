"""Several agents, and steps of unequal duration.

Start at `description`, which recognizes a team. `instance` steps it as one environment, `method`
trains a single-agent algorithm on it, and `controller` acts for it.
"""
