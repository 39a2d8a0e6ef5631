"""Running the command as a user would, and printing Markdown tables."""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from quickstudy.core.intervals import Estimate

REPOSITORY = Path(__file__).resolve().parents[1]
COMMAND = [sys.executable, "-m", "quickstudy"]
# A score from a seed that a preset was tuned on flatters it. Never tune on these.
SEEDS = (11, 12, 13)
# Not the seed of the evaluation that closes a training, which is what tuning looked at.
SCORING_SEED = 100
SAMPLED = "--no-deterministic"  # as the papers score their policies
CRANE = "examples/crane.py:Crane --vary payload=uniform(1,5)"


def quickstudy(words: str, *paths: object, **options) -> dict:
    """Run a command with --json. `paths` follow `words`, and may hold spaces."""
    command = [*COMMAND, *words.split(), *map(str, paths), "--json"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=REPOSITORY, **options)
    if result.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr}")
    return json.loads(result.stdout)


def trained(folder: Path, name: str, arguments: str) -> Path:
    if not (folder / name).exists():
        quickstudy(f"train {arguments} --out", folder / name)
    return folder / name


def read_metrics(run: Path) -> list[dict]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def print_header(*columns: str) -> None:
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def timed_training(arguments: str, seed: int, run: str) -> float:
    """Seconds of the whole `train` command."""
    start = time.perf_counter()
    quickstudy(f"train {arguments} --seed {seed} --out", run)
    return time.perf_counter() - start


def with_margin(mean: float, high: float, digits: int = 2) -> str:
    return f"{mean:.{digits}f} ± {high - mean:.{digits}f}"


def over_seeds(scores: Sequence[float], digits: int = 2) -> str:
    estimate = Estimate.of(np.array(scores)[:, None])
    return with_margin(estimate.mean, estimate.high, digits)


def measure_rows(description: str, rows: Sequence, measure: Callable, *columns: str) -> None:
    """Print a table of the rows that `--only` picks. `measure` says whether one met its floor."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=[""], help="rows that contain any of these")
    only = parser.parse_args().only
    print_header("`quickstudy train ...`", "Time", *columns)
    rows = [row for row in rows if any(text in row.arguments for text in only)]
    if missed := [row.arguments for row in rows if not measure(row)]:
        sys.exit(f"Below the floor: {'; '.join(missed)}")


def main(
    description: str,
    functions: list,
    columns: Sequence[str],
    extras: Sequence = (),
    takes_seeds: bool = False,
) -> None:
    """Each function prints rows from the runs in a folder. `extras` run only if they are named."""
    rows = {each.__name__: each for each in (*functions, *extras)}
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=rows, default=list(rows)[: len(functions)])
    if takes_seeds:
        parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print_header(*columns)
    for name in arguments.only:
        rows[name](arguments.folder.resolve(), *([arguments.seeds] if takes_seeds else []))
