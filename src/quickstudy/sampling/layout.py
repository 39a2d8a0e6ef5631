"""Where a run works: its workers, live environments, cluster and device."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from typing import Any, TypeVar

from quickstudy.core import activity, watchdog
from quickstudy.core.errors import InputError, warn
from quickstudy.core.extensions import extension
from quickstudy.core.family import Family
from quickstudy.core.machine import usable_cores, usable_memory
from quickstudy.core.options import check_options, checked_value, derived, option
from quickstudy.core.types import Cost
from quickstudy.core.watchdog import DEFAULT_TIMEOUT
from quickstudy.sampling import process
from quickstudy.sampling.jax_setup import Device, find_device
from quickstudy.sampling.process import call_isolated

T = TypeVar("T")

_BATCHED_ENVS = 4096
_MOST_HOST_ENVS = 512
# Waking a worker and calling the policy take about 0.5 ms a row. Workers pay once a row of all
# environments takes several times that, and more stop paying once a worker's row dwarfs it.
_WORTH_WORKERS_SECONDS = 2e-3
_AMPLE_ROW_SECONDS = 5e-3
_UNTIMED_COST = Cost(1e-4, 0.0, 0)

# The names of its fields in flags, keywords and config.json.
LAYOUT_SETTINGS = ("workers", "num_envs", "worker_timeout", "ray", "device")
TIMEOUT_CONFLICT = (
    "--worker-timeout conflicts with --workers 0: only a worker can be replaced when it hangs. "
    "Leave one of them out."
)


@dataclass(frozen=True)
class Layout:
    workers: int | None = option(
        None,
        "worker processes, or MuJoCo's threads; 0 steps in this process (default: the faster)",
        at_least=0,
        at_most=1024,
    )
    # The most environments alive at once. Users give it as `num_envs`, which for an algorithm with
    # that option is also the size of its batch.
    max_envs: int | None = derived(None)
    worker_timeout: float | None = option(
        None,
        "seconds that one step, reset or baseline's action may take; giving it asks for a worker, "
        f"which is replaced if it hangs (default: {DEFAULT_TIMEOUT:g}, or a sixth of --minutes)",
        above=0,
    )
    ray: str | None = option(
        None,
        "sample on this Ray cluster; --workers then counts shards (default: one for each free CPU)",
        metavar="HOST:PORT|auto",
    )
    device: Device | None = option(
        None, "for the learner and the policy (default: a GPU if JAX finds one)"
    )

    def __post_init__(self) -> None:
        if self.max_envs is not None:
            checked_value("num_envs", self.max_envs, int, at_least=1)
        check_options(self)
        if self.ray is not None:
            extension("check_address")(self.ray)
            if self.workers == 0:
                raise InputError("With --ray, --workers counts the shards, so it cannot be 0.")

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Layout":
        return cls(*map(settings.get, LAYOUT_SETTINGS))

    def settings(self) -> dict[str, Any]:
        return dict(zip(LAYOUT_SETTINGS, astuple(self), strict=True))

    @property
    def timeout(self) -> float:
        """Seconds for one call into a user's code. `--workers 0` has no default, for a debugger."""
        if self.worker_timeout not in (None, DEFAULT_TIMEOUT):
            return self.worker_timeout or 0
        return watchdog.patience.get().default_timeout(self._recorded_timeout or math.inf)

    @contextmanager
    def patience(self, minutes: float | None = None) -> Iterator[None]:
        """Inside the block, the timeout holds for a user's code in this process too."""
        with activity.allowing(minutes=minutes), activity.allowing(self.timeout):
            yield

    @property
    def _recorded_timeout(self) -> float | None:
        return self.worker_timeout or (None if self.workers == 0 else DEFAULT_TIMEOUT)

    @property
    def side_by_side(self) -> bool:
        """Whether a process may hold more than one instance."""
        return self.max_envs is None or self.max_envs > (self.workers or 1)

    @property
    def conflicts(self) -> bool:
        """Whether a timeout was given with no workers. The default comes from `resolved`."""
        return self.workers == 0 and self.worker_timeout not in (None, DEFAULT_TIMEOUT)

    def require_available(self) -> None:
        if self.device is not None:
            find_device(self.device)
        if self.ray is not None:
            extension("connect")(self.ray)

    def without_ray(self) -> "Layout":
        return self if self.ray is None else self.relaunched()

    def relaunched(self, **given: Any) -> "Layout":
        """A recorded layout with what is given now. Its cluster and device are never taken over:
        the run may have been moved, or be a stranger's."""
        same_kind = (self.ray is None) == (given.get("ray") is None)
        workers, timeout = self.workers if same_kind else None, self.worker_timeout
        if given.get("workers", workers) == 0:  # asked for now, or chosen for a cheap simulator
            timeout = None if given.get("workers") == 0 else timeout and DEFAULT_TIMEOUT
        elif timeout == DEFAULT_TIMEOUT:
            timeout = None
        if given.get("worker_timeout") is not None:
            workers = workers or None
        kept = {"workers": workers, "num_envs": self.max_envs, "worker_timeout": timeout}
        return Layout.of(kept | {name: x for name, x in given.items() if x is not None})

    def resolved(self, family: Family, slots: int, *, at_once: bool = False) -> "Layout":
        """Fill in the defaults for collections of `slots` slots, which may all have to be live."""
        self._examine(family.plain)
        if self.ray is not None:  # the defaults depend on the cluster at each start
            return replace(self, worker_timeout=self._recorded_timeout)
        workers, max_envs = self._workers_and_envs(family, slots, at_once)
        timeout = self._recorded_timeout
        return replace(self, workers=workers, max_envs=max_envs, worker_timeout=timeout)

    def isolating(self) -> "Layout":
        """A layout whose probes run in a child, unless `--workers 0` rules that out."""
        return self if self.workers == 0 else replace(self, workers=1)

    def probed(self, probe: Callable[..., T], family: Family, *arguments: Any) -> T:
        """probe(family, *arguments), in a child if the simulator is to run in workers."""
        if self.workers and family.has_instances and can_use_workers(family):
            return call_isolated(probe, family, *arguments, timeout=self.timeout)
        with self.patience():
            return probe(family, *arguments)

    def _examine(self, family: Family) -> None:
        """Find a Python simulator's traits, unless they are known. They decide how it is run."""
        if not family.is_examined:
            layout = self.isolating() if self.worker_timeout else self
            family.adopt(layout.probed(type(family).examine, family, self.side_by_side))

    def _workers_and_envs(self, family: Family, slots: int, at_once: bool) -> tuple[int, int]:
        if not family.has_instances:
            usual = _MOST_HOST_ENVS if family.has_lanes else _BATCHED_ENVS
            max_envs = self.max_envs or max(usual, slots if at_once else 0)
            if family.has_threads:
                return usable_cores() if self.workers is None else self.workers, max_envs
            if self.workers:
                warn(f"{family.name} is batched and runs in this process, so it needs no workers.")
            return 0, max_envs
        if self.workers and not process.SUPPORTED:
            raise InputError("Worker processes need Linux or macOS. Use --workers 0.")
        if family.traits.one_per_process:
            return self._a_process_each(family, slots, at_once)

        max_envs = self.max_envs or (
            slots
            if at_once
            else _host_envs(family, self._cost(family), slots, usable_cores(), usable_memory())
        )
        workers = self.workers
        if workers is None:
            cost = self._cost(family)
            step = cost.step_seconds + cost.reset_seconds / family.spec.horizon
            pays = min(max_envs, slots) * step > _WORTH_WORKERS_SECONDS
            workers = usable_cores() if pays and usable_cores() > 1 else 0
            workers = workers or int(self.worker_timeout is not None)
            if workers and not can_use_workers(family):
                workers = 0
        elif self.max_envs is None:
            max_envs = max(max_envs, workers)
        return min(workers, max_envs), max_envs

    def _a_process_each(self, family: Family, slots: int, at_once: bool) -> tuple[int, int]:
        if self.workers == 0 or not can_use_workers(family):
            return 0, slots if at_once else 1  # the bank refuses a second one
        workers = slots if at_once else self.workers or usable_cores()
        return (min(workers, self.max_envs or workers),) * 2

    def of_one_shard(self, family: Family, slots: int, shards: int, memory: float) -> "Layout":
        """A shard has one core. Its host environments are in a worker, whose hangs it can see."""
        if family.traits.one_per_process:
            max_envs = 1
        elif self.max_envs:
            max_envs = self.max_envs // shards
        elif family.has_instances:
            max_envs = _host_envs(
                family, family.cost(), math.ceil(slots / shards), 1, memory / shards
            )
        elif family.has_lanes:
            return Layout(0, _MOST_HOST_ENVS)
        else:
            max_envs = _BATCHED_ENVS
        return Layout(1, max_envs, self.worker_timeout)

    def _cost(self, family: Family) -> Cost:
        """With a timeout, an unknown cost is guessed: measuring would step in this process."""
        is_known = family.known_cost is not None
        return family.cost() if is_known or self.worker_timeout is None else _UNTIMED_COST


def _host_envs(family: Family, cost: Cost, slots: int, cores: int, memory: float) -> int:
    """How many instances to keep alive."""
    step_seconds = max(cost.step_seconds, 1e-7)
    collection_seconds = slots * family.spec.horizon * step_seconds
    few = 16 * cores
    limit = min(
        max(_MOST_HOST_ENVS, few),
        max(few, cores * _AMPLE_ROW_SECONDS / step_seconds),
        # Every environment may be rebuilt for each new batch of tasks.
        max(few, 0.2 * collection_seconds / max(cost.build_seconds, 1e-7)),
        max(1, memory / 8 / max(cost.memory_bytes, 1)),
    )
    # Coarse, so that noise in the measurement seldom changes it.
    return 2 ** math.floor(math.log2(limit))


def can_use_workers(family: Family) -> bool:
    if not process.SUPPORTED:
        return False
    try:
        process.pack(family)
    except InputError:
        return False
    return True
