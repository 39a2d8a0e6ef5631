"""The sampler: an actor and tasks in, a rollout out."""
