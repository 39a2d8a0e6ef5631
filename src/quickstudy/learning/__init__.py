"""What learners are made of: networks, normalizers, optimizers and replay.

`registry` finds an algorithm by its name.
"""
