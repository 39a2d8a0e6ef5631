"""Task families that MuJoCo steps in batches, with no Python for each environment."""
