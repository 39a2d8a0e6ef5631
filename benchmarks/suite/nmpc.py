"""A trained reactor's cost against pcgym's own NMPC, which is told the conditions.

Run it in the environment of `make test-outside`: python benchmarks/suite/nmpc.py RUN
"""

import sys
import warnings

import numpy as np
from plants import EXAMPLES, family

import quickstudy as qs
from quickstudy.core.intervals import Estimate

sys.path.append(str(EXAMPLES / "outside"))
TASKS = 20


def cost(plant, seed: int, start) -> float:
    obs, total, is_over = plant.reset(seed=seed)[0], 0.0, False
    act = start()
    while not is_over:
        obs, reward, is_over, *_ = plant.step(act(obs))
        total -= reward
    return float(total)


def nmpc(plant):
    """It closes the loop on the same plant, and is given each set-point when that shows."""
    from pcgym import oracle

    oracle.int = lambda x: int(np.ravel(x)[0])  # it passes an array, which NumPy now refuses
    solver = oracle.oracle(plant, dict(plant.env_params) | {"SP": (wanted := {"Ca": [0.0]})})
    mpc = solver.setup_mpc()[0]
    mpc.x0 = plant.state[:2]
    mpc.set_initial_guess()

    def act(obs):
        wanted["Ca"][0] = 0.85 + 0.05 * float(obs[2])
        return np.clip((mpc.make_step(plant.state[:2]).ravel() - 298.5) / 3.5, -1, 1)

    return act


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    from pcgym.model_classes import cstr
    from reactor import Reactor

    agent, costs = qs.load(sys.argv[1]), []
    for seed, task in enumerate(family("reactor").sample(np.random.default_rng(1), TASKS, "test")):
        plant = Reactor(cstr(**{key.removeprefix("model."): x for key, x in task.items()}))
        starts = (lambda: agent.controller().act), (lambda plant=plant: nmpc(plant))
        costs.append([cost(plant, seed, start) for start in starts])
    ours, theirs = np.transpose(costs)
    excess = Estimate.of((ours - theirs)[:, None] / theirs.mean() * 100)
    print(f"belief costs {ours.mean():.4g}, and the NMPC {theirs.mean():.4g}: {excess} % more.")
