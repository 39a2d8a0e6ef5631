"""Print the learning table of docs/benchmarks.md. Run nothing else meanwhile.

    python benchmarks/learning.py [--only TEXT ...]

It exits with status 1 if a row misses its floor.
"""

import argparse
import sys
import tempfile
import time
from typing import NamedTuple

import numpy as np
from common import print_header, print_row, quickstudy

from quickstudy.runs.results import Estimate

SEEDS = (0, 1, 2)
TEST_TASKS = 400
STAGES = 3


class Row(NamedTuple):
    arguments: str
    floor: float  # of the mean return after one step


ROWS = (
    Row("maml navigation", -11.68),
    Row("maml navigation --curvature-fraction 1", -11.68),
    Row("maml navigation --env-arg actions=clip", -15),
    Row("meta-sgd navigation", -15),
    Row("reptile navigation", -35),  # standing still scores -38.3
    Row("maml bandit", 0.6),  # chance scores 0.5
    Row("maml tabular", 15),  # chance scores 10
    Row("maml examples/crane.py:Crane --vary payload=uniform(1,5) --iterations 30", -9),
)


def measure(row: Row) -> bool:
    curves, seconds = [], []
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as run:
            start = time.perf_counter()
            quickstudy(f"train {row.arguments} --seed {seed} --out", run)
            seconds.append(time.perf_counter() - start)
            result = quickstudy(f"eval --tasks {TEST_TASKS} --stages {STAGES} --seed {seed}", run)
        if not result["held_out"]:
            sys.exit(f"The test tasks of {row.arguments} were seen in training.")
        curves.append([stage["return"]["mean"] for stage in result["curve"]])

    stages = [Estimate.of(scores[:, None]) for scores in np.transpose(curves)]
    digits = 3 if abs(row.floor) < 1 else 2
    cells = [f"{s.mean:.{digits}f} ± {s.high - s.mean:.{digits}f}" for s in stages]
    print_row(f"`{row.arguments}`", f"{np.mean(seconds):.0f} s", *cells, row.floor)
    return stages[1].mean >= row.floor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=[""], help="rows that contain any of these")
    only = parser.parse_args().only
    print_header(
        "`quickstudy train ...`", "Time", "Before", "1 step", "2 steps", "3 steps", "Floor"
    )
    rows = [row for row in ROWS if any(text in row.arguments for text in only)]
    if missed := [row.arguments for row in rows if not measure(row)]:
        sys.exit(f"Below the floor: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
