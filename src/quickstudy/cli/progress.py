"""What the commands say while they train and score, and what `train` and `resume` print."""

import contextlib
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Any

from quickstudy.cli.display import redraw
from quickstudy.cli.parser import as_json
from quickstudy.core import activity
from quickstudy.core.errors import InputError, shell_line, warn
from quickstudy.core.types import Metrics
from quickstudy.proof.held_out import EvalOptions, detailed_evaluation, with_own_specifications
from quickstudy.proof.results import Evaluation
from quickstudy.report.learning import read_history
from quickstudy.runs.run import Run
from quickstudy.runs.scoring import Size
from quickstudy.runs.storage import config
from quickstudy.runs.storage.folder import RunFolder
from quickstudy.runs.timetable import Timetable
from quickstudy.sampling.jax_setup import compile_seconds

_RECENT_ITERATIONS = 20

Show = Callable[[float, str], None]


@contextlib.contextmanager
def progress_display(title: str) -> Iterator[Show]:
    with activity.doing(title) as own:

        def show(share: float, text: str) -> None:
            own.share, own.text = share, text

        yield show
        redraw()


@contextlib.contextmanager
def training_progress(
    limits: config.Budget, seconds_left: Callable[[], float] = lambda: math.inf
) -> Iterator[Callable[[Metrics], None]]:
    """Yields the training callback. `seconds_left` counts down to the command's deadline."""
    recent: deque[tuple[config.Progress, float]] = deque(maxlen=_RECENT_ITERATIONS)
    started = time.monotonic() - compile_seconds()

    with progress_display("starting") as show:

        def report(metrics: Metrics) -> None:
            counts = (int(metrics["iteration"]), int(metrics["env_steps"]))
            now = config.Progress(*counts, metrics["seconds"])
            recent.append((now, time.monotonic() - compile_seconds()))
            if len(recent) > 1:
                (earlier, since), until = recent[0], recent[-1][1]
                iterations, steps = counts[0] - earlier.iteration, counts[1] - earlier.env_steps
            else:  # a resumed run's earlier iterations took about as many steps
                since, until, iterations, steps = started, recent[0][1], 1, counts[1] // counts[0]
            seconds = max(until - since, 1e-3)
            left = limits.seconds_left(now, iterations / seconds, steps / seconds)
            share = min(limits.share_used(now), 1)
            if (bound := seconds_left()) < math.inf:
                left = min(left, bound)
                share = now.seconds / (now.seconds + left + 1e-9)
            returns = (metrics[name] for name in ("return_before", "return") if name in metrics)
            show(
                share,
                f"iteration {now.iteration}  return {' -> '.join(f'{x:.4g}' for x in returns)}  "
                f"{steps / seconds:,.0f} steps/s  {timedelta(seconds=round(min(left, 1e9)))} left",
            )

        yield report


@contextlib.contextmanager
def evaluation_progress() -> Iterator[Callable[[float], None]]:
    with progress_display("evaluating") as show:
        yield lambda share: show(share, f"evaluating {share:.0%}")


def require_one_budget(given: Mapping[str, Any]) -> None:
    if len(given.keys() & {"iterations", "steps", "minutes"}) > 1:
        raise InputError("Give only one of --iterations, --steps and --minutes.")


def announce(title: str, preset: str | None) -> None:
    print(f"Training {title}{f' with the preset {preset}' if preset else ''}", file=sys.stderr)


@contextlib.contextmanager
def repeatable(folder: RunFolder, marker: str, is_named: bool) -> Iterator[None]:
    """On Ctrl-C, say how to go on, once the folder has its `marker` file."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        if (folder.path / marker).exists():
            out = "" if is_named else f" with --out {folder.name}"
            interrupt.add_note(f"The runs are saved. To go on, repeat the command{out}.")
        raise


def train_and_report(run: Run, json: bool) -> str:
    config, folder, timetable = run.config, run.folder, Timetable(closes=True)
    assert folder is not None

    def evaluate(size: Size) -> Evaluation:
        options = EvalOptions(tasks=size.tasks, episodes=size.episodes)
        options = with_own_specifications(options, agent.algorithm)
        with evaluation_progress() as show:
            return detailed_evaluation(agent, run.family, options, config.layout, show).summary

    announce(f"{config.algorithm} on {config.env_name} in {folder.name}", config.preset)
    try:
        with training_progress(config.budget, timetable.seconds_left) as report:
            agent, progress = run.train(report, timetable)
        print(
            f"Trained {progress.iteration} iterations and {progress.env_steps:,} steps in "
            f"{progress.seconds:.0f} s{', and stopped early' * progress.stopped_early}. The "
            f"best checkpoint is iteration {agent._checkpoint.progress.iteration}.",
            file=sys.stderr,
        )
        evaluation = timetable.closing(evaluate, progress.iteration)
    except KeyboardInterrupt as interrupt:
        if folder.holds_run():
            places = {"--ray": config.layout.ray, "--device": config.layout.device}
            flags = [word for name, value in places.items() if value for word in (name, value)]
            command = shell_line(["quickstudy", "resume", folder.name, *flags])
            interrupt.add_note(f"The run is saved. To go on: {command}")
        raise
    if evaluation is None:
        command = shell_line(["quickstudy", "eval", folder.name])
        warn(f"--minutes ran out during the closing evaluation. To score the run: {command}")
        names = config.algorithm, run.family.name, "test"
        evaluation = Evaluation(*names, False, 0, 0, False, (), None, 0)
    evaluation = replace(evaluation, failures=progress.failures + evaluation.failures)
    if json:
        return as_json({**evaluation.to_dict(), "run": folder.name})
    table = f"{evaluation}\n" if evaluation.curve else ""
    if climbing := read_history(folder).climbing():
        longer = ["quickstudy", "resume", folder.name, "--iterations", str(3 * progress.iteration)]
        table += f"{climbing} To go on: {shell_line(longer)}\n"
    return f"{table}The run is in {folder.name}"
