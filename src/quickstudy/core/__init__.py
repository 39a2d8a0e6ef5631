"""Types, spaces, limits and tables, which all the rest shares. Start at `types` and `protocols`.

Nothing here imports JAX, so that a worker starts quickly.
"""
