#!/bin/sh
# Gymnasium's MuJoCo: hop, whatever the mass of the torso and the friction of the foot.
quickstudy study Hopper-v5 --horizon 500 \
    --vary "model.body(torso).mass=scale(0.5,2)" \
    --vary "model.geom(foot_geom).friction[0]=scale(0.5,1.5)" \
    --baseline examples/outside/classical.py:Gait \
    --baseline-arg "hertz=uniform(0.5,4)" \
    --baseline-arg "swing=uniform(0,1)" \
    --baseline-arg "lag=uniform(-3.1,3.1)" \
    --baseline-arg "crouch=uniform(0,0.6)" \
    --baseline-arg "ankle=uniform(-0.5,0.7)" \
    --baseline-arg "stiffness=loguniform(0.5,10)" \
    --baseline-arg "damping=loguniform(0.01,0.5)" \
    --baseline-arg "lean=uniform(-6,6)" \
    --baseline-arg "lean_rate=uniform(-1,1)" \
    --minutes 5 --out hopper
