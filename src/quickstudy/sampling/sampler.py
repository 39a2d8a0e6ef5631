"""The one sampler. It knows axes and masks, and nothing about any algorithm."""

import math
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol, Self, get_args

import numpy as np
from jaxtyping import PRNGKeyArray

from quickstudy.core import activity
from quickstudy.core.errors import InputError, warn
from quickstudy.core.extensions import extension
from quickstudy.core.family import Family, as_family
from quickstudy.core.masks import require_actions_allowed
from quickstudy.core.options import checked_value
from quickstudy.core.protocols import Actor, TaskFamily
from quickstudy.core.tasks import Task, task_id
from quickstudy.core.types import InfoShapes, Rollout, Split
from quickstudy.sampling.bank import BankSettings
from quickstudy.sampling.batched_actor import PythonActor, Stop
from quickstudy.sampling.compiled import CompiledBackend
from quickstudy.sampling.host import HostBackend
from quickstudy.sampling.jax_setup import compile_seconds, on_device
from quickstudy.sampling.layout import TIMEOUT_CONFLICT, Layout
from quickstudy.sampling.native import NativeBackend
from quickstudy.sampling.request import Request, Usage, numpy_rng, slot_streams
from quickstudy.sampling.vector import VectorBackend


class Backend(Protocol):
    """What the sampler needs of a back end."""

    stopped_at: Stop | None

    def collect(self, request: Request) -> Rollout: ...

    def close(self) -> None: ...


def local_backend(family: Family, layout: Layout, info_shapes: InfoShapes, usage: Usage) -> Backend:
    name, spec, workers, max_envs = family.name, family.spec, layout.workers, layout.max_envs
    assert workers is not None and max_envs is not None
    if family.backend == "host":
        settings = BankSettings(family, name, spec, info_shapes)
        return HostBackend(settings, workers, max_envs, layout.timeout, usage)
    if family.backend == "native":
        return NativeBackend(family, max(workers, 1), max_envs, usage)
    if family.backend == "vector":
        return VectorBackend(family, max_envs, usage)
    return CompiledBackend(name, family.dynamics, info_shapes, max_envs)


class Sampler:
    """Runs actors on a family's tasks. Close it, or use it in a `with` block.

    `workers` and `num_envs` default to what suits the environment and the first collection.
    A `worker_timeout` asks for at least one worker; without it, a worker gets 60 seconds.
    `info` maps the `info` fields to record to their shapes; a step without one records zeros.
    With `ray`, a cluster's address, `workers` counts the shards that share each collection.
    """

    def __init__(
        self,
        tasks: TaskFamily,
        *,
        workers: int | None = None,
        num_envs: int | None = None,
        worker_timeout: float | None = None,
        info: Mapping[str, Sequence[int]] | None = None,
        ray: str | None = None,
    ) -> None:
        self.family = family = as_family(tasks)
        self.spec = family.spec
        self.usage = Usage()
        self._layout = Layout(workers, num_envs, worker_timeout, ray)
        if self._layout.conflicts:
            warn(TIMEOUT_CONFLICT)
        if info and not family.has_info:
            raise InputError(f"{family.name} has no info to record. Put it in the observation.")
        self._info_shapes = tuple((name, tuple(shape)) for name, shape in (info or {}).items())
        self._declared = set(info or ())  # a Python actor may have more recorded, as its extras
        self._backend: Backend | None = None
        self._continuing: list[int] | None = None  # the slots per task, and the tasks' ids
        self._closed = False

    def draw(self, count: int, key: PRNGKeyArray, split: Split = "train") -> list[Task]:
        """Draw tasks. Each split has its own stream, even under one key."""
        checked_value("split", split, Split)
        return self.family.sample(numpy_rng(key, 1 + get_args(Split).index(split)), count, split)

    def episodes(
        self,
        actor: Actor | PythonActor,
        tasks: Sequence[Task],
        key: PRNGKeyArray,
        *,
        slots: int,
        quota: int = 1,
        rows: int = 0,
    ) -> Rollout:
        """Start `slots` slots afresh on each task, and run `quota` whole episodes in each.

        The rollout has quota × horizon rows, or is cut off at `rows`. A slot's memory runs on
        through its episodes.
        """
        _require_positive(tasks=len(tasks), slots=slots, quota=quota)
        streams = slot_streams(key, len(tasks), slots)
        rows = rows or quota * self.spec.horizon
        _require_positive(rows=rows)
        return self._collect(Request(actor, tasks, streams, rows, quota, False))

    def rows(
        self, actor: Actor, tasks: Sequence[Task], key: PRNGKeyArray, *, slots: int, rows: int
    ) -> Rollout:
        """Take `rows` steps in each of `slots` slots per task.

        If the last collection was also by rows, with the same tasks and slots, then its episodes
        and the actor's memory go on.
        """
        _require_positive(tasks=len(tasks), slots=slots, rows=rows)
        running = [slots, *map(task_id, tasks)]
        streams = slot_streams(key, len(tasks), slots)
        resume = running == self._continuing
        rollout = self._collect(Request(actor, tasks, streams, rows, None, resume))
        self._continuing = running
        return rollout

    def _on_streams(
        self, actor: Actor | PythonActor, tasks: Sequence[Task], streams: np.ndarray, quota: int = 1
    ) -> Rollout:
        """Whole episodes. Actors that are given the same streams meet the same starts."""
        return self._collect(
            Request(actor, tasks, streams, quota * self.spec.horizon, quota, False)
        )

    def _snapshot(self) -> dict[str, np.ndarray]:
        """Where a collection by rows has stopped. Host environments cannot be copied."""
        if self._continuing is None or self._backend is None or not self._backend.stopped_at:
            return {}
        parts = self._backend.stopped_at.items()
        arrays = {f"{part}/{i:04}": np.asarray(x) for part, xs in parts for i, x in enumerate(xs)}
        return {"running": np.array(self._continuing, np.uint64), **arrays}

    def _restore(self, snapshot: Mapping[str, np.ndarray]) -> None:
        """Let the next collection by rows go on from a snapshot, whatever ran in between."""
        if "running" not in snapshot or self.family.has_instances:
            return
        running = snapshot["running"].tolist()
        backend = self._backend or self._open(running[0] * len(running[1:]), at_once=True)
        self._continuing, backend.stopped_at = running, {}
        for name in sorted(snapshot.keys() - {"running"}):
            backend.stopped_at.setdefault(name.partition("/")[0], []).append(snapshot[name])

    def close(self) -> None:
        self._closed = True
        if self._backend is not None:
            self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _collect(self, request: Request) -> Rollout:
        if self._closed:
            raise InputError("This sampler is closed. Make a new one.")
        activity.advance()
        self._continuing = None
        slots, at_once = math.prod(request.shape), request.quota is None
        wanted = request.actor.info_shapes if isinstance(request.actor, PythonActor) else ()
        if more := [each for each in wanted if each not in self._info_shapes]:
            if self._backend is not None:  # its records have no room for them
                self._finalizer()
            self._backend, self._info_shapes = None, (*self._info_shapes, *more)
        backend = self._backend or self._open(slots, at_once)
        if at_once and slots > (self._layout.max_envs or slots):
            raise InputError(
                f"A collection by rows keeps all its {slots} slots alive, but this sampler holds "
                f"{self._layout.max_envs}. Raise num_envs."
            )

        start, policy_seconds = time.perf_counter(), self.usage.policy_seconds
        compiled = compile_seconds()
        with activity.allowing(self._layout.timeout):
            rollout = backend.collect(request)
        if not self.family.has_instances:
            require_actions_allowed(self.family.name, self.spec, rollout)
        self.usage.compile_seconds += compile_seconds() - compiled
        policy_seconds = self.usage.policy_seconds - policy_seconds
        self.usage.environment_seconds += time.perf_counter() - start - policy_seconds
        self.usage.env_steps += int(np.count_nonzero(rollout.valid))
        self.usage.episodes += int(np.count_nonzero(rollout.terminated | rollout.truncated))
        info = {name: x for name, x in rollout.info.items() if name in self._declared}
        shown = {name: rollout.info[name] for name, _ in wanted}
        return rollout._replace(info=info, extras=shown or rollout.extras)

    def _open(self, slots: int, at_once: bool) -> Backend:
        family, info_shapes = self.family, self._info_shapes
        self._layout = layout = self._layout.resolved(family, slots, at_once=at_once)
        if layout.ray is None:
            self._backend = local_backend(family, layout, info_shapes, self.usage)
        else:
            self._backend = extension("RayBackend")(family, layout, info_shapes, slots, self.usage)
        self._finalizer = weakref.finalize(self, self._backend.close)
        return self._backend


@contextmanager
def sampler_for(
    family: Family, layout: Layout, info: Mapping[str, Sequence[int]] | None = None
) -> Iterator[Sampler]:
    """All that is computed inside the block runs on the layout's device."""
    with on_device(layout.device), Sampler(family, info=info) as sampler:
        sampler._layout = layout
        yield sampler


def _require_positive(**counts: int) -> None:
    for name, count in counts.items():
        if count < 1:
            raise InputError(f"A collection needs {name} of at least 1, not {count}.")
