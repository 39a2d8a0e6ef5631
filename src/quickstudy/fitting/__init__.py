"""Fit a simulator's keys to a plant's logs. Start at `fit`.

`replay` plays logged actions through the simulator, and `problem` compares what comes out with the
readings. `search` finds the keys and what is missing, `uncertainty` their intervals, and `result`
and `page` put it all in words.
"""
