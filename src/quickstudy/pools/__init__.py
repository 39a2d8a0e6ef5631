"""Stepping many environments: compiled, in this process, or in workers."""
