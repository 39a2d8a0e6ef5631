"""The training loop: iterate, validate, log and save. It is the same for every algorithm."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

from quickstudy.core.activity import Interrupts, OutOfTime
from quickstudy.core.errors import RunError
from quickstudy.core.protocols import Algorithm, Goals
from quickstudy.core.types import Metrics, Steps
from quickstudy.runs.baselines.baseline import Baseline
from quickstudy.runs.own_algorithm import as_metrics, warn_of_another_form
from quickstudy.runs.scoring import validation_scores
from quickstudy.runs.seen_tasks import TrainingCollect
from quickstudy.runs.storage.checkpoint import Checkpoint, require_finite
from quickstudy.runs.storage.config import Config, Progress
from quickstudy.runs.storage.folder import MetricsLog, RunFolder
from quickstudy.runs.timetable import Timetable
from quickstudy.sampling.jax_setup import compile_seconds
from quickstudy.sampling.request import run_key
from quickstudy.sampling.sampler import Sampler

Callback = Callable[[Metrics], object]

_SAVE_SECONDS = 2.0


class StopTraining(Exception):
    """A callback raises this to end the training as a spent budget does."""


class TrainingLoop:
    """`last` is always a finished iteration, so it can be saved whatever interrupts the next."""

    def __init__(
        self,
        algorithm: Algorithm[Any],
        config: Config,
        sampler: Sampler,
        goals: Goals | None,
        demonstrations: Steps | None,
        baseline: Baseline | None,
        folder: RunFolder | None,
        last: Checkpoint,
        best: Checkpoint,
        timetable: Timetable,
    ) -> None:
        self.last, self.best, self._timetable = last, best, timetable
        self._algorithm, self._config, self._sampler = algorithm, config, sampler
        self._goals, self._demonstrations, self._folder = goals, demonstrations, folder
        self._baseline = baseline
        self._clock_origin = time.monotonic() - last.progress.seconds
        self._saved: dict[str, Checkpoint] = {}
        self._saved_at = 0.0

    def run(self, callback: Callback | None) -> None:
        with Interrupts() as interrupts, contextlib.ExitStack() as stack:
            log = None
            if self._folder is not None:
                progress = self.last.progress
                log = MetricsLog(self._folder.path, progress.iteration, progress.env_steps)
                stack.callback(log.close)
            try:
                with interrupts.held():
                    self._save()
                for checkpoint, metrics in self._iterations():
                    with interrupts.held():
                        # Logged first: a resume drops a line whose checkpoint is missing.
                        if log is not None:
                            log.write(metrics)
                        self._accept(checkpoint, metrics.get("validation_return"))
                    try:
                        if callback is not None:
                            callback(dict(metrics))
                    except StopTraining:
                        self._validate_last(metrics)
                        break
            except Exception:
                with contextlib.suppress(RunError), interrupts.held():  # keep the first error
                    self._save()
                raise
            except KeyboardInterrupt:
                with interrupts.held():
                    self._save()
                raise
            with interrupts.held():
                self._save()

    def _iterations(self) -> Iterator[tuple[Checkpoint, Metrics]]:
        budget = self._config.budget
        try:
            if budget.share_used(self.last.progress) < 1:
                self._remeasure_best()
            while budget.share_used(self.last.progress) < 1:
                yield self._iterate()
        except OutOfTime:
            progress = self._timetable.with_time_spent(self.last.progress, ran_out=True)
            self.last = self.last._replace(progress=progress)

    def _iterate(self) -> tuple[Checkpoint, Metrics]:
        run, usage, progress = self._config.run, self._sampler.usage, self.last.progress
        collect = TrainingCollect(
            self._sampler,
            self._config.spec,
            self.last.seen_tasks,
            self._goals,
            self._demonstrations,
            self._baseline,
        )
        before, start, compiled = dataclasses.replace(usage), time.perf_counter(), compile_seconds()
        key = run_key(run.seed, "train", progress.iteration)
        self._sampler._restore(self.last.stream)  # after a validation or a resume
        with self._timetable.training(f"iteration {progress.iteration + 1}", is_iteration=True):
            state, learned = self._algorithm.iterate(self.last.state, collect, key)
        stream = self._sampler._snapshot()
        if not progress.iteration:
            warn_of_another_form(self.last.state, state)
        require_finite(state, f"Iteration {progress.iteration + 1}")

        environment = usage.environment_seconds - before.environment_seconds
        diverged = usage.divergences - before.divergences
        policy = usage.policy_seconds - before.policy_seconds
        update = time.perf_counter() - start - environment - policy
        steps, episodes = usage.env_steps - before.env_steps, usage.episodes - before.episodes
        seconds = max(environment + policy + update - (compile_seconds() - compiled), 0)
        sampling = environment + policy - (usage.compile_seconds - before.compile_seconds)
        sampling = min(max(sampling, 0), seconds)
        self._timetable.record_iteration(sampling, seconds - sampling, steps, episodes)
        progress = dataclasses.replace(
            progress,
            iteration=progress.iteration + 1,
            env_steps=progress.env_steps + steps,
            seconds=time.monotonic() - self._clock_origin,
            stopped_early=bool(learned.get("stopped_early")),
        )
        metrics = as_metrics(learned)

        validates, out_of_time = self._next_steps(progress)
        if validates:
            trained_steps, best = usage.env_steps, progress.best_return
            try:
                metrics["validation_return"] = score = self._validate(state)
                best = score if best is None else max(score, best)
            except OutOfTime:
                out_of_time = True
            progress = dataclasses.replace(
                progress,
                seconds=time.monotonic() - self._clock_origin,
                validation_steps=progress.validation_steps + usage.env_steps - trained_steps,
                best_return=best,
            )
        progress = self._timetable.with_time_spent(progress, ran_out=out_of_time)
        restarts = progress.worker_restarts + usage.worker_restarts - before.worker_restarts
        failures = progress.failures + usage.failures - before.failures
        progress = dataclasses.replace(progress, worker_restarts=restarts, failures=failures)
        metrics = {
            "iteration": progress.iteration,
            "env_steps": progress.env_steps,
            "seconds": progress.seconds,
            **metrics,
            **({"divergences": diverged} if diverged else {}),
            **({"failures": failures} if self._config.recipe.on_failure == "end" else {}),
            "environment_seconds": environment,
            "policy_seconds": policy,
            "update_seconds": update,
            "validation_steps": progress.validation_steps,
            "worker_restarts": progress.worker_restarts,
        }
        return Checkpoint(state, progress, collect.seen, stream), metrics

    def _next_steps(self, progress: Progress) -> tuple[bool, bool]:
        """Whether to validate now, and whether the minutes leave no room to go on after that."""
        every, has_room = self._config.run.validate_every, self._timetable.has_room
        assert every is not None
        is_over = self._config.budget.share_used(progress) >= 1
        is_copy = progress.iteration == 1 and self._baseline is not None
        is_due = progress.iteration % every == 0 or is_copy
        plan = self._algorithm.plan(
            dataclasses.replace(self._sampler.spec, names=self._config.spec.names)
        )
        is_due &= plan.rewarded and not plan.keeps_last
        # One validation alone selects nothing, so the first needs time for a second as well.
        if progress.best_return is None:
            return is_due and has_room(progress, 2), not (is_over or has_room(progress, 0))
        out_of_time = not (is_over or has_room(progress, 1 + is_due))
        return is_due or is_over or out_of_time, out_of_time

    def _validate_last(self, metrics: Metrics) -> None:
        """Or the iterations since the last validation could never be the best."""
        progress = self.last.progress
        if progress.best_return is not None and "validation_return" not in metrics:
            score = self._validate(self.last.state)
            progress = dataclasses.replace(progress, best_return=max(score, progress.best_return))
            self._accept(self.last._replace(progress=progress), score)

    def _remeasure_best(self) -> None:
        """On resuming, the environment may have changed since the best was scored."""
        progress, usage = self.last.progress, self._sampler.usage
        if progress.best_return is not None:
            score = self._validate(self.best.state)
            steps = progress.validation_steps + usage.env_steps
            progress = dataclasses.replace(progress, best_return=score, validation_steps=steps)
            self.last = self.last._replace(progress=progress)

    def _validate(self, state: Any) -> float:
        """The return that training aims at, on the same tasks and random streams every time."""
        run, sampler = self._config.run, self._sampler
        assert run.validation_tasks is not None
        tasks = sampler.draw(run.validation_tasks, run_key(run.seed, "validate", 0), "validation")
        key = run_key(run.seed, "validate", 1)
        with self._timetable.training("validating"):
            scores = validation_scores(self._algorithm, state, sampler, tasks, key)
        return sum(each.aim(sampler.spec.team) for each in scores)

    def _accept(self, checkpoint: Checkpoint, score: float | None) -> None:
        progress, keep_every = checkpoint.progress, self._config.run.keep_every
        # The latest checkpoint is the best until the first validation, and in a tie, which
        # self-play always gives.
        if progress.best_return in (None, score):
            self.best = checkpoint
        self.last = checkpoint
        if self._folder is not None and keep_every and progress.iteration % keep_every == 0:
            self._folder.save(str(progress.iteration), checkpoint)
        if progress.iteration == 1 or time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self._save()

    def _save(self) -> None:
        # Save the best first, so that the last checkpoint never names a best that is not on disk.
        for name, checkpoint in (("best", self.best), ("last", self.last)):
            if self._folder is not None and self._saved.get(name) is not checkpoint:
                self._folder.save(name, checkpoint)
                self._saved[name] = checkpoint
        self._saved_at = time.monotonic()
