"""Compile an oven study's C, and control the oven with it. CI runs this on a fresh install.

python close_the_loop.py STUDY
"""

import json
import sys
from pathlib import Path

import numpy as np
from c_controller import CController
from oven import Oven

import quickstudy as qs

study = Path(sys.argv[1])
result = json.loads((study / "comparison.json").read_text())
assert isinstance(result["verdict"]["deploy"], bool) and (study / "report.html").exists()

in_c, in_python = CController(study / "controller.c"), qs.load(study / "belief").controller()
assert in_c.call("self_test") == 0
returns = []
for seed, power in enumerate(np.geomspace(1200, 3600, 10)):
    in_c.call("reset", in_c.state)
    in_python.reset()
    plant = Oven(power)
    obs, total = plant.reset(seed=seed)[0], 0.0
    for step in range(plant.max_episode_steps):
        status, action = in_c.step(obs, first=not step)
        assert status == 0 and np.allclose(action, in_python.act(obs), atol=1e-2)
        obs, reward, *_ = plant.step(action)
        in_python.observe(None, False)
        total += reward
    returns.append(total)

random = result["methods"][-1]["curve"][0]["return"]["mean"]
print(f"The C scores {np.mean(returns):.0f}, and random actions {random:.0f}.")
assert np.mean(returns) > random / 2
