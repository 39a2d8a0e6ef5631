"""Collect from a native batch of simulations."""

import math
from collections.abc import Generator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import nullcontext
from itertools import zip_longest
from typing import Any, TypeVar

import jax
import numpy as np

from quickstudy.core.errors import RunError, warn
from quickstudy.core.family import Family
from quickstudy.core.types import Rollout
from quickstudy.pools.native import NativePool
from quickstudy.pools.records import as_step, stack_records
from quickstudy.sampling.batched_actor import initial_memory, take_apart
from quickstudy.sampling.host_rows import Row, RowActor, jobs_of, rollout_of
from quickstudy.sampling.request import Request, Usage, assemble
from quickstudy.sampling.stops import Stop, filled, plain_arrays
from quickstudy.sampling.waves import Wave

_MOST_DIVERGED = 10  # steps, in a wave without a good one
_FEWEST_ENVS_TO_HALVE = 256  # below this, twice the calls cost more than the overlap saves

T = TypeVar("T")
Turns = Generator[None, None, T]  # yields while the engine steps


class NativeBackend:
    """A large collection runs as two halves that take turns. While the engine steps one, Python
    works out the other's rewards and actions, so no core waits for it."""

    def __init__(self, family: Family, threads: int, max_envs: int, usage: Usage) -> None:
        self._name, self._usage = family.name, usage
        self._threads, self._max_envs = threads, max_envs
        self._pools = [NativePool(family, family.name, family.spec, threads) for _ in range(2)]
        self.stopped_at: Stop | None = None

    def collect(self, request: Request) -> Rollout:
        if request.quota is None:
            ((wave,),) = request.waves(1, self._max_envs)
            return assemble(request, [(wave, self._go_on(request, wave))])

        num_envs = min(self._max_envs, math.prod(request.shape))
        plan = request.waves(
            2 if self._threads > 1 and num_envs >= _FEWEST_ENVS_TO_HALVE else 1, self._max_envs
        )
        parts: list[tuple[Wave, Rollout]] = []
        with ThreadPoolExecutor(1) if plan[1:] else nullcontext() as engine:

            def half(pool: NativePool, waves: list[Wave]) -> Turns[None]:
                for wave in waves:
                    pool.reset(jobs_of(request, wave), request.quota)
                    rollout, _ = yield from self._run(pool, engine, request, wave)
                    parts.append((wave, rollout))

            for _ in zip_longest(*map(half, self._pools, plan)):
                pass
        return assemble(request, parts)

    def close(self) -> None:
        for pool in self._pools:
            pool.close()

    def _go_on(self, request: Request, wave: Wave) -> Rollout:
        start = (self.stopped_at or {}) if request.resume else {}
        pool = self._pools[0]
        pool.reset(jobs_of(request, wave), None, start.get("slots", []))
        rollout, memory = _to_its_end(self._run(pool, None, request, wave, start.get("memory")))
        self.stopped_at = {"slots": pool.snapshot(), "memory": plain_arrays(memory)}
        return rollout

    def _run(
        self,
        pool: NativePool,
        engine: Executor | None,
        request: Request,
        wave: Wave,
        saved_memory: list[Any] | None = None,
    ) -> Turns[tuple[Rollout, Any]]:
        """Also gives the actor's memory after the last."""
        form, arrays = take_apart(request.actor, len(request.tasks))
        arrays = jax.device_put(form.for_tasks(arrays, wave.tasks))
        streams = jax.device_put(wave.take(request.streams))
        memory = initial_memory(form, arrays, streams)
        memory = filled(memory, saved_memory) if saved_memory else memory

        steps, first_memory = [pool.result()], memory
        actor = RowActor(form, arrays, streams, steps[0].dtype, self._usage)
        rows: list[Row] = []
        while len(rows) < request.rows and steps[-1]["active"].any():
            row, memory = actor.act(memory, as_step(steps[-1]), len(rows))
            pool.step(row[0].reshape(len(steps[0]), -1), engine)
            yield
            steps.append(pool.result())
            rows.append(row)

        actor.finish(as_step(steps[-1]))
        diverged = sum(np.count_nonzero(step["diverged"]) for step in steps[1:])
        if diverged and not self._usage.divergences:
            warn(f"A simulation of {self._name} diverged. Such an episode counts as a failure.")
        self._usage.divergences += int(diverged)
        self._usage.failures += int(diverged)
        rollout = rollout_of(wave, stack_records(steps), rows, first_memory)
        if diverged >= _MOST_DIVERGED and diverged == np.count_nonzero(rollout.valid):
            raise RunError(
                f"{self._name} diverged at every step. Lower the model's timestep or its "
                "actuators' strength, or narrow what varies."
            )
        return rollout, memory


def _to_its_end(turns: Turns[T]) -> T:
    while True:
        try:
            next(turns)
        except StopIteration as end:
            return end.value
