#!/bin/sh
# gym-invmgmt: order stock along a supply chain, whatever the demand.
quickstudy study gym_invmgmt:GymInvMgmt/Serial-v0 \
    --vary "demand_config.base_mu=scale(0.5,2)" \
    --baseline examples/outside/classical.py:BaseStock \
    --baseline-arg "shop=uniform(2,10)" \
    --baseline-arg "depot=uniform(0,10)" \
    --baseline-arg "factory=uniform(0,5)" \
    --baseline-arg "smoothing=loguniform(0.05,1)" \
    --minutes 5 --out stock
