"""What all the rest shares. Start at `types` and `protocols`.

`spaces` flattens observations, `options` turns dataclass fields into checked options, and `tables`
is the one reader of CSV. `extensions` is the only way to `methods` and `extras`.
Nothing here imports JAX, so that a worker starts quickly.
"""
