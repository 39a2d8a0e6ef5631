#!/bin/sh
# An FMU: hold a tank's level, whatever its area and its leak.
pythonfmu build -f examples/outside/tank_model.py -d examples/outside/tank.fmu
quickstudy train rl2 examples/outside/tank.py:Tank \
    --vary "area=uniform(0.5,2)" \
    --vary "leak=uniform(0.02,0.1)" \
    --minutes 2 --out tank
