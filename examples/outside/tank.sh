#!/bin/sh
# An FMU: hold a tank's level, whatever its area and its leak.
pythonfmu build -f examples/outside/tank_model.py -d examples/outside/tank.fmu
quickstudy study examples/outside/tank.py:Tank \
    --vary "area=uniform(0.5,2)" \
    --vary "leak=uniform(0.02,0.1)" \
    --baseline examples/outside/classical.py:TankPI \
    --baseline-arg "kp=loguniform(0.2,30)" \
    --baseline-arg "ki=loguniform(0.01,5)" \
    --baseline-arg "bias=uniform(0,1)" \
    --minutes 5 --out tank
