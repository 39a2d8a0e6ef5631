"""Time a peer's PPO, and print its steps per second. ppo_speed.py runs this in the peer's Python.

python ppo_peers.py stable_baselines3|sbx|rejax ENV
"""

import importlib
import sys
import time
from statistics import median

ENVS = 8
TIMED_ITERATIONS = 2
REJAX_STEPS = 100 * 64 * 64


def baselines(library: str, env: str) -> float:
    """At its default settings. The first iteration, in which SBX compiles, is left out."""
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env

    starts = []

    class Clock(BaseCallback):
        def _on_rollout_start(self) -> None:
            starts.append(time.perf_counter())

        def _on_step(self) -> bool:
            return len(starts) < TIMED_ITERATIONS + 2

    model = importlib.import_module(library).PPO("MlpPolicy", make_vec_env(env, ENVS), seed=0)
    assert (model.n_steps, model.batch_size, model.n_epochs) == (2048, 64, 10)
    model.learn(10**9, Clock())
    return TIMED_ITERATIONS * ENVS * model.n_steps / (starts[-1] - starts[1])


def rejax(env: str) -> float:
    """At its default settings, with tanh layers, no evaluation, and compiled beforehand."""
    import jax
    from rejax import PPO

    algorithm = PPO.create(
        env=env,
        total_timesteps=REJAX_STEPS,
        eval_freq=REJAX_STEPS,
        agent_kwargs={"activation": "tanh"},
    ).replace(eval_callback=lambda *_: 0)
    sizes = (
        algorithm.num_envs,
        algorithm.num_steps,
        algorithm.num_minibatches,
        algorithm.num_epochs,
    )
    assert sizes == (64, 64, 16, 8)
    train = jax.jit(algorithm.train).lower(jax.random.PRNGKey(0)).compile()
    seconds = []
    for seed in range(2):
        start = time.perf_counter()
        jax.block_until_ready(train(jax.random.PRNGKey(seed)))
        seconds.append(time.perf_counter() - start)
    return REJAX_STEPS / median(seconds)


if __name__ == "__main__":
    library, env = sys.argv[1:]
    print(rejax(env) if library == "rejax" else baselines(library, env))
