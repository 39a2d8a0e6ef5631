"""Scoring on held-out tasks, beside baselines, and the verdict. Start at `held_out`."""
