"""Run folders, checkpoints, their formats, and trust."""
