"""Run a study's jobs side by side, so that each of the others gets as many steps as belief."""

import math
import os
import pickle
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from quickstudy.core import activity, watchdog
from quickstudy.core.errors import InputError, RunError
from quickstudy.proof.baselines.tuning import POOL_TASKS
from quickstudy.sampling import process
from quickstudy.sampling.jax_setup import set_up_jax
from quickstudy.sampling.workers import new_shared_file
from quickstudy.studies.clock import Clock
from quickstudy.studies.jobs import Done, Learner, Tuning

_ALONE_SHARE = 0.4  # of the time for training, that belief gets if the others have to wait

Job = Learner | Tuning


class _Result(NamedTuple):
    value: Any


def in_lockstep(
    jobs: Sequence[Job], most_steps: int | None, clock: Clock, in_processes: bool
) -> dict[str, Any]:
    """What each job gave. The first is belief's."""
    with activity.doing("starting") as shown:
        pace = _Pace(jobs, most_steps or math.inf, clock, shown)
        due = [job for job in jobs if pace.is_due(job)]
        results = _side_by_side(due, pace, clock) if in_processes else _in_turn(due, pace)
    clock.note_trained(by_time=pace.steps[pace.leader] < pace.most_steps)
    return results


class _Pace:
    def __init__(
        self, jobs: Sequence[Job], most_steps: float, clock: Clock, shown: activity.Activity
    ) -> None:
        self.leader, self.most_steps, self._clock, self._shown = (
            jobs[0].name,
            most_steps,
            clock,
            shown,
        )
        self.steps = {x.name: x.steps() if isinstance(x, Learner) else 0 for x in jobs}
        tunes = any(isinstance(job, Tuning) for job in jobs)
        self.began = time.monotonic()
        self.ends = clock.training_ends - tunes * POOL_TASKS * clock.episode_seconds()
        self._iteration, self._score = math.inf, ""
        trained = self.steps[self.leader]
        self.leads_on = not trained or (trained < most_steps and self.began < self.ends)

    def is_due(self, job: Job) -> bool:
        is_behind = self.steps[job.name] < min(self.steps[self.leader], self.most_steps)
        may_go_on = self.leads_on and self.steps[job.name] < self.most_steps
        return isinstance(job, Tuning) or may_go_on or is_behind

    def note(self, name: str, done: Done) -> None:
        now, self.steps[name] = time.monotonic(), done.steps
        if name == self.leader:
            self._iteration = min(done.seconds, 1.5 * self._iteration)
            # The others may have one more iteration to take after its last.
            needed = 1.5 * self._iteration + self._clock.more_for_proof(done.compiling)
            self.leads_on = done.steps < self.most_steps and now + needed < self.ends
            self._score = f", return {done.score:.4g}" if done.score is not None else ""
            self._clock.note()
        shares = (
            self.steps[self.leader] / self.most_steps,
            (now - self.began) / max(self.ends - self.began, 1),
        )
        steps = [f"{each} {count:,}" for each, count in self.steps.items()]
        self._shown.share = min(max(shares), 1)
        self._shown.text = f"training: {steps[0]} steps{self._score}; {', '.join(steps[1:])}"

    def answer(self, job: Job, done: Done) -> bool | None:
        """Whether to go on. None is to wait for belief."""
        if job.name == self.leader:
            return self.leads_on
        if isinstance(job, Learner) and done.steps >= self.most_steps:
            return False
        has_time = self.leads_on or time.monotonic() < self.ends
        if done.steps < self.steps[self.leader] or (done.wants_more and has_time):
            return True
        if isinstance(job, Learner) and done.steps == self.steps[self.leader] and self.leads_on:
            return True
        return None if self.leads_on else False


def _in_turn(jobs: Sequence[Job], pace: _Pace) -> dict[str, Any]:
    results, whole = {}, pace.ends
    pace.ends = pace.began + _ALONE_SHARE * (whole - pace.began)
    for job in jobs:

        def ask(done: Done, job: Job = job) -> bool:
            pace.note(job.name, done)
            return bool(pace.answer(job, done))

        results[job.name], pace.ends = job.work(ask), whole
    return results


def _side_by_side(jobs: Sequence[Job], pace: _Pace, clock: Clock) -> dict[str, Any]:
    results: dict[str, Any] = {}
    waiting: dict[str, Done] = {}
    with ExitStack() as stack:
        children, pages = {}, {}
        for job in jobs:
            stack.callback(os.close, file := new_shared_file())
            os.ftruncate(file, watchdog.PAGE_BYTES)
            arguments, pages[job.name] = (job, file, watchdog.patience.get()), watchdog.Page(file)
            children[job.name] = process.Child(_work, *arguments, shared_files=(file,))
            stack.callback(children[job.name].stop)
        for child in children.values():  # so that they all save at once
            stack.callback(child.ask_to_stop)
        while running := {children[x.name].connection: x for x in jobs if x.name not in results}:
            for page in pages.values():
                if hang := page.hang():
                    raise RunError(hang)
            for job in [running[each] for each in wait(list(running), timeout=0.5)]:  # type: ignore[index]
                try:
                    message = children[job.name].receive()
                except process.WorkerLost as lost:
                    raise RunError(
                        pages[job.name].crash(str(lost))
                        or f"The process of {job.name} {lost}. Repeat the command to go on, or "
                        "give --workers 0 to debug it in this process."
                    ) from None
                if isinstance(message, _Result):
                    results[job.name] = message.value
                else:
                    pace.note(job.name, message)
                    waiting[job.name] = message
            for job in (x for x in jobs if x.name in waiting):
                if (answer := pace.answer(job, waiting[job.name])) is not None:
                    children[job.name].send(pickle.dumps(answer))
                    del waiting[job.name]
    return results


def _work(connection: Connection, job: Job, page_file: int, patience: watchdog.Patience) -> None:
    def ask(done: Done) -> bool:
        connection.send(done)
        return connection.recv()

    set_up_jax()
    watchdog.use_page(watchdog.Page(page_file))
    watchdog.patience.set(patience)
    work: Callable[..., Any] = job.work
    with suppress(KeyboardInterrupt):
        try:
            with activity.allowing():
                result = work(ask)
            # The parent has the baseline, whose class may have come here by value.
            connection.send(_Result(result and result._replace(baseline=None)))
        except (InputError, RunError) as error:
            connection.send(error)
