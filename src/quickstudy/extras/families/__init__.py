"""The built-in task families, from the papers. `plants/names.py` lists them."""
