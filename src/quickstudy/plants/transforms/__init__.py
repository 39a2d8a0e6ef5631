"""Wrappers around a family: noise, delay, drift, a charge for trips, a revealed task."""
