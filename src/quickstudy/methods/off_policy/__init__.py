"""Learners that replay steps. `loop` is the iteration that they share; start at `sac`."""
