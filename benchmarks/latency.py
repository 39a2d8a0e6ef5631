"""How long a user waits: for help, for the first iteration, and for one action.

Run it on an otherwise idle machine. It needs the onnx extra.
"""

import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
from common import COMMAND, print_header, print_row, trained

import quickstudy as qs

REPEATS, CALLS = 5, 2000
LONGEST_START_SECONDS = 300


def command_seconds(*words: object) -> float:
    start = time.perf_counter()
    subprocess.run([*COMMAND, *map(str, words)], capture_output=True, check=True)
    return time.perf_counter() - start


def first_iteration_seconds(run: Path) -> float:
    """From the start of the process to its first line of metrics."""
    start, metrics = time.perf_counter(), run / "metrics.jsonl"
    command = [*COMMAND, "train", "maml", "navigation", "--out", str(run)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        while not (metrics.exists() and metrics.stat().st_size):
            if process.poll() is not None or time.perf_counter() - start > LONGEST_START_SECONDS:
                process.kill()
                sys.exit(f"No iteration finished:\n{process.communicate()[1].decode()}")
            time.sleep(0.01)
        seconds = time.perf_counter() - start
        process.terminate()
        process.communicate()
    return seconds


def call_microseconds(call: Callable[[], object]) -> list[float]:
    call()
    return [1e6 * each / CALLS for each in timeit.repeat(call, number=CALLS, repeat=REPEATS)]


def action_rows(folder: Path) -> list[tuple]:
    run = trained(folder, "policy", "maml navigation --hidden-sizes 64 64 --iterations 1")
    observation, rows = np.array([0.1, -0.2], np.float32), []
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for kind, flags in (("likeliest", []), ("sampled", ["--sample"])):
        file, controller = folder / f"{kind}.onnx", qs.load(run).controller(not flags)
        command_seconds("export", run, file, *flags)
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        feed = {"observation": observation} | ({"noise": np.full(2, 0.5, "f4")} if flags else {})
        acting = call_microseconds(lambda own=controller: own.act(observation))
        running = call_microseconds(lambda own=session, feed=feed: own.run(None, feed))
        rows.append((f"`controller.act`, 2×64 policy, {kind} action", acting, "µs", 200, 30))
        rows.append(("The same, exported, in ONNX Runtime", running, "µs", None, None))
    return rows


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        helps = [command_seconds("--help") for _ in range(1 + REPEATS)][1:]
        # The first start fills the cache of compiled programs.
        starts = [first_iteration_seconds(folder / str(n)) for n in range(1 + REPEATS)][1:]
        rows = [
            ("`quickstudy --help`", helps, "s", 1, 0.3),
            ("Second start of `train maml navigation`, to its first iteration", starts, "s", 6, 3),
            *action_rows(folder),
        ]
    print_header("What", f"Median of {REPEATS}", "Range", "Must", "Aim")
    for what, times, unit, *limits in rows:
        spread = f"{min(times):.3g} to {max(times):.3g}"
        limits = (f"{limit} {unit}" if limit else "" for limit in limits)
        print_row(what, f"{statistics.median(times):.3g} {unit}", spread, *limits)
    slow = [what for what, times, _, must, _ in rows if must and statistics.median(times) > must]
    if slow:
        sys.exit(f"Too slow: {'; '.join(slow)}")


if __name__ == "__main__":
    main()
