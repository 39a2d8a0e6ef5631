"""Print the point-goal table of docs/benchmarks.md. Run nothing else meanwhile.

    python benchmarks/point_goal.py [--only TEXT ...]

It exits with status 1 if adapting does not halve a method's cost on the test goals.
"""

import tempfile
from typing import NamedTuple

import numpy as np
from common import SAMPLED, SEEDS, measure_rows, over_seeds, print_row, quickstudy, timed_training

STAGES = 4  # of ten episodes each, for every method


class Row(NamedTuple):
    arguments: str


ROWS = [Row(f"{name} point-goal --steps 8e6") for name in ("tesp", "maml", "meta-sgd")]


def measure(row: Row) -> bool:
    curves, seconds = {"test": [], "ood": []}, []
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as run:
            seconds.append(timed_training(row.arguments, seed, run))
            for split, found in curves.items():
                result = quickstudy(
                    f"eval {SAMPLED} --split {split} --stages {STAGES} --seed {seed}", run
                )
                found.append([stage["return"]["mean"] for stage in result["curve"]])

    test, ood = (np.transpose(found) for found in curves.values())
    cells = [over_seeds(curve[stage]) for curve in (test, ood) for stage in (0, 2, STAGES)]
    print_row(f"`{row.arguments}`", f"{np.mean(seconds):.0f} s", *cells)
    return test[-1].mean() > test[0].mean() / 2


if __name__ == "__main__":
    stages = ("before", "20 episodes", "40 episodes")
    measure_rows(__doc__, ROWS, measure, *(f"{a}: {b}" for a in ("test", "ood") for b in stages))
