"""Time `report` on a run of 10,000 iterations, evaluation aside.

The run is a real one, with a tiny network and batch so that it trains in a few minutes. It is kept
in the folder for the next time.
"""

import subprocess
import sys
import time
from pathlib import Path

from common import COMMAND, main, print_row, read_metrics, trained

ITERATIONS, REPEATS = 10_000, 3
MOST_SECONDS, MOST_MEGABYTES = 10, 5
TINY = "--meta-batch-size 2 --fast-batch-size 2 --hidden-sizes 8 --horizon 10 --validation-tasks 2"


def timed_report(run: Path, *options: str) -> tuple[float, float]:
    """The slowest of a few whole commands, and the page's size in MB."""
    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        subprocess.run([*COMMAND, "report", run, *options], check=True, stdout=subprocess.DEVNULL)
        seconds.append(time.perf_counter() - start)
    return max(seconds), (run / "report.html").stat().st_size / 1e6


def long_run(folder: Path) -> None:
    run = trained(folder, "report", f"maml navigation --iterations {ITERATIONS} {TINY}")
    if len(read_metrics(run)) != ITERATIONS:
        sys.exit(f"{run} is unfinished. Resume it, or delete it.")
    (seconds, size), evaluated = timed_report(run, "--no-eval"), timed_report(run)
    print_row("`report RUN --no-eval`", f"{seconds:.1f} s", f"{size:.2f} MB")
    print_row("`report RUN`", f"{evaluated[0]:.1f} s", f"{evaluated[1]:.2f} MB")
    if seconds > MOST_SECONDS or evaluated[1] > MOST_MEGABYTES:
        sys.exit(f"Over {MOST_SECONDS} s or {MOST_MEGABYTES} MB.")


if __name__ == "__main__":
    main(__doc__, [long_run], (f"On {ITERATIONS:,} iterations", "Time", "Size"))
