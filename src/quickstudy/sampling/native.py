"""Collect from a batch of simulations that a native engine steps in its own threads."""

import math
from collections.abc import Generator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import lru_cache, partial
from itertools import zip_longest
from typing import Any, TypeVar

import numpy as np

from quickstudy.core.episodes import charge
from quickstudy.core.errors import RunError, warn
from quickstudy.core.family import Family
from quickstudy.core.randomness import keyed_bits
from quickstudy.core.types import NO_SUCCESS_FLAG, Rollout
from quickstudy.sampling.bank import (
    Job,
    as_step,
    copy_records,
    describe_place,
    record_dtype,
    require_finite,
    stack_records,
)
from quickstudy.sampling.batched_actor import Stop, filled, plain_arrays
from quickstudy.sampling.request import Request, Usage, assemble
from quickstudy.sampling.rows import RowActor, jobs_of
from quickstudy.sampling.waves import Wave

KEPT_BATCHES = 4  # by their sizes: for training, adaptation, validation and a last partial batch
_MOST_DIVERGED = 10  # steps, in a wave without a good one
_FEWEST_ENVS_TO_HALVE = 256  # below this, twice the calls cost more than the overlap saves

T = TypeVar("T")
Turns = Generator[None, None, T]  # yields while the engine steps


class NativePool:
    """Like `InProcessPool`. A simulation that diverges has failed, and is charged for it."""

    def __init__(self, family: Family, threads: int) -> None:
        self._family, self._spec = family, family.spec
        self._dtype = record_dtype(family.spec, ())
        self._batch_of = lru_cache(KEPT_BATCHES)(partial(family.open_batch, threads=threads))

    def reset(
        self, jobs: Sequence[Job | None], quota: int | None, snapshot: Sequence[np.ndarray] = ()
    ) -> None:
        """Go on from a `snapshot` of the same tasks, unless it is of another model."""
        count, any_job = len(jobs), next(job for job in jobs if job is not None)
        self._batch = self._batch_of(count)
        self._advancing: Future[None] | None = None
        self._tasks, self._quota = [(job or any_job).task for job in jobs], quota
        self._seeds = np.array([(job or any_job).seed for job in jobs], np.uint64)
        self._steps, self._episodes = np.zeros((2, count), np.int64)
        self._records = np.zeros(count, self._dtype)
        self._out = out = as_step(self._records)
        out.active[:] = out.first[:] = [job is not None for job in jobs]
        out.success[:] = NO_SUCCESS_FLAG
        self._batch.assign(self._tasks)
        self._reset_envs(np.flatnonzero(out.active))  # this also clears the engine's warnings
        live = self._live_arrays()
        if [x.shape for x in live] == [x.shape for x in snapshot]:
            for target, array in zip(live, snapshot, strict=True):
                target[...] = array

    def step(self, actions: np.ndarray, engine: Executor | None = None) -> None:
        """With an `engine` to wait for the physics, this returns at once."""
        order = (np.flatnonzero(self._out.active), self._spec.action.legal(actions))
        if engine is None:
            self._batch.advance(*order)
            self._record_step()
        else:
            self._advancing = engine.submit(self._batch.advance, *order)

    def result(self) -> np.ndarray:
        if (advancing := self._advancing) is not None:
            self._advancing = None
            advancing.result()
            self._record_step()
        return copy_records(self._records)

    def snapshot(self) -> list[np.ndarray]:
        return [array.copy() for array in self._live_arrays()]

    def close(self) -> None:
        self._batch_of.cache_clear()

    def _record_step(self) -> None:
        out, running, result = self._out, self._out.active.copy(), self._batch.outcome()
        diverged = self._records["diverged"][:] = result.diverged & running
        good = running & ~diverged
        out.final_obs[:] = result.obs if good.all() else np.where(good[:, None], result.obs, 0)
        out.reward[:] = np.where(good, result.reward, 0)
        if diverged.any():  # the engine's state means nothing, so the last good one stands
            out.final_obs[diverged], left = out.obs[diverged], self._spec.horizon - self._steps
            out.reward[diverged] = charge(self._family.worst_reward(), left[diverged])
        out.obs[:] = out.final_obs
        self._steps += running
        require_finite(out.final_obs, "an observation", self._place)
        require_finite(out.reward, "a reward", self._place)

        out.terminated[:] = diverged | (good & result.terminated.astype(bool))
        out.truncated[:] = running & (self._steps >= self._spec.horizon)
        ended = out.terminated | out.truncated
        self._episodes += ended
        if self._quota is not None:
            out.active[:] = running & (self._episodes < self._quota)
        out.first[:] = ended & out.active
        if out.first.any():
            self._reset_envs(np.flatnonzero(out.first))

    def _live_arrays(self) -> list[np.ndarray]:
        counters = [self._seeds, self._steps, self._episodes]
        return [*self._batch.state, *counters, self._out.obs, self._out.reward, self._out.first]

    def _reset_envs(self, env_ids: np.ndarray) -> None:
        seeds = keyed_bits(self._seeds[env_ids], self._episodes[env_ids])
        self._out.obs[env_ids], self._steps[env_ids] = self._batch.reset(env_ids, seeds)[env_ids], 0
        require_finite(self._out.obs, "an observation", self._place)

    def _place(self, env_id: int) -> str:
        return describe_place(self._family.name, self._steps[env_id], self._tasks[env_id])


class NativeBackend:
    """A large collection runs as two halves that take turns. While the engine steps one, Python
    works out the other's rewards and actions, so no core waits for it."""

    def __init__(self, family: Family, threads: int, max_envs: int, usage: Usage) -> None:
        self._name, self._usage = family.name, usage
        self._threads, self._max_envs = threads, max_envs
        self._pools = [NativePool(family, threads) for _ in range(2)]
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
        rollout, memory = _run_to_end(self._run(pool, None, request, wave, start.get("memory")))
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
        """The rollout, and the actor's memory after its last row."""
        steps = [pool.result()]
        actor = RowActor(request, wave, steps[0].dtype, self._usage)
        if saved_memory:
            actor.memory = filled(actor.memory, saved_memory)
        while actor.count < request.rows and steps[-1]["active"].any():
            pool.step(actor.act(as_step(steps[-1])), engine)
            yield
            steps.append(pool.result())

        diverged = sum(np.count_nonzero(step["diverged"]) for step in steps[1:])
        if diverged and not self._usage.divergences:
            warn(f"A simulation of {self._name} diverged. Such an episode counts as a failure.")
        self._usage.divergences += int(diverged)
        self._usage.failures += int(diverged)
        rollout = actor.rollout(stack_records(steps), as_step(steps[-1]))
        if diverged >= _MOST_DIVERGED and diverged == np.count_nonzero(rollout.valid):
            raise RunError(
                f"{self._name} diverged at every step. Lower the model's timestep or its "
                "actuators' strength, or narrow what varies."
            )
        return rollout, actor.memory


def _run_to_end(turns: Turns[T]) -> T:
    while True:
        try:
            next(turns)
        except StopIteration as end:
            return end.value
