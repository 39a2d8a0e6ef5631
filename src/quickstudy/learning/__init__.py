"""What learners are made of: layers, policies, normalizers, gradient updates and replay.

`registry` finds an algorithm by its name, and `actors` has the protocol of one that estimates.
"""
