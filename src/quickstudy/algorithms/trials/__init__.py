"""How `belief` plays its trials, replays them, and tests its estimator on them."""
