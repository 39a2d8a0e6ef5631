"""Training, evaluation, agents and run folders."""
