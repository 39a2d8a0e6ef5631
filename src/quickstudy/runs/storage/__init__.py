"""A run's folder: its config, checkpoints and metrics, and the code that a user trusts.

Start at `folder`.
"""
