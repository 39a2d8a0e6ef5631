#!/bin/sh
# gym-invmgmt: order stock along a supply chain, whatever the demand.
quickstudy train rl2 gym_invmgmt:GymInvMgmt/Serial-v0 \
    --vary "demand_config.base_mu=scale(0.5,2)" \
    --minutes 5 --out stock
