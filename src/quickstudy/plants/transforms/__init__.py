"""A family with something changed: noise, delay, drift, a charge for trips, a revealed task.

`rules` says once what each does to a step. `stepping` and `dynamics` apply the rules to an
instance, a batch and compiled dynamics, and `wrapped` is the base of the families that add one.
"""
