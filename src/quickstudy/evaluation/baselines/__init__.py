"""A user's own controller, tuned and scored beside the learner."""
