"""Print Meta-World's row of docs/benchmarks.md. Run nothing else meanwhile.

python benchmarks/metaworld_speed.py      # in Meta-World's own environment
"""

import time
from contextlib import ExitStack, closing
from statistics import median

import gymnasium as gym
import jax
import metaworld
from common import print_header, print_row
from sampling_speed import vector_loop

import quickstudy as qs

ENVIRONMENTS, ROUNDS = 20, 5


def main() -> None:
    with ExitStack() as stack:
        # First, because the async one forks, which is unsafe once JAX runs.
        peers = {
            strategy: stack.enter_context(closing(_vector_env(strategy)))
            for strategy in ("async", "sync")
        }
        family, algorithm = qs.tasks("metaworld/ML10"), qs.MAML()
        key, spec = jax.random.key(0, impl="philox4x32"), family.spec
        actor = algorithm.actor(algorithm.init(spec, key))
        sampler = stack.enter_context(qs.Sampler(family))
        keys = iter(jax.random.split(key, 1 + ROUNDS))

        def ours() -> int:
            tasks = sampler.draw(ENVIRONMENTS, next(keys))
            return int(sampler.episodes(actor, tasks, key, slots=1).valid.sum())

        loops = {"ours": ours}
        for name, envs in peers.items():
            loops[name] = vector_loop(envs, actor, spec, key, spec.horizon)
        rates = {name: [] for name in loops}
        for _ in range(1 + ROUNDS):
            for name, loop in loops.items():
                start = time.perf_counter()
                rates[name].append(loop() / (time.perf_counter() - start))

    rate = {name: median(each[1:]) for name, each in rates.items()}
    print_header("What", "quickstudy", "Compared with", "Ratio")
    print_row(
        "Sampling `metaworld/ML10`",
        f"{rate['ours']:,.0f} steps/s",
        f"Meta-World sync {rate['sync']:,.0f}, async {rate['async']:,.0f}",
        f"{rate['ours'] / max(rate['sync'], rate['async']):.2f}×",
    )


def _vector_env(strategy: str) -> gym.vector.VectorEnv:
    envs = metaworld.make_ml_envs_train(
        "ML10", seed=0, meta_batch_size=ENVIRONMENTS, vector_strategy=strategy
    )
    envs.call("sample_tasks")
    return envs


if __name__ == "__main__":
    main()
