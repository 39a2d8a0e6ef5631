#!/bin/sh
# Gymnasium's MuJoCo: hop, whatever the mass of the torso and the friction of the foot.
quickstudy train rl2 Hopper-v5 --horizon 500 \
    --vary "model.body(torso).mass=scale(0.5,2)" \
    --vary "model.geom(foot_geom).friction[0]=scale(0.5,1.5)" \
    --minutes 5 --out hopper
