"""How many workers and live environments to use."""

import math
from dataclasses import dataclass

from quickstudy.core.errors import InputError, warn
from quickstudy.core.machine import usable_cores, usable_memory
from quickstudy.core.options import check_options, option
from quickstudy.core.protocols import BatchTasks, HostTasks, TaskFamily
from quickstudy.core.types import Cost
from quickstudy.pools import process

_BATCHED_LANES = 4096
_MOST_HOST_LANES = 512
# Waking a worker and calling the policy take about 0.5 ms a row. Workers pay once a row of all
# lanes takes several times that, and more lanes stop paying once a worker's row dwarfs it.
_WORTH_WORKERS_SECONDS = 2e-3
_AMPLE_ROW_SECONDS = 5e-3


@dataclass(frozen=True)
class Layout:
    workers: int | None = option(
        None,
        "worker processes, or MuJoCo's threads; 0 steps in this one (default: the faster)",
        at_least=0,
        at_most=1024,
    )
    num_envs: int | None = option(
        None, "most environments alive at once (default: by their cost)", at_least=1
    )
    worker_timeout: float = option(
        60.0, "seconds that one step or reset may take before its worker is replaced", above=0
    )

    def __post_init__(self) -> None:
        check_options(self)

    def resolved(self, family: TaskFamily, slots: int, *, at_once: bool = False) -> "Layout":
        """Fill in the defaults for collections of `slots` slots, which may all have to be live."""
        if not isinstance(family, HostTasks):
            lanes = self.num_envs or max(_BATCHED_LANES, slots if at_once else 0)
            if isinstance(family, BatchTasks):
                threads = usable_cores() if self.workers is None else self.workers
                return Layout(threads, lanes, self.worker_timeout)
            if self.workers:
                warn(f"{family.name} is compiled and runs in this process, so it needs no workers.")
            return Layout(0, lanes, self.worker_timeout)
        if self.workers and not process.SUPPORTED:
            raise InputError("Worker processes need Linux or macOS. Use --workers 0.")

        lanes = self.num_envs or (slots if at_once else _lanes(family.cost(), family, slots))
        workers = self.workers
        if workers is None:
            pays = min(lanes, slots) * family.cost().step_seconds > _WORTH_WORKERS_SECONDS
            workers = (
                usable_cores() if pays and usable_cores() > 1 and can_use_workers(family) else 0
            )
        elif self.num_envs is None:
            lanes = max(lanes, workers)
        return Layout(min(workers, lanes), lanes, self.worker_timeout)


def _lanes(cost: Cost, family: TaskFamily, slots: int) -> int:
    step_seconds = max(cost.step_seconds, 1e-7)
    collection_seconds = slots * family.spec.horizon * step_seconds
    few = 16 * usable_cores()
    limit = min(
        max(_MOST_HOST_LANES, few),
        max(few, usable_cores() * _AMPLE_ROW_SECONDS / step_seconds),
        # Every lane may be rebuilt for each new batch of tasks.
        max(few, 0.2 * collection_seconds / max(cost.build_seconds, 1e-7)),
        max(1, usable_memory() / 8 / max(cost.memory_bytes, 1)),
    )
    # Coarse, so that noise in the measurement seldom changes it.
    return 2 ** math.floor(math.log2(limit))


def can_use_workers(family: TaskFamily) -> bool:
    if not process.SUPPORTED:
        return False
    try:
        process.pack(family)
    except InputError:
        return False
    return True
