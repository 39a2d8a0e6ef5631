"""`study` and `compare`: train a learner and its controls, and score them. Start at `study`."""
