#!/bin/sh
# pcgym: hold a stirred reactor's concentration, whatever its heat transfer and its feed.
quickstudy study examples/outside/reactor.py:Reactor \
    --vary "model.UA=scale(0.9,1.2)" \
    --vary "model.Caf=scale(0.95,1.05)" \
    --baseline examples/outside/classical.py:ReactorPI \
    --baseline-arg "kp=loguniform(0.5,200)" \
    --baseline-arg "ki=loguniform(0.05,50)" \
    --baseline-arg "bias=uniform(-1,1)" \
    --minutes 5 --out reactor
