"""The published algorithms, a file each. `ppo` and `meta/maml` are the ones to read first."""
