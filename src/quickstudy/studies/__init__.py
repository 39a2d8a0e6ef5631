"""`study` and `compare`: train a learner and its controls, and score them beside the baselines.

Start at `study`. A study is a one-seed `comparison` of belief, which is trained in `lockstep` and
followed by `measuring`. `entrants` chooses the controls for both commands.
"""
