"""Print the table of what is learned from one imperfect episode, in docs/benchmarks.md.

    python benchmarks/imitation.py FOLDER [--only NAME ...]

The runs are kept in FOLDER, and one that is already there is not trained again.
"""

import subprocess
from pathlib import Path

import gymnasium as gym
import numpy as np
from common import (
    COMMAND,
    REPOSITORY,
    SAMPLED,
    SCORING_SEED,
    SEEDS,
    main,
    over_seeds,
    print_row,
    quickstudy,
    trained,
)

SPARSE_CHEETAH = "benchmarks/sparse_cheetah.py:SparseCheetah"


def record_driver(file: Path, seed: int) -> None:
    """Full force with the velocity, and against it on a random 30% of the steps."""
    env, rng, rewards = gym.make("MountainCarContinuous-v0"), np.random.default_rng(seed), []
    while not 70 <= sum(rewards) <= 82:
        observations, actions, rewards, done = (
            [env.reset(seed=int(rng.integers(2**31)))[0]],
            [],
            [],
            False,
        )
        while not done:
            sign = (1 if observations[-1][1] >= 0 else -1) * (-1 if rng.random() < 0.3 else 1)
            actions.append(np.array([sign], np.float32))
            observation, reward, terminated, truncated, _ = env.step(actions[-1])
            observations.append(observation)
            rewards.append(reward)
            done = terminated or truncated
    np.savez(file, obs=observations, actions=actions, rewards=rewards, episode=[0] * len(rewards))


def print_methods(folder: Path, name: str, env: str, files: dict[int, Path], steps: str) -> None:
    scores = {}
    for seed, file in files.items():
        own = f"{env} --seed {seed}"
        runs = {"bc": trained(folder, f"{name}-bc-{seed}", f"bc {own} --demos {file}")}
        for title, arguments in (
            ("trpo", f"trpo {own}"),
            ("trpo-init", f"trpo {own} --init {runs['bc']}"),
            ("mcpo", f"mcpo {own} --demos {file}"),
        ):
            runs[title] = trained(folder, f"{name}-{title}-{seed}", f"{arguments} --steps {steps}")
        for flag in ("", "--deterministic"):
            evaluation = f"eval {SAMPLED} --episodes 16 --seed {SCORING_SEED} {flag}"
            returns = [quickstudy(evaluation, x)["curve"][0]["return"] for x in runs.values()]
            recorded = quickstudy("demos inspect", file)["mean_return"]
            scores.setdefault(flag, []).append([recorded, *(each["mean"] for each in returns)])
    for flag, by_seed in scores.items():
        cells = (over_seeds(each, 1) for each in zip(*by_seed, strict=True))
        print_row(f"{name}, {steps} steps, {flag.strip('-') or 'sampled'}", *cells)


def car(folder: Path) -> None:
    files = {seed: folder / f"driver-{seed}.npz" for seed in range(SEEDS[0], SEEDS[0] + 5)}
    for seed, file in files.items():
        record_driver(file, seed)
    print_methods(folder, "car", "MountainCarContinuous-v0", files, "2e5")


def cheetah(folder: Path) -> None:
    files = {seed: folder / f"runner-{seed}.npz" for seed in SEEDS}
    for seed, file in files.items():
        run = trained(folder, f"runner-{seed}", f"ppo HalfCheetah-v5 --steps 1e5 --seed {seed}")
        if not file.exists():
            record = ["demos", "record", run, "--env", SPARSE_CHEETAH, "--episodes", "1"]
            subprocess.run([*COMMAND, *record, "--out", file], cwd=REPOSITORY, check=True)
    print_methods(folder, "cheetah", SPARSE_CHEETAH, files, "5e5")


if __name__ == "__main__":
    main(__doc__, [car, cheetah], ("Task", "Demonstration", "bc", "trpo", "trpo --init", "mcpo"))
