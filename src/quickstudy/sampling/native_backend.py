"""Collect from a native batch of simulations, and keep whatever diverged out of the rollout."""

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
from quickstudy.core.tasks import describe_task
from quickstudy.core.types import Rollout
from quickstudy.pools.native import NativePool
from quickstudy.pools.records import as_step, stack_records
from quickstudy.sampling.batched_actor import initial_memory, take_apart
from quickstudy.sampling.host_rows import Row, RowActor, jobs_of, rollout_of
from quickstudy.sampling.request import Request, Usage, assemble
from quickstudy.sampling.stops import Stop, filled, plain_arrays
from quickstudy.sampling.waves import Wave

_MOST_ATTEMPTS = 10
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
        self._diverged_running = 0  # steps of a stream, since the last collection with a good one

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
                    parts.append(
                        (wave, (yield from self._whole_episodes(pool, engine, request, wave)))
                    )

            for _ in zip_longest(*map(half, self._pools, plan)):
                pass
        return assemble(request, parts)

    def close(self) -> None:
        for pool in self._pools:
            pool.close()

    def _whole_episodes(
        self, pool: NativePool, engine: Executor | None, request: Request, wave: Wave
    ) -> Turns[Rollout]:
        """A slot that diverges is run again from its start, on other random numbers."""
        rollout, lost = None, np.ones(wave.shape, bool)
        for _ in range(_MOST_ATTEMPTS):
            jobs = zip(jobs_of(request, wave), lost.flat, strict=True)
            pool.reset([job if is_lost else None for job, is_lost in jobs], request.quota)
            latest, diverged, _ = yield from self._run(pool, engine, request, wave)
            rollout = latest if rollout is None else _replace_slots(rollout, latest, lost)
            if not (lost := np.asarray(diverged.any(axis=2))).any():
                return rollout
            request = request._replace(streams=request.streams + np.uint32(2))
        task = request.tasks[wave.tasks[np.argwhere(lost)[0, 0]]]
        raise RunError(
            f"{self._name} diverged {_MOST_ATTEMPTS} times running on {describe_task(task)}. "
            "Lower the model's timestep or its actuators' strength, or narrow what varies."
        )

    def _go_on(self, request: Request, wave: Wave) -> Rollout:
        """A stream cannot be repeated, so an episode that diverges ends at its last good row."""
        start = (self.stopped_at or {}) if request.resume else {}
        pool = self._pools[0]
        pool.reset(jobs_of(request, wave), None, start.get("slots", []))
        rollout, diverged, memory = _to_its_end(
            self._run(pool, None, request, wave, start.get("memory"))
        )
        self.stopped_at = {"slots": pool.snapshot(), "memory": plain_arrays(memory)}
        self._diverged_running = self._diverged_running + diverged.size if diverged.all() else 0
        if self._diverged_running >= _MOST_ATTEMPTS:
            raise RunError(f"{self._name} diverged at every step. Lower the model's timestep.")

        is_last_good = np.pad(diverged[..., 1:], ((0, 0), (0, 0), (0, 1))) & ~rollout.terminated
        valid, truncated = rollout.valid & ~diverged, rollout.truncated | is_last_good
        return rollout._replace(valid=valid, truncated=truncated)

    def _run(
        self,
        pool: NativePool,
        engine: Executor | None,
        request: Request,
        wave: Wave,
        saved_memory: list[Any] | None = None,
    ) -> Turns[tuple[Rollout, np.ndarray, Any]]:
        """Also gives which rows diverged, and the actor's memory after the last."""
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
        diverged = np.stack([step["diverged"] for step in steps[1:]], -1).reshape(*wave.shape, -1)
        if diverged.any() and not self._usage.divergences:
            warn(f"A simulation of {self._name} diverged. Such steps are counted, and not used.")
        self._usage.divergences += int(diverged.sum())
        return rollout_of(wave, stack_records(steps), rows, first_memory), diverged, memory


def _to_its_end(turns: Turns[T]) -> T:
    while True:
        try:
            next(turns)
        except StopIteration as end:
            return end.value


def _replace_slots(rollout: Rollout, other: Rollout, slots: np.ndarray) -> Rollout:
    def replace(kept: np.ndarray, new: np.ndarray) -> np.ndarray:
        rows = max(kept.shape[2], new.shape[2])
        merged = np.zeros((*slots.shape, rows, *kept.shape[3:]), kept.dtype)
        merged[~slots, : kept.shape[2]], merged[slots, : new.shape[2]] = kept[~slots], new[slots]
        return merged

    both = (each._replace(memory=None) for each in (rollout, other))
    return jax.tree.map(replace, *both)._replace(memory=rollout.memory)
