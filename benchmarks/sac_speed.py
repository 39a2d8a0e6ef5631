"""Print SAC's speed and memory for docs/benchmarks.md. Run nothing else meanwhile.

python benchmarks/sac_speed.py --baselines-python FILE      # has stable-baselines3 and sbx-rl
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
from common import COMMAND, print_header, print_row, quickstudy, read_metrics

# The peers' defaults.
SETTINGS = (
    "--num-envs 1 --hidden-sizes 256 256 --batch-size 256 --updates-per-step 1 --warmup-steps 100 "
    "--learning-rate 3e-4 --gamma 0.99 --target-rate 0.005 "
    "--no-normalize-observations --validate-every 1e9"
)
PEER = """
import importlib, sys, time
every, steps = map(int, sys.argv[2:])
model = importlib.import_module(sys.argv[1]).SAC(
    "MlpPolicy", "Pendulum-v1", train_freq=every, gradient_steps=every, seed=0
)
assert (model.batch_size, model.learning_starts) == (256, 100)
model.learn(200)  # in which SBX compiles
start = time.perf_counter()
model.learn(steps, reset_num_timesteps=False)
print(steps / (time.perf_counter() - start))
"""
PEERS = (("sbx", 2), ("stable_baselines3", 1), ("stable_baselines3", 2))  # with PyTorch's threads
STEPS, ROUNDS = 1000, 5

CAMERA = """
import gymnasium as gym, numpy as np
class Camera(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (84, 84, 4), np.uint8)
    action_space, max_episode_steps = gym.spaces.Discrete(2), 100
    def reset(self, *, seed=None, options=None):
        return np.ones((84, 84, 4), np.uint8), {}
    def step(self, action):
        return np.ones((84, 84, 4), np.uint8), float(action), False, False, {}
"""


def ours(every: int) -> float:
    """Of a whole `train` command once it has compiled, with its logging and checkpoints."""
    sizes = f"--update-every {every} --iteration-steps 200 --steps {200 + STEPS}"
    with tempfile.TemporaryDirectory() as run:
        quickstudy(f"train sac Pendulum-v1 {SETTINGS} {sizes} --out", run)
        first, *_, last = read_metrics(Path(run))
    return (last["env_steps"] - first["env_steps"]) / (last["seconds"] - first["seconds"])


def theirs(python: str, library: str, threads: int, every: int) -> float:
    command = [python, "-c", PEER, library, str(every), str(STEPS)]
    environment = {**os.environ, "OMP_NUM_THREADS": str(threads)}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    if result.returncode:
        raise SystemExit(f"{library} failed:\n{result.stderr}")
    return float(result.stdout.split()[-1])


def print_speed(python: str, every: int) -> None:
    """The fastest peer is found first. It then takes turns with us, as a machine's pace drifts."""
    rates = {peer: theirs(python, *peer, every) for peer in PEERS}
    fastest = max(rates, key=rates.get)
    rounds = [(ours(every), theirs(python, *fastest, every)) for _ in range(ROUNDS)]
    own, rates[fastest] = map(median, zip(*rounds, strict=True))
    best = {name: max(x for (n, _), x in rates.items() if n == name) for name, _ in PEERS}
    others = ", ".join(f"{name} {rate:.0f}" for name, rate in best.items())
    ratios = [first / second for first, second in rounds]
    ratio = f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
    print_row(f"SAC, `--update-every {every}`", f"{own:.0f} steps/s", others, ratio)


def print_memory() -> None:
    """Of a run whose buffer of images fills and wraps."""
    capacity, sizes = 20_000, []
    options = f"--buffer-size {capacity} --steps 25000 --updates-per-step 0.001 --workers 0"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "camera.py").write_text(CAMERA)
        command = [*COMMAND, "train", "dqn", "camera.py:Camera", *options.split()]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with psutil.Popen(command, cwd=folder, **quiet) as process:
            while process.poll() is None:
                sizes.append(process.memory_info().rss / 1e9)
                time.sleep(0.02)
    if process.returncode:
        raise SystemExit("The run on images failed.")
    buffer = f"the buffer {capacity * 2 * 84 * 84 * 4 / 1e9:.2f} GB"
    print_row("Peak memory of `dqn` on 84×84×4 images", f"{max(sizes):.2f} GB", buffer, "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--baselines-python", required=True)
    python = parser.parse_args().baselines_python
    print_header("What", "quickstudy", "Compared with", "Ratio")
    for every in (1, 40):
        print_speed(python, every)
    print_memory()


if __name__ == "__main__":
    main()
