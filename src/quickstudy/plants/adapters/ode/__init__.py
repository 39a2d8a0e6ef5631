"""Differential equations as an environment. Start at `env`.

`systems` reads the equations from the class or from python-control, and `solvers` steps them,
with the help of `tracing`.
"""
