"""The default learner: it estimates the conditions, and acts on that. Start at `algorithm`."""
