"""The pool whose environments live in a worker process."""

import mmap
import os
import pickle
import select
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from quickstudy.core import activity
from quickstudy.core.errors import InputError, RunError
from quickstudy.core.randomness import seed_globals
from quickstudy.core.tasks import describe_task
from quickstudy.core.watchdog import STARTUP_SECONDS
from quickstudy.sampling.bank import Bank, BankSettings, Job, copy_records, record_dtype
from quickstudy.sampling.process import Child, WorkerLost, pack

# Memory that a worker shares with its parent. It has no name, so nothing can be left behind.

_HEADER_BYTES = 64


def new_shared_file() -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("quickstudy")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, _HEADER_BYTES)
    return descriptor


def map_current_env(descriptor: int) -> Any:
    """A sequence of one integer."""
    return memoryview(mmap.mmap(descriptor, _HEADER_BYTES)).cast("q")


def map_records(descriptor: int, dtype: np.dtype, num_envs: int) -> np.ndarray:
    size = _HEADER_BYTES + num_envs * dtype.itemsize
    if os.fstat(descriptor).st_size < size:
        os.ftruncate(descriptor, size)
    return np.frombuffer(mmap.mmap(descriptor, size), dtype, num_envs, _HEADER_BYTES)


# What runs inside a worker: a bank of environments, on the parent's orders.


def serve(connection: Connection, settings: BankSettings, shared_file: int, number: int) -> None:
    """An empty message means step, and an empty answer means done. Data is in shared memory."""
    dtype = record_dtype(settings.spec, settings.info_shapes)
    with closing(Bank(settings, map_current_env(shared_file), f" (worker {number})")) as bank:
        while True:
            message = connection.recv_bytes()
            try:
                if message:
                    jobs, quota = pickle.loads(message)
                    seed_globals(jobs[0].seed)
                    bank.reset(map_records(shared_file, dtype, len(jobs)), jobs, quota)
                else:
                    bank.step()
            except (InputError, RunError) as error:
                connection.send(error)
            else:
                connection.send_bytes(b"")


# The pool whose environments live in a worker process.

_WATCH_SECONDS = 0.25
_NOT_STARTED = -1
_MOST_PINNED_CORES = 4


class WorkerPool:
    """`reset` and `step` return at once. Call `result` when `ready_pools` lists this pool."""

    def __init__(self, settings: BankSettings, number: int, workers: int, timeout: float) -> None:
        self._core = _own_core(number, workers)
        self._settings, self._number, self._timeout = settings, number, timeout
        self._dtype = record_dtype(settings.spec, settings.info_shapes)
        self._shared_file = new_shared_file()
        self._current = map_current_env(self._shared_file)
        self._child: Child | None = None
        self._jobs: Sequence[Job | None] = ()
        self._busy = False
        self._seen_env, self._seen_at, self._silent_seconds = _NOT_STARTED, 0.0, 0.0

    def reset(self, jobs: Sequence[Job | None], quota: int | None) -> None:
        if self._busy:  # with a collection that was abandoned
            self._drop_child()
        if self._child is None:
            self._current[0] = _NOT_STARTED
            arguments = (self._settings, self._shared_file, self._number)
            self._child = Child(serve, *arguments, shared_files=(self._shared_file,))
            if self._core is not None:
                self._child.pin(self._core)
        self._jobs = jobs
        self._records = map_records(self._shared_file, self._dtype, len(jobs))
        self._order(pack((jobs, quota)))

    def step(self, actions: np.ndarray) -> None:
        self._records["action"] = actions
        self._order(b"")

    def result(self) -> np.ndarray:
        """Raises WorkerLost if the worker died or hung. The next `reset` starts another."""
        assert self._child is not None
        try:
            if self._hung:
                raise WorkerLost(f"hung for {self._silent_seconds:.0f} s (see --worker-timeout)")
            if self._silent_seconds and not self._child.connection.poll():
                self._child.stop()  # it died, but a process that it started holds the line open
            self._busy = False
            self._child.receive()
        except WorkerLost as lost:
            self._drop_child()
            raise WorkerLost(f"Worker {self._number} {lost} {self._activity()}") from None
        return copy_records(self._records)

    def fileno(self) -> int:
        assert self._child is not None
        return self._child.connection.fileno()

    def lost(self, now: float) -> bool:
        """Whether a worker that has not answered has died, or is stuck in one environment."""
        assert self._child is not None
        if now - self._seen_at < _WATCH_SECONDS:
            return False
        if self._current[0] == self._seen_env:
            # Capped, so that time spent suspended does not count as a hang.
            self._silent_seconds += min(now - self._seen_at, 4 * _WATCH_SECONDS)
        else:
            self._silent_seconds = 0.0
        self._seen_env, self._seen_at = self._current[0], now
        return self._hung or bool(self._silent_seconds and not self._child.alive)

    def ask_to_close(self) -> None:
        if self._child is not None:
            self._child.ask_to_stop()

    def close(self) -> None:
        if self._child is not None:
            self._child.stop()
            self._child = None
        if self._shared_file >= 0:
            os.close(self._shared_file)
            self._shared_file = -1
            self._current = self._records = np.empty(0)  # unmaps them

    @property
    def _hung(self) -> bool:
        starting = self._seen_env == _NOT_STARTED
        return self._silent_seconds > max(self._timeout, STARTUP_SECONDS if starting else 0)

    def _order(self, message: bytes) -> None:
        assert self._child is not None
        self._busy = True
        self._seen_env, self._seen_at = self._current[0], time.monotonic()
        self._silent_seconds = 0.0
        self._child.send(message)

    def _drop_child(self) -> None:
        if self._child is not None:
            self._child.stop(wait=False)
        self._child, self._busy = None, False

    def _activity(self) -> str:
        env_id = self._current[0]
        job = self._jobs[env_id] if 0 <= env_id < len(self._jobs) else None
        if job is None:
            return f"while starting {self._settings.name}"
        return f"in {self._settings.name} on {describe_task(job.task)}"


def _own_core(number: int, workers: int) -> int | None:
    """On a small, fully used machine the scheduler keeps moving woken workers onto a busy core.

    On a large one, pinning would let a single outside process slow the whole collection.
    """
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return cores[number] if workers == len(cores) <= _MOST_PINNED_CORES else None


def ready_pools(pools: Iterable[WorkerPool]) -> list[WorkerPool]:
    """Sleep until some of these busy pools have a result, or have lost their worker."""
    by_descriptor = {pool.fileno(): pool for pool in pools}
    poller = select.poll()
    for descriptor in by_descriptor:
        poller.register(descriptor, select.POLLIN)
    while True:
        answered = dict(poller.poll(1000 * _WATCH_SECONDS))
        now = time.monotonic()
        ready = [pool for fd, pool in by_descriptor.items() if fd in answered or pool.lost(now)]
        if ready:
            return ready
        activity.advance()
