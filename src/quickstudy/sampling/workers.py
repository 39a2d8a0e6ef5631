"""The pool whose environments live in a worker process."""

import mmap
import os
import pickle
import select
from collections.abc import Iterable, Sequence
from contextlib import closing
from multiprocessing.connection import Connection

import numpy as np

from quickstudy.core import activity, watchdog
from quickstudy.core.errors import InputError, RunError
from quickstudy.core.randomness import seed_globals
from quickstudy.core.tasks import describe_task
from quickstudy.sampling.bank import Bank, BankSettings, Job, copy_records, record_dtype
from quickstudy.sampling.process import Child, WorkerLost, new_shared_file, pack

_MOST_PINNED_CORES = 4


def map_records(descriptor: int, dtype: np.dtype, num_envs: int) -> np.ndarray:
    size = num_envs * dtype.itemsize
    if os.fstat(descriptor).st_size < size:
        os.ftruncate(descriptor, size)
    return np.frombuffer(mmap.mmap(descriptor, size), dtype)


def serve(connection: Connection, settings: BankSettings, shared_file: int, number: int) -> None:
    """The worker's loop. An empty message orders a step, whose data is in shared memory."""
    dtype = record_dtype(settings.spec, settings.info_shapes)
    with closing(Bank(settings, watchdog.own_page().place, f" (worker {number})")) as bank:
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


class WorkerPool:
    """`reset` and `step` return at once. Call `result` when `ready_pools` lists this pool."""

    def __init__(self, settings: BankSettings, number: int, workers: int, timeout: float) -> None:
        self._core = _own_core(number, workers)
        self._settings, self._number, self._timeout = settings, number, timeout
        self._dtype = record_dtype(settings.spec, settings.info_shapes)
        self._shared_file = new_shared_file()
        self._child: Child | None = None
        self._jobs: Sequence[Job | None] = ()
        self._busy = False

    def reset(self, jobs: Sequence[Job | None], quota: int | None) -> None:
        if self._busy:  # an earlier collection was abandoned
            self._drop_child()
        if self._child is None:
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
            self._busy = False
            self._child.receive()
        except WorkerLost as lost:
            place = self._place(self._child.page.place[0])
            self._drop_child()
            raise WorkerLost(f"Worker {self._number} {lost} {place}") from None
        return copy_records(self._records)

    def fileno(self) -> int:
        assert self._child is not None
        return self._child.connection.fileno()

    def is_lost(self) -> bool:
        assert self._child is not None
        return self._child.is_lost(self._timeout)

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
            self._records = np.empty(0)  # which unmaps the file

    def _order(self, message: bytes) -> None:
        assert self._child is not None
        self._busy = True
        self._child.send(message)

    def _drop_child(self) -> None:
        if self._child is not None:
            self._child.stop(wait=False)
        self._child, self._busy = None, False

    def _place(self, env_id: int) -> str:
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
        answered = dict(poller.poll(1000 * watchdog.POLL_SECONDS))
        ready = [pool for fd, pool in by_descriptor.items() if fd in answered or pool.is_lost()]
        if ready:
            return ready
        activity.advance()
