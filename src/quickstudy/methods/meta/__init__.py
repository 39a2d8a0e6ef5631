"""The published meta-learners. `maml` adapts by gradient, `rl2` and `pearl` by inference."""
