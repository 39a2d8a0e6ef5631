#!/bin/sh
# highway-env: keep to a lane, whatever the car's mass and the grip of its tyres.
quickstudy study highway_env:lane-keeping-v0 \
    --vary "vehicle.MASS=scale(0.7,1.5)" \
    --vary "vehicle.FRICTION_FRONT=scale(0.5,1.2)" \
    --vary "vehicle.FRICTION_REAR=scale(0.7,1.2)" \
    --baseline examples/outside/classical.py:steer \
    --baseline-arg "offset=loguniform(0.005,2)" \
    --baseline-arg "heading=loguniform(0.02,5)" \
    --baseline-arg "slip=uniform(-0.2,0.2)" \
    --baseline-arg "yaw=uniform(-0.3,0.5)" \
    --minutes 5 --out lane
