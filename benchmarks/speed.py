"""Print the speed table of docs/benchmarks.md. Run nothing else meanwhile.

python benchmarks/speed.py [--peer DIR --peer-python FILE] [--only NAME ...]
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil
from common import COMMAND, REPOSITORY, print_header, print_row, quickstudy, read_metrics

_PEER_OPTIONS = (
    "--fast-batch-size 20 --hidden-sizes 64 64 --activation tanh --inner-lr 0.1 --gamma 0.99 "
    "--gae-lambda 1 --initial-std 1 --min-std 1e-6 --max-kl 0.01 --cg-steps 10 --cg-damping 1e-5 "
    "--no-normalize-observations --validate-every 1000"
)
PEER_SETTINGS = f"train maml navigation --env-arg actions=clip --meta-batch-size 20 {_PEER_OPTIONS}"
CHEETAH_SETTINGS = (
    f"train maml cheetah-dir --env-arg action_scale=10 --meta-batch-size 40 {_PEER_OPTIONS}"
)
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


def cheetah(arguments: argparse.Namespace) -> None:
    ours, peer = [], []
    for seed in range(ROUNDS):
        if arguments.peer:
            peer += peer_iteration_seconds(arguments, "halfcheetah-dir", 3)
        ours += iteration_seconds(f"{CHEETAH_SETTINGS} --seed {seed}", 4)
    compared = ("not run", "")
    if peer:
        compared = (f"pytorch-maml-rl {median(peer):.1f} s", f"{median(peer) / median(ours):.1f}×")
    print_row("MAML iteration on `cheetah-dir`", f"{median(ours):.2f} s", *compared)


def sampling(arguments: argparse.Namespace) -> None:
    from sampling_speed import steps_per_second

    for env_id, count, workers, label in (
        ("HalfCheetah-v5", 128, 2, "2 workers"),
        ("CartPole-v1", 256, None, "default workers"),
        ("CartPole-v1", 64, None, "default workers"),
    ):
        rates = steps_per_second(env_id, count, workers)
        print_row(
            f"Sampling {env_id}, {count} environments, {label}",
            f"{rates['ours']:,.0f} steps/s",
            f"Gymnasium sync {rates['sync']:,.0f}, async {rates['async']:,.0f}",
            f"{rates['ours'] / max(rates['sync'], rates['async']):.2f}×",
        )


def vector(arguments: argparse.Namespace) -> None:
    from sampling_speed import as_a_vector_env

    ours, bare = as_a_vector_env("CartPole-v1", 64)
    what = "Sampling Gymnasium's vector CartPole, 64 lanes"
    print_row(what, f"{ours:,.0f} steps/s", f"a bare loop {bare:,.0f}", f"{ours / bare:.2f}×")


def scaling(arguments: argparse.Namespace) -> None:
    times = {20: [], 200: []}
    for _ in range(ROUNDS):
        for tasks, taken in times.items():
            taken += iteration_seconds(f"{PEER_SETTINGS} --meta-batch-size {tasks}", 6)
    few, many = map(median, times.values())
    print_row("MAML iteration with 200 tasks", "", "20 tasks", f"{many / few:.1f}× the time")


def demo(arguments: argparse.Namespace) -> None:
    subprocess.run(["make", "-s", "install"], cwd=REPOSITORY, check=True)
    with tempfile.TemporaryDirectory() as folder:
        command = ["make", "-s", "demo", f"DEMO_FLAGS=--json --out {folder}/run"]
        environment = {**os.environ, "QUICKSTUDY_CACHE_DIR": folder}
        start = time.perf_counter()
        result = subprocess.run(
            command, cwd=REPOSITORY, env=environment, capture_output=True, check=True
        )
        seconds = time.perf_counter() - start
    lead = json.loads(result.stdout)["methods"][0]["versus"]["PI"]
    print_row(
        "`make demo`, no compilation cache", f"{seconds:.0f} s; {lead['mean']:.0f} above PI", "", ""
    )


def memory(arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        command = [*COMMAND, "train", "maml", "navigation", "--out", run]
        environment = {**os.environ, "QUICKSTUDY_CACHE_DIR": folder}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        sizes = []
        with psutil.Popen(command, env=environment, **quiet) as process:
            while process.poll() is None:
                sizes.append(process.memory_info().rss / 1e6)
                time.sleep(0.1)
    if process.returncode:
        raise SystemExit("`quickstudy train maml navigation` failed.")
    half = len(sizes) // 2
    peaks = f"{max(sizes[:half]):.0f} MB in the first half, {max(sizes[half:]):.0f} in the second"
    print_row("Peak memory of `train maml navigation`, no compilation cache", peaks, "", "")


BENCHMARKS = {
    each.__name__: each for each in (maml, cheetah, sampling, vector, scaling, demo, memory)
}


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
