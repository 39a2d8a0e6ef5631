"""Several agents, and steps of unequal duration. Start at `description`, then `method`."""
