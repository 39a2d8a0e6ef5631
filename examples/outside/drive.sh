#!/bin/sh
# gym-electric-motor: control the speed of a DC motor, whatever its winding and its load.
# By default a trip of the current limit costs 10, which is less than 200 steps under control, so
# the best return is that of tripping at once. Here it costs the most that those steps could.
quickstudy study gym_electric_motor:Cont-SC-PermExDc-v0 --horizon 200 \
    --env-arg reward_function.violation_reward=-200 \
    --vary "motor.motor_parameter.r_a=scale(0.5,2)" \
    --vary "motor.motor_parameter.l_a=scale(0.5,2)" \
    --vary "physical_system.mechanical_load.load_parameter.b=uniform(0,0.05)" \
    --baseline examples/outside/classical.py:Cascade \
    --baseline-arg "a=loguniform(1.5,30)" \
    --minutes 5 --out drive
