"""Trying a user's simulator out before a run."""
