"""Steps per second of our sampler and of Gymnasium's vector environments, with one policy."""

import time
from contextlib import closing
from statistics import median

import gymnasium as gym
import jax
import numpy as np

import quickstudy as qs

ROUNDS = 9
SECONDS_PER_ROUND = 1.0


def steps_per_second(env_id: str, num_envs: int, workers: int | None) -> dict[str, float]:
    tasks, algorithm = qs.tasks(env_id), qs.MAML()
    key = jax.random.key(0, impl="philox4x32")
    actor = algorithm.actor(algorithm.init(tasks.spec, key))
    with (
        qs.Sampler(tasks, workers=workers) as sampler,
        closing(gym.make_vec(env_id, num_envs, "sync")) as envs,
    ):
        ours, sync = median_rates(
            lambda: sampler.rows(actor, [{}], key, slots=num_envs, rows=100).valid.size,
            vector_loop(envs, actor, tasks.spec, key),
        )
    # Async has a process for each environment, so it is tried with fewer. It is far behind, and is
    # timed apart so that those processes are not around while the close pair is compared.
    asynchronous = []
    for count in (8, 32):
        with closing(gym.make_vec(env_id, count, "async", {"context": "forkserver"})) as envs:
            asynchronous += median_rates(vector_loop(envs, actor, tasks.spec, key), rounds=3)
    return {"ours": ours, "sync": sync, "async": max(asynchronous)}


def median_rates(*loops, rounds: int = ROUNDS) -> list[float]:
    """They take turns, so that a busy spell of the machine hits them all. The first warms up."""
    rates = [[] for _ in loops]
    for _ in range(1 + rounds):
        for loop, measured in zip(loops, rates, strict=True):
            steps, start = 0, time.perf_counter()
            while time.perf_counter() - start < SECONDS_PER_ROUND:
                steps += loop()
            measured.append(steps / (time.perf_counter() - start))
    return [median(measured[1:]) for measured in rates]


def vector_loop(envs, actor, spec, key, rows: int = 100):
    @jax.jit
    def policy(obs, row):
        keys = jax.random.split(jax.random.fold_in(key, row), len(obs))
        return jax.vmap(lambda o, k: actor.act(None, qs.Percept(o, 0.0, False), k))(obs, keys)

    obs, _ = envs.reset(seed=0)
    row = 0

    def loop() -> int:
        nonlocal obs, row
        kept = []
        for _ in range(rows):
            row += 1
            action, _, extras = policy(obs.astype(np.float32), np.int32(row))
            action = np.asarray(action)
            obs, reward, terminated, truncated, _ = envs.step(spec.action.legal(action))
            kept.append(
                (obs, action, np.asarray(extras["log_prob"]), reward, terminated, truncated)
            )
        # By default Gymnasium spends the row after an episode's end on the reset, which is no step.
        ends = np.array([each[-2:] for each in kept]).any(axis=1)
        skips = envs.metadata["autoreset_mode"] == gym.vector.AutoresetMode.NEXT_STEP
        return ends.size - skips * int(ends.sum())

    return loop
