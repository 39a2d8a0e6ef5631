"""Print the table of skills and their manager, in docs/benchmarks.md.

    python benchmarks/skills.py FOLDER [--only NAME ...]

The runs are kept in FOLDER, and one that is already there is not trained again.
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

import quickstudy as qs
from quickstudy.sampling.request import run_key


def swimmer(folder: Path) -> None:
    tasks, learned, untrained = qs.tasks("Swimmer-v5", horizon=500), [], []
    for seed in SEEDS:
        run = trained(folder, f"swimmer-{seed}", f"skills Swimmer-v5 --horizon 500 --seed {seed}")
        agent = qs.load(run)
        state = agent.algorithm.init(agent.spec, run_key(seed, "init"))
        blank = qs.Agent(agent.algorithm, agent._config, agent._checkpoint._replace(state=state))
        for scores, each in ((learned, agent), (untrained, blank)):
            scores.append(
                qs.evaluate(
                    each, tasks, episodes=120, deterministic=False, seed=SCORING_SEED
                ).skills
            )
    steps = f"{read_metrics(run)[-1]['env_steps'] / 1e6:.2f}M"
    for name in ("accuracy", "distance"):
        cells = [over_seeds([getattr(x, name) for x in each]) for each in (learned, untrained)]
        print_row(
            f"`skills Swimmer-v5 --horizon 500`: {name}", steps, cells[0], f"untrained {cells[1]}"
        )


def print_manager(folder: Path, name: str, env: str) -> None:
    scores = []
    for seed in SEEDS:
        skills = trained(folder, f"rover-{seed}", f"skills rover --seed {seed}")
        own = f"{env} --seed {seed}"
        manager = trained(folder, f"manager-{name}-{seed}", f"manager {own} --skills {skills}")
        steps = sum(read_metrics(run)[-1]["env_steps"] for run in (skills, manager))
        flat = trained(folder, f"trpo-{name}-{seed}", f"trpo {own} --steps {steps}")
        evaluation = f"eval {SAMPLED} --episodes 200 --seed {SCORING_SEED}"
        scores.append(
            [quickstudy(evaluation, x)["curve"][0]["return"]["mean"] for x in (manager, flat)]
        )
    ours, flat = (over_seeds(each) for each in zip(*scores, strict=True))
    print_row(f"`manager {env}`: return", f"{steps / 1e6:.2f}M", ours, f"`trpo` {flat}")


def maze(folder: Path) -> None:
    print_manager(folder, "maze", "maze")


def gather(folder: Path) -> None:
    print_manager(folder, "gather", "gather")
    print_manager(folder, "near", "gather --env-arg nearest=2")


if __name__ == "__main__":
    main(
        __doc__,
        [swimmer, maze, gather],
        ("`quickstudy train ...`", "Steps", "Score", "Compared with"),
    )
