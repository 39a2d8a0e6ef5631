"""How a key, such as that of `--vary body.mass=...`, reaches the value that it names.

`adapters/host/routing.py` picks one of the `routes` for each key, and `applying` takes a task's
values along them. Start with those. The rest are their tools:

- `paths` and `writing` read and write a key's place, and `parameters` lists the possible keys.
- `overrides`, `constants`, `records` and `models` make derived values follow a key: in a
  constructor, a class or module, a record of settings, and a MuJoCo model.
- `copies` finds what would not follow a key, so that the key is refused.
"""
