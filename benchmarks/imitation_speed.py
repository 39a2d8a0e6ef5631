"""Print the speed of MCPO and of the CSV reader for docs/benchmarks.md. It needs pandas.

python benchmarks/imitation_speed.py      # run nothing else meanwhile
"""

import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
from common import print_header, print_row

import quickstudy as qs

ROUNDS = 3


def iteration_seconds(algorithm, tasks, **inputs) -> float:
    lines = []
    qs.train(algorithm, tasks, iterations=30, validate_every=10**9, callback=lines.append, **inputs)
    spans = np.diff([line["seconds"] for line in lines])
    return median(x for x, line in zip(spans, lines[1:], strict=True) if line.get("case") != 2)


def print_iteration(env: str) -> None:
    """With more demonstrated steps than MCPO uses, and a constraint that stays active."""
    tasks, rng = qs.tasks(env), np.random.default_rng(0)
    obs = rng.standard_normal((10_000, tasks.spec.observation.size))
    demos = [qs.Episode(obs, tasks.spec.action.legal(np.tanh(obs[:, : tasks.spec.action.size])))]
    rounds = [
        (iteration_seconds(qs.MCPO(), tasks, demos=demos), iteration_seconds(qs.TRPO(), tasks))
        for _ in range(ROUNDS)
    ]
    ours, theirs = map(median, zip(*rounds, strict=True))
    cells = (f"{1e3 * ours:.0f} ms", f"TRPO {1e3 * theirs:.0f} ms", f"{ours / theirs:.2f}×")
    print_row(f"An MCPO iteration on {env}", *cells)


def reading_seconds(rows: int) -> tuple[float, float]:
    names = [*(f"obs_{i}" for i in range(17)), *(f"action_{i}" for i in range(6)), "reward"]
    values = np.random.default_rng(0).standard_normal((rows, len(names)), np.float32)
    table = pd.DataFrame(values, columns=names).assign(episode=np.arange(rows) // 1000)

    def seconds(read) -> float:
        start = time.perf_counter()
        read(file)
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(file := Path(folder, "steps.csv"), index=False)
        rounds = [(seconds(qs.read_episodes), seconds(pd.read_csv)) for _ in range(ROUNDS)]
    return tuple(map(median, zip(*rounds, strict=True)))


def main() -> None:
    print_header("What", "quickstudy", "Compared with", "Ratio")
    (small, _), (ours, theirs) = reading_seconds(100_000), reading_seconds(1_000_000)
    title = "Reading a CSV of a million steps and 25 columns"
    print_row(title, f"{ours:.2f} s", f"pandas {theirs:.2f} s", f"{ours / theirs:.2f}×")
    print_row("The same", f"{ours:.2f} s", f"a tenth of it {small:.2f} s", f"{ours / small:.1f}×")
    for env in ("MountainCarContinuous-v0", "navigation"):
        print_iteration(env)


if __name__ == "__main__":
    main()
