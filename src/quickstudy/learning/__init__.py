"""What learners are made of: layers, policies, normalizers, gradient updates and replay.

`registry` finds an algorithm by its name. `actors` has the plain actors, and the protocol of an
actor that estimates the plant.
"""
