"""The meta-learners, one to a file."""
