"""Training, and the agent that results. Start at `run`, then `loop` and `agent`."""
