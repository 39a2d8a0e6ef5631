"""A run's folder, with its config and checkpoints. Start at `folder`."""
