"""What the published methods learn, at their defaults or presets.

python benchmarks/scores.py FOLDER [--only TEXT ...]

The runs are kept in FOLDER, and one that is already there is not trained again.
"""

import argparse
from pathlib import Path
from statistics import median

from common import (
    SAMPLED,
    SCORING_SEED,
    SEEDS,
    over_seeds,
    print_header,
    print_row,
    quickstudy,
    read_metrics,
    trained,
)

NAVIGATION = f"{SAMPLED} --tasks 100 --episodes 2"
BITS = "dqn bit-flip --env-arg bits=30"
# What to train, and how to score it.
ROWS = {
    **{
        f"{x} navigation": f"{NAVIGATION} --stages 3"
        for x in ("maml", "meta-sgd", "promp", "reptile")
    },
    "rl2 navigation": NAVIGATION,
    "pearl navigation": NAVIGATION,
    "rl2 bandit": f"{SAMPLED} --tasks 100000 --episodes 1",
    "ppo CartPole-v1 --iterations 60": "--episodes 50",
    "sac Pendulum-v1 --steps 2e4": "--episodes 200 --num-envs 50",
    f"{BITS} --her": "--episodes 200",
    BITS: "--episodes 200",
}


def measure(folder: Path, arguments: str, evaluation: str) -> None:
    name = "-".join(arguments.split())
    runs = [trained(folder, f"{name}-{seed}", f"{arguments} --seed {seed}") for seed in SEEDS]
    results = [quickstudy(f"eval {evaluation} --seed {SCORING_SEED}", run) for run in runs]
    scores = [[stage["return"] for stage in each["curve"]] for each in results]
    if "bandit" in arguments:  # as bandits are scored: by the total of all pulls
        scores = [[each["trial_return"]] for each in results]
    stages = (over_seeds([x["mean"] for x in stage]) for stage in zip(*scores, strict=True))
    ends = [read_metrics(run)[-1] for run in runs]
    steps, seconds = (median(end[name] for end in ends) for name in ("env_steps", "seconds"))
    print_row(f"`{arguments}`", f"{steps / 1e6:.3g}M", f"{seconds:.0f} s", ", ".join(stages))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], help="rows that contain any of these")
    given = parser.parse_args()
    print_header("`quickstudy train ...`", "Steps", "Time", "Return at each stage")
    for row, how in ROWS.items():
        if any(text in row for text in given.only):
            measure(given.folder.resolve(), row, how)
