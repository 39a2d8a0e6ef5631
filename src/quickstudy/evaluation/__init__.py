"""Scoring an agent on held-out tasks."""
