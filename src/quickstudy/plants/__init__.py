"""A user's simulator as a task family. Start at `families`, which makes one from a `recipe`.

`adapters` step each kind of simulator, `keys` set what varies in it, and `transforms` add noise,
delay and the like. `checks` try it out before training, on episodes from `recording`.
"""
