"""Print the tables of what is learned on MuJoCo and Meta-World, in docs/benchmarks.md.

    python benchmarks/robots.py FOLDER [--only NAME ...]

The runs are kept in FOLDER, and one that is already there is not trained again. `reach` needs
Meta-World's environment, so it runs only if it is named.
"""

from pathlib import Path

import jax
import numpy as np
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
    with_margin,
)

import quickstudy as qs
from quickstudy.runs.agent import Agent

COLUMNS = ("`quickstudy train ...`", "Training", "Tasks", "Before", "After", "Success")
DYNAMICS = " ".join(
    f"--vary {factor}=loguniform(0.5,2)" for factor in ("mass", "damping", "friction", "gravity")
)


def cell(estimate: dict, digits: int = 1) -> str:
    return with_margin(estimate["mean"], estimate["high"], digits)


def one_run(folder: Path, name: str, arguments: str) -> Path:
    return trained(folder, f"{name}-{SEEDS[0]}", f"{arguments} --seed {SEEDS[0]}")


def print_run(folder: Path, name: str, arguments: str, evaluation: str, label: str = "") -> None:
    run = one_run(folder, name, arguments)
    result = quickstudy(f"eval {SAMPLED} {evaluation} --seed {SCORING_SEED}", run)
    before, after, last = result["curve"][0], result["curve"][-1], read_metrics(run)[-1]
    success = ""
    if scores := result["metaworld"]:
        success = f"{cell(after['success'], 2)} ({scores['first_to_finish_success']:.2f})"
    print_row(
        f"`{label or arguments}`",
        f"{last['env_steps'] / 1e6:.1f}M, {last['seconds'] / 60:.0f} min",
        f"{result['tasks']} {result['split']}",
        cell(before["return"]) if after is not before else "",
        cell(after["return"]),
        success,
    )


def ran_the_right_way(run: Path, trials: int = 200) -> float:
    """A trial draws a direction, adapts by one step, and plays one episode."""
    agent, right = qs.load(run), []
    with qs.Sampler(qs.tasks("cheetah-dir")) as sampler:
        for key in jax.random.split(jax.random.key(SCORING_SEED), trials // 10):
            task_key, adapt_key, play_key = jax.random.split(key, 3)
            tasks = sampler.draw(10, task_key, "test")
            state = agent.algorithm.adapt(agent.state, sampler, tasks, adapt_key)
            rollout = sampler.episodes(agent.algorithm.actor(state), tasks, play_key, slots=1)
            metres = rollout.final_obs[:, 0, -1, -3] - rollout.obs[:, 0, 0, -3]
            right += list(metres * [task["direction"] for task in tasks] > 1)
    return float(np.mean(right))


def direction(folder: Path) -> None:
    runs = [trained(folder, f"direction-{s}", f"maml cheetah-dir --seed {s}") for s in SEEDS]
    curves = [
        quickstudy(f"eval {SAMPLED} --tasks 40 --seed {SCORING_SEED}", run)["curve"] for run in runs
    ]
    lasts = [read_metrics(run)[-1] for run in runs]
    print_row(
        "`maml cheetah-dir`",
        f"{lasts[0]['env_steps'] / 1e6:.1f}M, {max(x['seconds'] for x in lasts) / 60:.0f} min",
        "40 test",
        *(over_seeds([curve[stage]["return"]["mean"] for curve in curves], 1) for stage in (0, 1)),
        ", ".join(f"{ran_the_right_way(run):.3f}" for run in runs),
    )


def velocity(folder: Path) -> None:
    for name, method in (("rl2", "rl2"), ("ppo", "ppo"), ("oracle", "ppo --reveal-task")):
        algorithm, *flags = method.split()
        arguments = " ".join([algorithm, "cheetah-vel", *flags])
        print_run(folder, f"velocity-{name}", arguments, "--tasks 192 --episodes 2")


def ant(folder: Path) -> None:
    print_run(folder, "ant", "maml ant-dir", "--tasks 40 --episodes 5")


def reacher(folder: Path) -> None:
    for split in ("test", "ood"):
        print_run(folder, "reacher", "tesp reacher-2", f"--split {split} --episodes 4")


def dynamics(folder: Path) -> None:
    label = "maml cheetah --vary ..."
    print_run(folder, "dynamics", f"maml cheetah {DYNAMICS}", "--tasks 300 --episodes 5", label)


def reach(folder: Path) -> None:
    env = "metaworld/ML1/reach-v3"
    for name in ("rl2", "ppo"):
        print_run(folder, f"reach-{name}", f"{name} {env}", "")
    agent = qs.load(one_run(folder, "reach-rl2", f"rl2 {env}"))
    first = agent._checkpoint._replace(state=agent.algorithm.init(agent.spec, jax.random.key(0)))
    untrained = Agent(agent.algorithm, agent._config, first)
    result = qs.evaluate(
        untrained, qs.tasks(env), stages=0, deterministic=False, seed=SCORING_SEED
    ).to_dict()
    (stage,) = result["curve"]
    success = f"{cell(stage['success'], 2)} ({result['metaworld']['first_to_finish_success']:.2f})"
    print_row("Untrained", "", f"{result['tasks']} test", "", cell(stage["return"]), success)


if __name__ == "__main__":
    main(__doc__, [direction, velocity, ant, reacher, dynamics], COLUMNS, [reach])
