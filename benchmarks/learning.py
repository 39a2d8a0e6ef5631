"""Print the gradient methods' table of docs/benchmarks.md. Run nothing else meanwhile.

    python benchmarks/learning.py [--only TEXT ...]

It exits with status 1 if a row misses its floor.
"""

import sys
import tempfile
from typing import NamedTuple

import numpy as np
from common import SAMPLED, SEEDS, measure_rows, over_seeds, print_row, quickstudy, timed_training

TEST_TASKS = 400
STAGES = 3


class Row(NamedTuple):
    arguments: str
    floor: float  # of the mean return after one step


ROWS = (
    Row("maml navigation", -11.68),
    Row("maml navigation --curvature-fraction 1", -11.68),
    Row("maml navigation --env-arg actions=clip", -15),
    Row("maml navigation --exploration-weight 1", -15),
    Row("meta-sgd navigation", -15),
    Row("promp navigation", -13),
    Row("reptile navigation", -35),  # standing still scores -38.3
    Row("maml bandit", 0.6),  # chance scores 0.5
    Row("maml tabular", 15),  # chance scores 10
    Row("maml examples/crane.py:Crane --vary payload=uniform(1,5) --iterations 30", -9),
)


def measure(row: Row) -> bool:
    curves, seconds = [], []
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as run:
            seconds.append(timed_training(row.arguments, seed, run))
            result = quickstudy(
                f"eval {SAMPLED} --tasks {TEST_TASKS} --stages {STAGES} --seed {seed}", run
            )
        if not result["held_out"]:
            sys.exit(f"The test tasks of {row.arguments} were seen in training.")
        curves.append([stage["return"]["mean"] for stage in result["curve"]])

    stages = np.transpose(curves)
    cells = [over_seeds(scores, 3 if abs(row.floor) < 1 else 2) for scores in stages]
    print_row(f"`{row.arguments}`", f"{np.mean(seconds):.0f} s", *cells, row.floor)
    return stages[1].mean() >= row.floor


if __name__ == "__main__":
    measure_rows(__doc__, ROWS, measure, "Before", "1 step", "2 steps", "3 steps", "Floor")
