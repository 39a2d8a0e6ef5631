"""PPO's and SAC's steps per second, against SBX's at its defaults. Run nothing else meanwhile.

python benchmarks/learner_speed.py PYTHON      # which has sbx-rl and gymnasium[mujoco]
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from common import print_header, print_row, quickstudy, read_metrics

ROUNDS = 3
SHARED = "--learning-rate 3e-4 --gamma 0.99 --no-normalize-observations --validate-every 1e9"
PPO = (
    "ppo HalfCheetah-v5 --hidden-sizes 64 64 --activation tanh --gae-lambda 0.95 --initial-std 1 "
    "--num-envs 8 --rollout-steps 2048 --minibatch-size 64 --epochs 10 --anneal-iterations 1e9 "
    "--iterations 3"
)
SAC = (
    "sac Pendulum-v1 --num-envs 1 --hidden-sizes 256 256 --batch-size 256 --updates-per-step 1 "
    "--warmup-steps 100 --target-rate 0.005 --update-every 1 --iteration-steps 200 --steps 800"
)
PEER = """
import time, sbx
from stable_baselines3.common.env_util import make_vec_env
model = sbx.{model}
assert {defaults}
model.learn({first})  # in which it compiles
start = time.perf_counter()
model.learn({steps}, reset_num_timesteps=False)
print({steps} / (time.perf_counter() - start))
"""
ROWS = {
    "PPO on HalfCheetah-v5": (
        PPO,
        PEER.format(
            model='PPO("MlpPolicy", make_vec_env("HalfCheetah-v5", 8), seed=0)',
            defaults="(model.n_steps, model.batch_size, model.n_epochs) == (2048, 64, 10)",
            first=8 * 2048,
            steps=8 * 2048,
        ),
    ),
    "SAC on Pendulum-v1": (
        SAC,
        PEER.format(
            model='SAC("MlpPolicy", "Pendulum-v1", seed=0)',
            defaults="(model.batch_size, model.learning_starts) == (256, 100)",
            first=200,
            steps=600,
        ),
    ),
}


def ours(words: str) -> float:
    """Of a whole `train` command after its first iteration, with its logging and checkpoints."""
    with tempfile.TemporaryDirectory() as run:
        quickstudy(f"train {words} {SHARED} --out", run)
        first, *_, last = read_metrics(Path(run))
    return (last["env_steps"] - first["env_steps"]) / (last["seconds"] - first["seconds"])


def theirs(program: str) -> float:
    return float(subprocess.check_output([sys.argv[1], "-c", program], text=True).split()[-1])


if __name__ == "__main__":
    print_header("What", "quickstudy", "Compared with", "Ratio")
    for what, (words, program) in ROWS.items():
        turns = [(ours(words), theirs(program)) for _ in range(ROUNDS)]
        own, peer = map(median, zip(*turns, strict=True))
        print_row(what, f"{own:,.0f} steps/s", f"SBX {peer:,.0f}", f"{own / peer:.2f}×")
