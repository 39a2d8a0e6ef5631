"""Steps per second of our sampler and of Gymnasium's vector environments, with one policy."""

import time
from contextlib import ExitStack, closing
from statistics import median

import gymnasium as gym
import jax
import numpy as np

import quickstudy as qs

ROUNDS = 5
SECONDS_PER_ROUND = 1.0


def steps_per_second(env_id: str, num_envs: int, workers: int | None) -> dict[str, float]:
    """The median of each. They take turns, so that a busy spell of the machine hits them all."""
    tasks, algorithm = qs.tasks(env_id), qs.MAML()
    key = jax.random.key(0, impl="philox4x32")
    actor = algorithm.actor(algorithm.init(tasks.spec, key))
    with ExitStack() as stack:
        sampler = stack.enter_context(qs.Sampler(tasks, workers=workers))
        loops = {
            "ours": lambda: sampler.rows(actor, [{}], key, slots=num_envs, rows=100).valid.size
        }
        # One process for each environment suits few of them, so async also gets a smaller count.
        for name, mode, count in (
            ("sync", "sync", num_envs),
            ("async", "async", min(num_envs, 64)),
            ("async 8", "async", 8),
        ):
            options = {"context": "forkserver"} if mode == "async" else {}
            envs = stack.enter_context(closing(gym.make_vec(env_id, count, mode, options)))
            loops[name] = _vector_loop(envs, actor, tasks.spec, key)

        rates = {name: [] for name in loops}
        for _ in range(1 + ROUNDS):
            for name, loop in loops.items():
                steps, start = 0, time.perf_counter()
                while time.perf_counter() - start < SECONDS_PER_ROUND:
                    steps += loop()
                rates[name].append(steps / (time.perf_counter() - start))
    medians = {name: median(values[1:]) for name, values in rates.items()}
    medians["async"] = max(medians["async"], medians.pop("async 8"))
    return medians


def _vector_loop(envs, actor, spec, key):
    @jax.jit
    def policy(obs, row):
        keys = jax.random.split(jax.random.fold_in(key, row), len(obs))
        return jax.vmap(lambda o, k: actor.act(None, qs.Percept(o, 0.0, False), k))(obs, keys)

    obs, _ = envs.reset(seed=0)
    row = 0

    def loop() -> int:
        nonlocal obs, row
        kept = []
        for _ in range(100):
            row += 1
            action, _, extras = policy(obs.astype(np.float32), np.int32(row))
            action = np.asarray(action)
            obs, reward, terminated, truncated, _ = envs.step(spec.action.legal(action))
            kept.append(
                (obs, action, np.asarray(extras["log_prob"]), reward, terminated, truncated)
            )
        # Gymnasium spends the row after an episode's end on the reset, which is no step.
        ends = np.array([each[-2:] for each in kept]).any(axis=1)
        return ends.size - int(ends.sum())

    return loop
