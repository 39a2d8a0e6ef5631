"""Print the tables of what the off-policy methods learn, in docs/benchmarks.md.

    python benchmarks/off_policy.py FOLDER [--only NAME ...]

The runs are kept in FOLDER, and one that is already there is not trained again. `fetch` needs the
robotics extra, so it runs only if it is named.
"""

from pathlib import Path

from common import (
    SAMPLED,
    SCORING_SEED,
    SEEDS,
    main,
    over_seeds,
    print_row,
    quickstudy,
    read_metrics,
    trained,
)
from robots import COLUMNS, print_run

import quickstudy as qs

LEVEL = -12


def print_seeds(folder: Path, name: str, arguments: str, evaluation: str) -> None:
    runs = [trained(folder, f"{name}-{seed}", f"{arguments} --seed {seed}") for seed in SEEDS]
    results = [
        quickstudy(f"eval {SAMPLED} {evaluation} --seed {SCORING_SEED}", run) for run in runs
    ]
    firsts, lasts = ([result["curve"][stage] for result in results] for stage in (0, -1))
    ends = [read_metrics(run)[-1] for run in runs]
    print_row(
        f"`{arguments}`",
        f"{ends[0]['env_steps'] / 1e3:.0f}k, {max(end['seconds'] for end in ends):.0f} s",
        f"{results[0]['tasks']} test",
        over_seeds([each["return"]["mean"] for each in firsts], 1) if firsts != lasts else "",
        over_seeds([each["return"]["mean"] for each in lasts], 1),
        ", ".join(f"{each['success']['mean']:.2f}" for each in lasts if each["success"]),
    )


def pendulum(folder: Path) -> None:
    for name in ("sac", "td3", "ddpg"):
        arguments = f"{name} Pendulum-v1 --steps 2e4"
        print_seeds(folder, name, arguments, "--episodes 400 --num-envs 50 --deterministic")


def cartpole(folder: Path) -> None:
    print_seeds(folder, "cartpole", "dqn CartPole-v1", "--episodes 100 --num-envs 50")


def bits(folder: Path) -> None:
    for name, flags in (("her", "30 --her"), ("alone", "30"), ("50", "50 --her --steps 2e6")):
        arguments = f"dqn bit-flip --env-arg bits={flags}"
        print_seeds(folder, f"bits-{name}", arguments, "--episodes 1000 --num-envs 1000")


def navigation(folder: Path) -> None:
    print_seeds(folder, "pearl", "pearl navigation", "--tasks 400")
    needed = [maml_steps_to_level(folder, seed) for seed in SEEDS]
    cell = ", ".join(f"{steps / 1e3:.0f}k" for steps in needed)
    print_row(f"`maml navigation`, until it first scores {LEVEL}", cell, "400 test", "", "", "")


def maml_steps_to_level(folder: Path, seed: int) -> int:
    arguments = f"maml navigation --iterations 30 --keep-every 1 --seed {seed}"
    run, tasks = trained(folder, f"maml-{seed}", arguments), qs.tasks("navigation")
    for line in read_metrics(run):
        if line["return"] > 2 * LEVEL:  # earlier ones are nowhere near it
            agent = qs.load(run, checkpoint=line["iteration"])
            curve = qs.evaluate(
                agent, tasks, num_tasks=400, deterministic=False, seed=SCORING_SEED
            ).curve
            if curve[-1].returns.mean >= LEVEL:
                return line["env_steps"]
    raise SystemExit(f"MAML with seed {seed} never reached {LEVEL}.")


def velocity(folder: Path) -> None:
    for name in ("pearl", "sac"):
        print_run(folder, f"velocity-{name}", f"{name} cheetah-vel", "--tasks 192 --episodes 2")


def fetch(folder: Path) -> None:
    arguments = "sac gymnasium_robotics:FetchReach-v4 --her --steps 2e4"
    print_seeds(folder, "fetch", arguments, "--episodes 100 --deterministic")


if __name__ == "__main__":
    main(__doc__, [pendulum, cartpole, bits, navigation, velocity], COLUMNS, [fetch])
