"""Print the MuJoCo table of docs/benchmarks.md. Run nothing else meanwhile.

python benchmarks/mujoco_speed.py      # EnvPool's row needs `pip install envpool`
"""

import importlib.util
import time
from statistics import median

import jax
import mujoco.batch
import numpy as np
from common import print_header, print_row

import quickstudy as qs
from quickstudy.core.machine import usable_cores
from quickstudy.learning.actors import PolicyActor

TASKS, SLOTS, ROUNDS = 40, 20, 15


def per_task_policies(spec: qs.Spec):
    states = [qs.MAML().init(spec, jax.random.key(task)) for task in range(TASKS)]
    policies = jax.tree.map(lambda *x: np.stack(x), *(state.policy for state in states))
    return policies, states[0].normalizer


def bare_seconds(model, rollout: qs.Rollout) -> float:
    """The engine alone, from the same starts and with the same actions."""
    starts = rollout.obs[:, :, 0].reshape(TASKS * SLOTS, -1)
    actions = np.moveaxis(rollout.action.clip(-1, 1), 2, 0).reshape(-1, len(starts), model.nu)
    batch = mujoco.batch.Batch(model, len(starts), usable_cores())
    batch.qpos[:, 1:], batch.qvel[:] = starts[:, :8], starts[:, 8:17]
    control, actions = batch.ctrl, actions.astype(float)
    start = time.perf_counter()
    for action in actions:
        control[:] = action
        batch.step(nstep=5)
    return time.perf_counter() - start


def envpool_timer(policies, rows: int):
    import envpool

    envs = envpool.make_gymnasium(
        "HalfCheetah-v4", num_envs=TASKS * SLOTS, num_threads=usable_cores()
    )

    @jax.jit
    def act(obs, key):
        obs = jax.numpy.pad(obs, ((0, 0), (0, 3))).reshape(TASKS, SLOTS, -1)  # ours has 20 values
        mean, log_std = jax.vmap(lambda policy, x: jax.vmap(policy)(x))(policies, obs)
        key, noise_key = jax.random.split(key)
        action = mean + jax.numpy.exp(log_std) * jax.random.normal(noise_key, mean.shape)
        return action.clip(-1, 1).reshape(TASKS * SLOTS, -1), key

    def seconds() -> float:
        key, start = jax.random.key(0), time.perf_counter()
        obs, _ = envs.reset()
        for _ in range(rows):
            action, key = act(obs.astype(np.float32), key)
            obs, *_ = envs.step(np.asarray(action, float))
        return time.perf_counter() - start

    return seconds


def main() -> None:
    family = qs.tasks("cheetah-dir")
    policies, normalizer = per_task_policies(family.spec)
    actor, times = PolicyActor(qs.PerTask(policies), normalizer), {}
    has_envpool = importlib.util.find_spec("envpool") is not None
    envpool = envpool_timer(policies, family.spec.horizon) if has_envpool else None
    with qs.Sampler(family) as sampler:
        for key in jax.random.split(jax.random.key(0), 1 + ROUNDS):
            tasks, start = sampler.draw(TASKS, key), time.perf_counter()
            rollout = sampler.episodes(actor, tasks, key, slots=SLOTS)
            times.setdefault("ours", []).append(time.perf_counter() - start)
            times.setdefault("bare `mujoco.batch`", []).append(bare_seconds(family.model, rollout))
            if envpool:
                times.setdefault("EnvPool", []).append(envpool())

    rates = {name: rollout.valid.size / median(each[1:]) for name, each in times.items()}
    ours = rates.pop("ours")
    print_header("What", "quickstudy", "Compared with", "Ratio")
    for name, rate in rates.items():
        cells = (f"{ours:,.0f} steps/s", f"{name} {rate:,.0f}", f"{ours / rate:.2f}×")
        print_row("Sampling `cheetah-dir`", *cells)


if __name__ == "__main__":
    main()
