"""Running the command as a user would, and printing Markdown tables."""

import argparse
import json
import subprocess
import sys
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


def over_seeds(scores: Sequence[float], digits: int = 2) -> str:
    estimate = Estimate.of(np.array(scores)[:, None])
    return f"{estimate.mean:.{digits}f} ± {estimate.high - estimate.mean:.{digits}f}"


def measure_rows(description: str, rows: Sequence, measure: Callable, *columns: str) -> None:
    """Print a table of the rows that `--only` picks. `measure` says whether one met its floor."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=[""], help="rows that contain any of these")
    only = parser.parse_args().only
    print_header("`quickstudy train ...`", "Time", *columns)
    rows = [row for row in rows if any(text in row.arguments for text in only)]
    if missed := [row.arguments for row in rows if not measure(row)]:
        sys.exit(f"Below the floor: {'; '.join(missed)}")


def main(description: str, functions: list, columns: Sequence[str]) -> None:
    """Each function prints rows from the runs in a folder."""
    rows = {each.__name__: each for each in functions}
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=rows, default=list(rows))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print_header(*columns)
    for name in arguments.only:
        rows[name](arguments.folder.resolve())
