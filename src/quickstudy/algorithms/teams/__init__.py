"""Runs a single-agent algorithm on a team, or on steps that take varying time."""
