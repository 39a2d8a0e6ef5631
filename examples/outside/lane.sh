#!/bin/sh
# highway-env: keep to a lane, whatever the car's mass and the grip of its tyres.
quickstudy train rl2 highway_env:lane-keeping-v0 \
    --vary "vehicle.MASS=scale(0.7,1.5)" \
    --vary "vehicle.FRICTION_FRONT=scale(0.5,1.2)" \
    --vary "vehicle.FRICTION_REAR=scale(0.7,1.2)" \
    --minutes 5 --out lane
