"""Print the table of RL² and the controls in docs/benchmarks.md. Run nothing else meanwhile.

    python benchmarks/scores.py [--only TEXT ...]

It exits with status 1 if a row misses its floor.
"""

import tempfile
from typing import NamedTuple

import numpy as np
from bandit_rules import classical_scores
from common import (
    SAMPLED,
    SEEDS,
    measure_rows,
    over_seeds,
    print_row,
    quickstudy,
    timed_training,
    with_margin,
)


class Row(NamedTuple):
    arguments: str
    floor: float
    evaluation: str = "--episodes 100"
    trial: bool = False  # score the trial's total, and not the last stage
    seeds: int = 3
    pulls: int = 0


def trials(tasks: int) -> str:
    return f"--tasks {tasks} --episodes 1"


ROWS = (
    Row("rl2 bandit", 6.62, trials(200_000), trial=True, pulls=10),
    Row("rl2 bandit --trial-episodes 100", 77.5, trials(20_000), trial=True, pulls=100),
    Row("rl2 tabular", 150.2, trials(20_000), trial=True, seeds=1),
    Row("rl2 navigation", -8, "--tasks 400"),
    Row("ppo CartPole-v1", 475),
    Row("trpo CartPole-v1", 475),
    Row("a2c CartPole-v1", 475),
    Row("a2c CartPole-v1 --asynchronous", 475),
    Row("ppo HalfCheetah-v5", 1443, "--episodes 32"),
)


def measure(row: Row) -> bool:
    scores, seconds = [], []
    for seed in SEEDS[: row.seeds]:
        with tempfile.TemporaryDirectory() as run:
            seconds.append(timed_training(row.arguments, seed, run))
            result = quickstudy(f"eval {SAMPLED} {row.evaluation} --seed {seed}", run)
        scores.append(result["trial_return"] if row.trial else result["curve"][-1]["return"])

    means, digits = [score["mean"] for score in scores], 3 if row.pulls == 10 else 2
    if row.seeds > 1:
        cell = over_seeds(means, digits)
    else:
        cell = with_margin(means[0], scores[0]["high"], digits)
    classical = classical_scores(row.pulls, result["tasks"]) if row.pulls else {}
    rules = (f"{name} {with_margin(each.mean, each.high)}" for name, each in classical.items())
    print_row(f"`{row.arguments}`", f"{np.mean(seconds):.0f} s", cell, row.floor, ", ".join(rules))
    return np.mean(means) >= row.floor


if __name__ == "__main__":
    measure_rows(__doc__, ROWS, measure, "Score", "Floor", "Classical rules")
