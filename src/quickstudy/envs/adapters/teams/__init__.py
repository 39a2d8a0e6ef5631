"""Environments of several agents, or of steps that take varying time, as the sampler sees them."""
