"""Run a study's jobs side by side: belief, the tuning of each baseline, and then the controls.

After each iteration or generation a job asks `Pace` whether to go on. A tuning gets at least
belief's steps. The controls wait for belief, since they begin from what it has learned. Jobs save
in the study's folder.
"""

import hashlib
import json
import math
import pickle
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

from quickstudy.core import activity, watchdog
from quickstudy.core.errors import InputError, RunError
from quickstudy.core.family import Family
from quickstudy.core.files import read_json, write_atomically
from quickstudy.core.types import Metrics
from quickstudy.core.user_code import source_digest
from quickstudy.runs.baselines.baseline import Baseline
from quickstudy.runs.baselines.tuning import Tuned, generations_for, tune
from quickstudy.runs.loop import StopTraining
from quickstudy.runs.storage.config import Budget
from quickstudy.sampling import process
from quickstudy.sampling.jax_setup import compile_seconds, set_up_jax
from quickstudy.sampling.layout import Layout
from quickstudy.studies.comparison import Learner
from quickstudy.studies.controls import train_control

_CONTROL_STEPS = 1 / 4  # each control's, as a share of belief's
_CONTROLS_TIME = 0.2  # the share of the training time that is kept for them
_LEADER_SHARE = 0.55  # belief's share of the training time, if the jobs take turns
_COMPILING_SHARE = 0.7  # the proof compiles for about this share of the time that belief did


class Status(NamedTuple):
    """What a job reports after an iteration or a generation."""

    steps: int
    wants_more: bool = False  # a tuning has not converged, and may pass belief's steps
    score: float | None = None
    seconds: float = 0.0  # of the last iteration, without compiling
    compiling: float = 0.0  # seconds of compiling so far


Ask = Callable[[Status], bool]


class Tuning(NamedTuple):
    baseline: Baseline
    family: Family
    layout: Layout
    root: Path
    deadline: float
    actions: bytes = b""  # the baseline's, in a trial episode

    @property
    def name(self) -> str:
        return self.baseline.name


Job = Learner | Tuning


class Pace:
    """Decides which jobs go on. `ends` is the time by which training must be over.

    `compiling` is the seconds that the proof's reserve allows for that. If belief shows that
    compiling is slower, training ends earlier.
    """

    def __init__(
        self,
        jobs: Sequence[Job],
        most_steps: float,
        ends: float,
        compiling: float,
        on_iteration: Callable[[], None],
    ) -> None:
        self.leader, self.most_steps, self.ends = jobs[0].name, most_steps, ends
        self.steps = {
            x.name: x.folder.progress().env_steps if isinstance(x, Learner) else 0 for x in jobs
        }
        self.began, self.shown = time.monotonic(), activity.Activity("", 0)
        self._compiling, self._on_iteration = compiling, on_iteration
        self._iteration, self._score = math.inf, ""
        self.leader_ends = self.began + (1 - _CONTROLS_TIME) * (ends - self.began)  # may be inf
        trained = self.steps[self.leader]
        self._leader_continues = not trained or (trained < most_steps and self.began < ends)
        self._has_leader_saved = not self._leader_continues

    def is_due(self, job: Job) -> bool:
        if isinstance(job, Tuning) or self._leader_continues:
            return True
        steps = self.steps[job.name]
        is_short = steps < self._control_steps() and self.began < self.ends
        return job.name != self.leader and (not steps or is_short)

    def note(self, name: str, status: Status) -> None:
        now, self.steps[name] = time.monotonic(), status.steps
        if name == self.leader:
            self._iteration = min(status.seconds, 1.5 * self._iteration)  # damps one slow outlier
            needed = self._iteration + max(_COMPILING_SHARE * status.compiling - self._compiling, 0)
            has_time = now + needed < self.leader_ends
            self._leader_continues = status.steps < self.most_steps and has_time
            self._score = f", return {status.score:.4g}" if status.score is not None else ""
            self._on_iteration()
        elapsed = (now - self.began) / max(self.ends - self.began, 1)
        ours, *others = [f"{each} {count:,}" for each, count in self.steps.items()]
        self.shown.share = min(max(self.steps[self.leader] / self.most_steps, elapsed), 1)
        self.shown.text = f"training: {ours} steps{self._score}; {', '.join(others)}"

    def note_end(self, name: str) -> None:
        self._has_leader_saved |= name == self.leader

    def answer(self, job: Job, status: Status) -> bool | None:
        """Whether to go on. None is to wait for belief."""
        if job.name == self.leader:
            return self._leader_continues
        has_time = self._leader_continues or time.monotonic() + status.seconds < self.ends
        if isinstance(job, Learner):
            if not self._has_leader_saved:
                return None
            return not status.steps or (status.steps < self._control_steps() and has_time)
        if status.steps < self.steps[self.leader] or (status.wants_more and has_time):
            return True
        return None if self._leader_continues else False

    def _control_steps(self) -> float:
        return _CONTROL_STEPS * self.steps[self.leader]


def in_lockstep(jobs: Sequence[Job], pace: Pace, layout: Layout) -> dict[str, Any]:
    """Run the jobs, of which belief's is the first. Returns each tuning's result, by its name."""
    due, in_processes = [job for job in jobs if pace.is_due(job)], process.SUPPORTED
    try:
        process.pack(jobs)
    except InputError:
        in_processes = False
    with activity.doing("starting") as pace.shown:
        return (_side_by_side if in_processes and layout.workers != 0 else _in_turn)(due, pace)


def _in_turn(jobs: Sequence[Job], pace: Pace) -> dict[str, Any]:
    def ask(job: Job, status: Status) -> bool:
        pace.note(job.name, status)
        return bool(pace.answer(job, status))

    results = {}
    pace.leader_ends = pace.began + _LEADER_SHARE * (pace.ends - pace.began)
    for job in jobs:
        results[job.name] = _work(job, partial(ask, job))
        pace.note_end(job.name)
    return results


def _side_by_side(jobs: Sequence[Job], pace: Pace) -> dict[str, Any]:
    results: dict[str, Any] = {}
    waiting: dict[str, Status] = {}
    with ExitStack() as stack:
        children = {}
        for job in jobs:
            children[job.name] = process.Child(_child, job, watchdog.patience.get())
            stack.callback(children[job.name].stop)
        for child in children.values():  # so that they all save at once
            stack.callback(child.ask_to_stop)
        import_module("scipy.stats")  # it takes the proof a second, and the children are starting
        while running := {children[x.name].connection: x for x in jobs if x.name not in results}:
            for child in children.values():
                if hang := child.page.hang():
                    raise RunError(hang)
            for job in [running[each] for each in wait(list(running), timeout=0.5)]:  # type: ignore[index]
                try:
                    message = children[job.name].receive()
                except process.WorkerLost as lost:
                    raise RunError(
                        children[job.name].page.crash(str(lost))
                        or f"The process of {job.name} {lost}. Repeat the command to go on, or "
                        "give --workers 0 to debug it in this process."
                    ) from None
                if isinstance(message, Status):
                    pace.note(job.name, message)
                    waiting[job.name] = message
                else:
                    results[job.name] = message
                    pace.note_end(job.name)
            for job in (x for x in jobs if x.name in waiting):
                if (answer := pace.answer(job, waiting[job.name])) is not None:
                    children[job.name].send(pickle.dumps(answer))
                    del waiting[job.name]
    return results


def _child(connection: Connection, job: Job, patience: watchdog.Patience) -> None:
    def ask(status: Status) -> bool:
        connection.send(status)
        return connection.recv()

    set_up_jax()
    watchdog.patience.set(patience)
    with suppress(KeyboardInterrupt):
        try:
            with activity.allowing():
                result: Any = _work(job, ask)
            # The parent has the baseline already, and its class may not pickle from here.
            connection.send(result and result._replace(baseline=None))
        except (InputError, RunError) as error:
            connection.send(error)


def _work(job: Job, ask: Ask) -> Tuned | None:
    return _tune(job, ask) if isinstance(job, Tuning) else _train(job, ask)  # type: ignore[func-returns-value]


def _train(learner: Learner, ask: Ask) -> None:
    if is_control := learner.role != "method":
        ask(Status(0))  # which waits for belief, so the clock starts after it
    steps, compiled_before = 0, compile_seconds()
    worked = time.monotonic() - compiled_before

    def callback(metrics: Metrics) -> None:
        nonlocal steps, worked
        steps, compiled = int(metrics["env_steps"]), compile_seconds()
        before, worked = worked, time.monotonic() - compiled
        times = worked - before, compiled - compiled_before
        if not ask(Status(steps, False, metrics.get("return"), *times)):
            raise StopTraining

    if is_control:
        train_control(learner, callback)
    else:
        learner.train(callback)
    learner.folder.write_config(replace(learner.run.config, budget=Budget(steps=steps)))


def _tune(job: Tuning, ask: Ask) -> Tuned:
    # The cache is named by the baseline's code and actions, so an edited baseline is tuned anew.
    baseline = job.baseline
    own = f"{job.name} {baseline.arguments} {job.family.recipe.on_failure}"
    name = f"{own}{baseline.envelope or ''}".encode()
    digest = hashlib.sha256(source_digest(baseline.code) + job.actions + name).hexdigest()
    file = job.root / "tuning" / f"{digest[:16]}.json"
    played = found if file.exists() and isinstance(found := read_json(file), dict) else {}

    def go_on(steps: int, generations: int) -> bool:
        write_atomically(file, json.dumps(played).encode())
        # Generations that an earlier command played are replayed from the file, without asking.
        is_stored = any(key.startswith(f"{generations + 1} ") for key in played)
        return is_stored or ask(Status(steps, generations < generations_for(baseline)))

    with activity.doing("", deadline=job.deadline):
        tuned = tune(baseline, job.family, job.layout, go_on, played)
    write_atomically(file, json.dumps(played).encode())
    return tuned
