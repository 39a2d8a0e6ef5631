"""Plays actors on many environments at once, for every learner. Start at `sampler`."""
