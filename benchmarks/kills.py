"""Kill runs at random moments while they save at every iteration, and resume each.

python benchmarks/kills.py
"""

import random
import subprocess
import tempfile
import time
from pathlib import Path

from common import COMMAND, print_header, print_row, quickstudy, read_metrics

SMALL = "navigation --horizon 10 --hidden-sizes 16 --keep-every 1 --minutes 30"
RUNS = (
    f"maml {SMALL} --meta-batch-size 4 --fast-batch-size 4",
    f"sac {SMALL} --iteration-steps 40 --warmup-steps 40 --batch-size 8 --buffer-size 400",
)
KILLS_EACH, EARLY_SHARE = 25, 0.2


def kill_once(words: list[str], run: Path, rng: random.Random) -> None:
    """Mostly once it has finished an iteration of its own, or else all would fall in start-up."""
    early = rng.random() < EARLY_SHARE and (run / "config.json").exists()
    enough = 0 if early else logged_iterations(run) + 2
    with subprocess.Popen([*COMMAND, *words], stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and logged_iterations(run) < enough:
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 5 if early else 1))
        if process.poll() is not None:
            raise SystemExit(f"{' '.join(words)} ended by itself:\n{process.stderr.read()}")
        process.kill()


def logged_iterations(run: Path) -> int:
    metrics = run / "metrics.jsonl"
    return metrics.read_text().count("\n") if metrics.exists() else 0


def survive(arguments: str, rng: random.Random) -> int:
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        kill_once(["train", *arguments.split(), "--out", str(run)], run, rng)
        for _ in range(KILLS_EACH - 1):
            kill_once(["resume", str(run)], run, rng)
        total = logged_iterations(run) + 2
        quickstudy(f"resume --iterations {total}", run)
        if [line["iteration"] for line in read_metrics(run)] != list(range(1, total + 1)):
            raise SystemExit(f"The metrics of {arguments} have gaps or repeats.")
    return total


if __name__ == "__main__":
    print_header("Run", "Kills, each of which resumed", "Iterations")
    for seed, arguments in enumerate(RUNS):
        print_row(f"`{arguments.split()[0]}`", KILLS_EACH, survive(arguments, random.Random(seed)))
