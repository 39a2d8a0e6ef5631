#!/bin/sh
# pcgym: hold a stirred reactor's concentration, whatever its heat transfer and its feed.
quickstudy train rl2 examples/outside/reactor.py:Reactor \
    --vary "model.UA=scale(0.9,1.2)" \
    --vary "model.Caf=scale(0.95,1.05)" \
    --minutes 5 --out reactor
