"""Plays actors on many environments at once, for every learner. Start at `sampler`.

It hands a `request` to one of four back ends: `host`, `vector`, `native` and `compiled`. `layout`
chooses how many workers and environments there are.
"""
