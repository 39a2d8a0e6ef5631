"""Simulators that are written in JAX."""
