"""Learners that replay steps. Start at `sac`. `loop` and `batches` have what they share."""
