"""Scoring on held-out tasks, beside baselines, and the verdict.

Start at `evaluate`, which scores each controller with `held_out`. The result is a `scores.Method`
for each. `verdict` judges those, and `wording` has the sentences about them. `limits` counts the
episodes that break a `--limit`.
"""
