"""Running the command as a user would, and printing Markdown tables."""

import json
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
COMMAND = [sys.executable, "-m", "quickstudy"]


def quickstudy(words: str, *paths: object, **options) -> dict:
    """Run a command with --json. `paths` follow `words`, and may hold spaces."""
    command = [*COMMAND, *words.split(), *map(str, paths), "--json"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=REPOSITORY, **options)
    if result.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr}")
    return json.loads(result.stdout)


def read_metrics(run: Path) -> list[dict]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def print_header(*columns: str) -> None:
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
