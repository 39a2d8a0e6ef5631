"""Simulators that Python steps one at a time. Start at `family`."""
