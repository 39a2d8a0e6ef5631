"""`study` and `compare`: train a learner and its controls, and score them beside the baselines.

Start at `study`. Both commands choose their learners in `entrants`, and prepare, check and score
them in `comparison`. A study is a one-seed comparison of belief that trains in `lockstep`, and adds
a long run and the `sweeps` in `measuring`.
"""
