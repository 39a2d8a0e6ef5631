"""What is found out about a simulator before training. Start at `check`."""
