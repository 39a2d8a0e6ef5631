#!/bin/sh
# gym-electric-motor: control the speed of a DC motor, whatever its winding and its load.
# A trip of the current limit ends the episode, and costs less than 200 steps under control do.
quickstudy study gym_electric_motor:Cont-SC-PermExDc-v0 --horizon 200 --on-end failure \
    --vary "motor.motor_parameter.r_a=scale(0.5,2)" \
    --vary "motor.motor_parameter.l_a=scale(0.5,2)" \
    --vary "physical_system.mechanical_load.load_parameter.b=uniform(0,0.05)" \
    --baseline examples/outside/classical.py:Cascade \
    --baseline-arg "a=loguniform(1.5,30)" \
    --minutes 5 --out drive
