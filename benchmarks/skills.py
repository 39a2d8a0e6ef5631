"""Print the table of skills and their manager, in docs/benchmarks.md.

    python benchmarks/skills.py FOLDER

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


def maze(folder: Path) -> None:
    scores, env = [], "maze"
    for seed in SEEDS:
        skills = trained(folder, f"rover-{seed}", f"skills rover --seed {seed}")
        own = f"{env} --seed {seed}"
        manager = trained(folder, f"manager-{seed}", f"manager {own} --skills {skills}")
        steps = sum(read_metrics(run)[-1]["env_steps"] for run in (skills, manager))
        flat = trained(folder, f"trpo-{seed}", f"trpo {own} --steps {steps}")
        evaluation = f"eval {SAMPLED} --episodes 200 --seed {SCORING_SEED}"
        scores.append(
            [quickstudy(evaluation, x)["curve"][0]["return"]["mean"] for x in (manager, flat)]
        )
    ours, flat = (over_seeds(each) for each in zip(*scores, strict=True))
    print_row(f"`manager {env}`: return", f"{steps / 1e6:.2f}M", ours, f"`trpo` {flat}")


if __name__ == "__main__":
    main(
        __doc__,
        [maze],
        ("`quickstudy train ...`", "Steps", "Score", "Compared with"),
    )
