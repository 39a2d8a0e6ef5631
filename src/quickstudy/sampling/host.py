"""Collect from host environments: one compiled, batched actor call for each row of a pool.

Each pool's share is a generator that yields while the pool works. The driver resumes whichever
is ready, so pools advance at their own pace. The actor is frozen and randomness belongs to slots,
so the order changes nothing.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from quickstudy.core import activity, watchdog
from quickstudy.core.errors import Hang, warn
from quickstudy.core.randomness import seeded_globals
from quickstudy.core.types import Rollout
from quickstudy.sampling.bank import (
    Bank,
    BankSettings,
    Job,
    as_step,
    copy_records,
    record_dtype,
    stack_records,
)
from quickstudy.sampling.process import MOST_RESTARTS, WorkerLost
from quickstudy.sampling.request import Request, Usage, assemble, host_seed
from quickstudy.sampling.rows import RowActor, jobs_of
from quickstudy.sampling.waves import Wave
from quickstudy.sampling.workers import WorkerPool, ready_pools


class _TimedCurrent(list[int]):
    """A bank writes here before each step, reset and build, so a long row can stop in time."""

    def __setitem__(self, index: Any, env_id: Any) -> None:
        activity.advance()
        watchdog.own_page().place[0] = env_id
        super().__setitem__(index, env_id)


class InProcessPool:
    """Steps its environments in this process, with the interface of `WorkerPool`."""

    def __init__(self, settings: BankSettings) -> None:
        current = _TimedCurrent([0]) if activity.has_deadline() else watchdog.own_page().place
        self._bank = Bank(settings, current)
        self._dtype = record_dtype(settings.spec, settings.info_shapes)
        self._watched = watchdog.Watched(settings.name, place=self._bank.place)

    def reset(self, jobs: Sequence[Job | None], quota: int | None) -> None:
        self._records = np.zeros(len(jobs), self._dtype)
        with self._watched:
            self._bank.reset(self._records, jobs, quota)

    def step(self, actions: np.ndarray) -> None:
        self._records["action"] = actions
        with self._watched:
            self._bank.step()

    def result(self) -> np.ndarray:
        return copy_records(self._records)

    def close(self) -> None:
        self._bank.close()


class HostBackend:
    stopped_at: Any = None  # host environments cannot be copied

    def __init__(
        self, settings: BankSettings, workers: int, max_envs: int, timeout: float, usage: Usage
    ) -> None:
        self._max_envs = max_envs
        self._workers = [
            WorkerPool(settings, number, workers, timeout) for number in range(workers)
        ]
        pools: list[Any] = self._workers or [InProcessPool(settings)]
        self._shards = [_Shard(pool, usage) for pool in pools]

    def collect(self, request: Request) -> Rollout:
        plan = request.waves(len(self._shards), self._max_envs)
        parts: list[tuple[Wave, Rollout]] = []
        running: dict[Any, Iterator[None]] = {
            shard.pool: shard.run(request, waves, parts)
            for shard, waves in zip(self._shards, plan, strict=False)
        }
        if self._workers:
            ready = list(running)
            while ready:
                for pool in ready:
                    if next(running[pool], StopIteration) is StopIteration:
                        del running[pool]
                ready = ready_pools(running) if running else []
        else:
            with seeded_globals(host_seed(request.streams[0, 0])):
                for _ in running[self._shards[0].pool]:
                    pass
        return assemble(request, parts)

    def close(self) -> None:
        for worker in self._workers:
            worker.ask_to_close()  # so that they all shut down at once
        with ExitStack() as stack:
            for shard in self._shards:
                stack.callback(shard.pool.close)


class _Shard:
    """One pool, with the step and memory that its environments stopped at."""

    def __init__(self, pool: InProcessPool | WorkerPool, usage: Usage) -> None:
        self.pool, self._usage = pool, usage
        self._last: tuple[np.ndarray, Any] | None = None
        self._restarts = 0

    def run(
        self, request: Request, waves: list[Wave], parts: list[tuple[Wave, Rollout]]
    ) -> Iterator[None]:
        self._restarts = 0
        for wave in waves:
            part = None
            while part is None:
                try:
                    part = yield from self._run_wave(request, wave)
                except WorkerLost as lost:
                    self._count_restart(lost)  # and repeat the wave, with the same streams
            parts.append((wave, part))

    def _run_wave(self, request: Request, wave: Wave) -> Generator[None, None, Rollout]:
        last = self._last if request.resume else None
        records = last[0] if last else (yield from self._reset(request, wave))
        actor, steps = RowActor(request, wave, records.dtype, self._usage), [records]
        if last:
            actor.go_on_from(last[1])
        while actor.count < request.rows and np.count_nonzero(records["active"]):
            self.pool.step(actor.act(as_step(records)))
            yield
            try:
                steps.append(records := self.pool.result())
            except WorkerLost as lost:
                if request.quota is not None:
                    raise
                actor.undo()
                yield from self._cut_stream(request, wave, records, lost)

        self._last = (records, actor.memory)
        self._usage.failures += int(sum(np.count_nonzero(each["failed"]) for each in steps[1:]))
        return actor.rollout(stack_records(steps), as_step(records))

    def _reset(
        self, request: Request, wave: Wave, attempt: int = 0
    ) -> Generator[None, None, np.ndarray]:
        self.pool.reset(jobs_of(request, wave, attempt), request.quota)
        yield
        return self.pool.result()

    def _cut_stream(
        self, request: Request, wave: Wave, last_good: np.ndarray, lost: WorkerLost
    ) -> Iterator[None]:
        """A stream cannot be repeated, so its episodes end at the last good row."""
        while True:
            self._count_restart(lost)
            try:
                fresh = yield from self._reset(request, wave, self._restarts)
                break
            except WorkerLost as again:
                lost = again
        last_good["truncated"] |= ~last_good["terminated"]
        last_good["obs"], last_good["first"] = fresh["obs"], fresh["first"]

    def _count_restart(self, lost: WorkerLost) -> None:
        if self._restarts == MOST_RESTARTS:
            raise Hang(
                f"{lost}, after {MOST_RESTARTS} replacements in one collection. To debug the "
                "environment in this process, use --workers 0."
            ) from None
        self._restarts += 1
        self._usage.worker_restarts += 1
        warn(f"{lost}. Replacing it.")
