"""Print the table of what is learned from one imperfect episode, in docs/benchmarks.md.

    python benchmarks/imitation.py FOLDER

The runs are kept in FOLDER, and one that is already there is not trained again.
"""

from pathlib import Path

import gymnasium as gym
import numpy as np
from common import (
    SCORING_SEED,
    SEEDS,
    main,
    over_seeds,
    print_row,
    quickstudy,
    trained,
)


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
    scores = []
    for seed, file in files.items():
        own = f"{env} --seed {seed}"
        runs = {"bc": trained(folder, f"{name}-bc-{seed}", f"bc {own} --demos {file}")}
        for title, arguments in (
            ("trpo", f"trpo {own}"),
            ("trpo-init", f"trpo {own} --init {runs['bc']}"),
            ("mcpo", f"mcpo {own} --demos {file}"),
        ):
            runs[title] = trained(folder, f"{name}-{title}-{seed}", f"{arguments} --steps {steps}")
        evaluation = f"eval --episodes 16 --seed {SCORING_SEED}"
        returns = [quickstudy(evaluation, x)["curve"][0]["return"]["mean"] for x in runs.values()]
        scores.append([quickstudy("demos inspect", file)["mean_return"], *returns])
    print_row(env, *(over_seeds(each, 1) for each in zip(*scores, strict=True)))


def car(folder: Path) -> None:
    files = {seed: folder / f"driver-{seed}.npz" for seed in SEEDS}
    for seed, file in files.items():
        record_driver(file, seed)
    print_methods(folder, "car", "MountainCarContinuous-v0", files, "2e5")


if __name__ == "__main__":
    main(__doc__, [car], ("Task", "Demonstration", "bc", "trpo", "trpo --init", "mcpo"))
