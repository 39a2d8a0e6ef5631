"""Simulators that Python steps one at a time: Gymnasium and old Gym."""
