"""Print the seconds to a return, in docs/benchmarks.md. Run nothing else meanwhile.

python benchmarks/races.py --peers-python FILE   # has sbx-rl and rltools[mkl]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from common import (
    SEEDS,
    print_header,
    print_row,
)

LIBRARIES = ("quickstudy", "sbx", "rltools")


def racer(plant: str, python: str, library: str, cache: str, *numbers: object) -> tuple[str, float]:
    """What it printed last, and the seconds of the whole process."""
    settings = {
        "JAX_COMPILATION_CACHE_DIR": cache,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    settings |= {"OMP_NUM_THREADS": "1"}  # the faster for PyTorch and for MKL, at these sizes
    command = [sys.executable if library == "quickstudy" else python]
    command += [Path(__file__).with_name(f"{plant}_racers.py"), library]
    start = time.perf_counter()
    result = subprocess.run(
        [*command, *map(str, numbers)], capture_output=True, text=True, env=os.environ | settings
    )
    if result.returncode:
        sys.exit(f"{library} failed:\n{result.stderr}")
    return result.stdout.splitlines()[-1], time.perf_counter() - start


def pendulum(arguments: argparse.Namespace) -> None:
    """A first run finds the steps that a seed needs, and compiles. A second is timed over those."""
    found = {library: [] for library in LIBRARIES}
    with tempfile.TemporaryDirectory() as cache:
        for seed in SEEDS:
            for library, own in found.items():
                if not (
                    steps := racer("pendulum", arguments.peers_python, library, cache, seed)[0]
                ):
                    sys.exit(f"{library} never got there with seed {seed}.")
                own.append(
                    (
                        int(steps),
                        racer("pendulum", arguments.peers_python, library, cache, seed, steps)[1],
                    )
                )
    _print_times("Pendulum-v1 to -200", found)


def oven(arguments: argparse.Namespace) -> None:
    """As `pendulum`. Ours is also timed with an empty cache, against the peers' compiled starts."""
    found = {name: [] for name in ("quickstudy", "quickstudy, cold", "rltools", "sbx")}
    run = partial(racer, "oven", arguments.peers_python)
    with tempfile.TemporaryDirectory() as cache:
        for seed in SEEDS:
            for library in ("quickstudy", *arguments.oven_peers):
                steps = run(library, cache, seed)[0]
                # A peer that never gets there is timed over all of its steps, which flatters it.
                seconds = run(library, cache, seed, steps or 100_000)[1]
                found[library].append((int(steps or 100_000), seconds))
            steps = found["quickstudy"][-1][0]
            cold = run("quickstudy", f"{cache}/cold-{seed}", seed, steps)[1]
            found["quickstudy, cold"].append((steps, cold))
    _print_times("The oven to -330", {name: own for name, own in found.items() if own})


def _print_times(race: str, found: dict) -> None:
    ours = median(seconds for _, seconds in found["quickstudy"])
    for library, own in found.items():
        steps, seconds = zip(*own, strict=True)
        times = f"{median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"
        cells = f"{median(steps):,}", times, f"{median(seconds) / ours:.1f}×"
        print_row(f"{race}, {library}", *cells)


if __name__ == "__main__":
    races = {each.__name__: each for each in (pendulum, oven)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peers-python", default="python")
    parser.add_argument("--oven-peers", nargs="+", default=["rltools", "sbx"])
    parser.add_argument("--only", nargs="+", choices=races, default=list(races))
    parsed = parser.parse_args()
    print_header("What", "Steps", "Time", "Over ours")
    for chosen in parsed.only:
        races[chosen](parsed)
