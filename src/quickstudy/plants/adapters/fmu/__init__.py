"""An FMU as an environment. Start at `env`.

`model` loads the file, `variables` checks the values that it is given, and `simulation` runs it.
"""
