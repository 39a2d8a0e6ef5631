"""Print the PPO speed table of docs/benchmarks.md. Run nothing else meanwhile.

python benchmarks/ppo_speed.py --baselines-python FILE --rejax-python FILE [--only TEXT]
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path
from statistics import median

from common import print_header, print_row, quickstudy, read_metrics

SHARED = (
    "--hidden-sizes 64 64 --activation tanh --learning-rate 3e-4 --gamma 0.99 --gae-lambda 0.95 "
    "--no-normalize-observations --anneal-iterations 1e9 --validate-every 1e9"
)
BASELINES = "--num-envs 8 --rollout-steps 2048 --minibatch-size 64 --epochs 10 --iterations 5"
REJAX = (
    "--num-envs 64 --rollout-steps 64 --minibatch-size 256 --epochs 8 --entropy-weight 0.01 "
    "--iterations 101"
)
ROWS = (
    ("CartPole-v1", BASELINES, ("stable_baselines3",)),
    ("HalfCheetah-v5", f"{BASELINES} --initial-std 1", ("stable_baselines3", "sbx")),
    ("gymnax/CartPole-v1", REJAX, ("rejax",)),
)


def ours(env: str, settings: str) -> float:
    """Of a whole `train` command after its first iteration, with its logging and checkpoints."""
    with tempfile.TemporaryDirectory() as run:
        quickstudy(f"train ppo {env} {SHARED} {settings} --out", run)
        first, *_, last = read_metrics(Path(run))
    return (last["env_steps"] - first["env_steps"]) / (last["seconds"] - first["seconds"])


def theirs(python: str, library: str, env: str, threads: int) -> float:
    script = Path(__file__).with_name("ppo_peers.py")
    with tempfile.TemporaryDirectory() as folder:
        result = subprocess.run(
            [Path(python).absolute(), script.absolute(), library, env.removeprefix("gymnax/")],
            capture_output=True,
            text=True,
            cwd=folder,
            env={**os.environ, "OMP_NUM_THREADS": str(threads)},
        )
    if result.returncode:
        raise SystemExit(f"{library} failed:\n{result.stderr}")
    return float(result.stdout.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--baselines-python", required=True, help="has stable-baselines3, sbx-rl")
    parser.add_argument("--rejax-python", required=True, help="has rejax and gymnax 0.0.9")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="rows whose environment contains this")
    arguments = parser.parse_args()

    print_header("PPO on", "quickstudy, steps/s", "Compared with", "Ratio")
    for env, settings, libraries in (row for row in ROWS if arguments.only in row[0]):
        python = arguments.rejax_python if "rejax" in libraries else arguments.baselines_python
        own, peers = [], {}
        for _ in range(arguments.rounds):  # taking turns, so that a noisy minute hits both
            own.append(ours(env, settings))
            for library in libraries:
                # PyTorch gets the better of one thread and two. JAX ignores the setting.
                for threads in (1, 2) if library == "stable_baselines3" else (2,):
                    rate = theirs(python, library, env, threads)
                    peers.setdefault((library, threads), []).append(rate)
        best = {
            library: max(median(rates) for (name, _), rates in peers.items() if name == library)
            for library in libraries
        }
        others = ", ".join(f"{library} {rate:,.0f}" for library, rate in best.items())
        print_row(env, f"{median(own):,.0f}", others, f"{median(own) / max(best.values()):.2f}×")


if __name__ == "__main__":
    main()
