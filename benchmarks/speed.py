"""Print the speed table of docs/benchmarks.md. Run nothing else meanwhile.

python benchmarks/speed.py [--peer DIR --peer-python FILE] [--only NAME ...]
"""

import argparse
import os
import re
import subprocess
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

from common import print_header, print_row, quickstudy, read_metrics

_PEER_OPTIONS = (
    "--fast-batch-size 20 --hidden-sizes 64 64 --activation tanh --inner-lr 0.1 --gamma 0.99 "
    "--gae-lambda 1 --initial-std 1 --min-std 1e-6 --max-kl 0.01 --cg-steps 10 --cg-damping 1e-5 "
    "--no-normalize-observations --validate-every 1000"
)
PEER_SETTINGS = f"train maml navigation --env-arg actions=clip --meta-batch-size 20 {_PEER_OPTIONS}"
ROUNDS = 3


def iteration_seconds(words: str, iterations: int) -> list[float]:
    """All but the first, which compiles."""
    with tempfile.TemporaryDirectory() as folder:
        quickstudy(f"{words} --iterations {iterations} --out", folder)
        return [b["seconds"] - a["seconds"] for a, b in pairwise(read_metrics(Path(folder)))]


def peer_iteration_seconds(
    arguments: argparse.Namespace, name: str, iterations: int
) -> list[float]:
    """pytorch-maml-rl at its fastest setting on two cores, timed by its own progress bar."""
    config = (arguments.peer / f"configs/maml/{name}.yaml").read_text()
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        file.write(re.sub(r"num-batches: \d+", f"num-batches: {iterations}", config))
        file.flush()
        command = [arguments.peer_python, "train.py", "--config", file.name, "--num-workers", "2"]
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        finished = {}
        with subprocess.Popen(
            command, cwd=arguments.peer, env=environment, stderr=subprocess.PIPE
        ) as peer:
            while chunk := peer.stderr.read1():
                for count in re.findall(rb"\| (\d+)/%d" % iterations, chunk):
                    finished.setdefault(int(count), time.perf_counter())
    if peer.returncode:
        raise SystemExit(f"The peer failed. Run it by hand in {arguments.peer} to see why.")
    return [finished[count + 1] - finished[count] for count in range(1, iterations)]


def maml(arguments: argparse.Namespace) -> None:
    times = {"peer": [], "exact": [], "default": []}
    for seed in range(ROUNDS):
        if arguments.peer:
            times["peer"] += peer_iteration_seconds(arguments, "2d-navigation", 5)
        times["exact"] += iteration_seconds(
            f"{PEER_SETTINGS} --seed {seed} --curvature-fraction 1", 11
        )
        times["default"] += iteration_seconds(f"{PEER_SETTINGS} --seed {seed}", 11)
    for name, label in (("exact", "`--curvature-fraction 1`"), ("default", "default curvature")):
        ours, compared = median(times[name]), ("not run", "")
        if arguments.peer:
            peer = median(times["peer"])
            compared = (f"pytorch-maml-rl {peer:.2f} s", f"{peer / ours:.1f}×")
        print_row(f"MAML iteration on navigation, {label}", f"{ours:.3f} s", *compared)


def sampling(arguments: argparse.Namespace) -> None:
    from sampling_speed import steps_per_second

    for env_id, count, workers, label in (
        ("HalfCheetah-v5", 128, 2, "2 workers"),
        ("CartPole-v1", 64, None, "default workers"),
    ):
        rates = steps_per_second(env_id, count, workers)
        print_row(
            f"Sampling {env_id}, {count} environments, {label}",
            f"{rates['ours']:,.0f} steps/s",
            f"Gymnasium sync {rates['sync']:,.0f}, async {rates['async']:,.0f}",
            f"{rates['ours'] / max(rates['sync'], rates['async']):.2f}×",
        )


BENCHMARKS = {each.__name__: each for each in (maml, sampling)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", type=Path, help="a working checkout of pytorch-maml-rl")
    parser.add_argument("--peer-python", default="python", help="the interpreter that runs it")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    arguments = parser.parse_args()
    print_header("What", "quickstudy", "Compared with", "Ratio")
    for name in arguments.only:
        BENCHMARKS[name](arguments)


if __name__ == "__main__":
    main()
