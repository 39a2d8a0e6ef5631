"""Print what the defaults that scale gain over fixed ones, in docs/benchmarks.md.

    python benchmarks/defaults.py [--only TEXT ...]

It exits with status 1 if they are clearly worse anywhere.
"""

import time
from typing import NamedTuple

import numpy as np
from common import SCORING_SEED, SEEDS, measure_rows, over_seeds, print_row
from suite.plants import family

import quickstudy as qs
from quickstudy.core.intervals import Estimate

# Each method's steps, and the fixed values of commit 0d8935a.
METHODS = {
    "rl2": (300_000, qs.RL2(gamma=0.99, initial_std=1, activation="tanh")),
    "ppo": (100_000, qs.PPO(gamma=0.99, initial_std=1)),
    "sac": (6000, qs.SAC(gamma=0.99, hidden_sizes=(256, 256), batch_size=256, target_rate=0.005)),
}


class Row(NamedTuple):
    method: str
    plant: str

    @property
    def arguments(self) -> str:
        return f"{self.method} {self.plant}"


def scores(algorithm, plant: str, steps: int) -> np.ndarray:
    tasks = family(plant)
    agents = (qs.train(algorithm, tasks, steps=steps, seed=seed) for seed in SEEDS)
    results = (
        qs.evaluate(each, tasks, num_tasks=100, deterministic=False, seed=SCORING_SEED)
        for each in agents
    )
    return np.array([result.curve[-1].returns.mean for result in results])


def measure(row: Row) -> bool:
    (steps, fixed), found, seconds = METHODS[row.method], [], []
    for algorithm in (fixed, type(fixed)()):
        start = time.perf_counter()
        found.append(scores(algorithm, row.plant, steps))
        seconds.append((time.perf_counter() - start) / len(SEEDS))
    gain = found[1] - found[0]
    times = " and ".join(f"{each:.0f} s" for each in seconds)
    print_row(f"`{row.arguments}`", times, *map(over_seeds, (*found, gain)))
    return Estimate.of(gain[:, None]).high >= 0


if __name__ == "__main__":
    rows = [Row(method, plant) for method in METHODS for plant in ("crane", "oven", "pendulum")]
    measure_rows(__doc__, rows, measure, "Fixed", "Scaled", "Gain")
