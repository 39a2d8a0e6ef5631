"""Print the cluster tables of docs/benchmarks.md. Run nothing else meanwhile.

python benchmarks/ray_speed.py      # starts a cluster of two nodes on loopback
"""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import jax
import numpy as np
from common import REPOSITORY, print_header, print_row, quickstudy, read_metrics
from mujoco_speed import SLOTS, TASKS, per_task_policies
from speed import CHEETAH_SETTINGS

import quickstudy as qs
from quickstudy.learning.actors import PolicyActor
from quickstudy.sampling.batched_actor import of_tasks
from quickstudy.sampling.waves import plan_shares

sys.path.insert(0, str(REPOSITORY / "tests"))
from loopback_cluster import add_node, loopback_cluster
from simulators import Noise

KEY = jax.random.key(0)


def seconds(
    sampler: qs.Sampler, actor, tasks: int, slots: int, rounds: int = 5, clock=time.perf_counter
) -> float:
    """Of one collection. The first is left out: it starts the shards and compiles."""
    drawn, taken = sampler.draw(tasks, KEY), []
    for _ in range(1 + rounds):
        start = clock()
        sampler.episodes(actor, drawn, KEY, slots=slots)
        taken.append(clock() - start)
    return median(taken[1:])


def print_scaling(address: str) -> None:
    family, algorithm = qs.tasks(Noise, env_args={"delay": 0.005}, horizon=50), qs.MAML()
    actor, rates = algorithm.actor(algorithm.init(family.spec, KEY)), {}
    for shards in (1, 4):
        with qs.Sampler(family, ray=address, workers=shards) as sampler:
            rates[shards] = 4 * 4 * 50 / seconds(sampler, actor, 4, 4)
    print_header("What", "4 shards", "1 shard", "Ratio")
    cells = (f"{rates[4]:.0f} steps/s", f"{rates[1]:.0f}", f"{rates[4] / rates[1]:.2f}×")
    print_row("An environment that sleeps 5 ms a step", *cells)


def seconds_per_shard(address: str, actor) -> float:
    """The driver's CPU time for a collection of one step, which more shards cannot share."""
    family = qs.tasks("cheetah-dir", horizon=1)
    with qs.Sampler(family, ray=address, workers=4) as sampler:
        return seconds(sampler, of_tasks(actor, np.arange(4)), 4, 1, 30, time.process_time) / 4


def print_projection(per_shard: float, actor) -> None:
    with tempfile.TemporaryDirectory() as run:
        quickstudy(f"{CHEETAH_SETTINGS} --iterations 4 --out", run)
        update = median(line["update_seconds"] for line in read_metrics(Path(run))[1:])
    print_header("Cores", "Sampling", "Messages", "Learner", "Iteration")
    with qs.Sampler(qs.tasks("cheetah-dir"), workers=1) as one_core:
        for cores in (16, 256):
            shares = plan_shares(TASKS, SLOTS, cores)
            largest = of_tasks(actor, shares[0].tasks)
            # An iteration has two collections.
            parts = (2 * seconds(one_core, largest, *shares[0].shape), 2 * len(shares) * per_shard)
            print_row(cores, *(f"{x:.2f} s" for x in (*parts, update, sum(parts) + update)))


def main() -> None:
    policies, normalizer = per_task_policies(qs.tasks("cheetah-dir").spec)
    actor = PolicyActor(qs.PerTask(policies), normalizer)
    with loopback_cluster(head_cpus=2) as cluster:
        add_node(cluster, 2)
        print_scaling(cluster.address)
        per_shard = seconds_per_shard(cluster.address, actor)
    print(f"\nMessages take {1000 * per_shard:.1f} ms for each shard and collection.\n")
    print_projection(per_shard, actor)


if __name__ == "__main__":
    main()
