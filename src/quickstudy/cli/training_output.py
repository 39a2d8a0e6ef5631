"""What `train` and `resume` share: the progress, the closing evaluation and the result."""

import sys
from collections.abc import Mapping
from typing import Any

from quickstudy.cli.parser import as_json
from quickstudy.cli.progress import evaluation_progress, training_progress
from quickstudy.core.errors import InputError
from quickstudy.core.shell import shell_line
from quickstudy.report.history import read_history
from quickstudy.training.closing import closing_evaluation
from quickstudy.training.run import Run
from quickstudy.training.timetable import Timetable


def require_one_budget(given: Mapping[str, Any]) -> None:
    if len(given.keys() & {"iterations", "steps", "minutes"}) > 1:
        raise InputError("Give only one of --iterations, --steps and --minutes.")


def announce(title: str, preset: str | None) -> None:
    print(f"Training {title}{f' with the preset {preset}' if preset else ''}", file=sys.stderr)


def train_and_report(run: Run, json: bool) -> str:
    config, folder, timetable = run.config, run.folder, Timetable(closes=True)
    assert folder is not None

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
        evaluation = closing_evaluation(run, agent, progress, timetable, evaluation_progress)
    except KeyboardInterrupt as interrupt:
        if folder.holds_run():
            places = {"--ray": config.layout.ray, "--device": config.layout.device}
            flags = [word for name, value in places.items() if value for word in (name, value)]
            command = shell_line(["quickstudy", "resume", folder.name, *flags])
            interrupt.add_note(f"The run is saved. To go on: {command}")
        raise
    if json:
        return as_json({**evaluation.to_dict(), "run": folder.name})
    table = f"{evaluation}\n" if evaluation.curve else ""
    if climbing := read_history(folder).climbing():
        longer = ["quickstudy", "resume", folder.name, "--iterations", str(3 * progress.iteration)]
        table += f"{climbing} To go on: {shell_line(longer)}\n"
    return f"{table}The run is in {folder.name}"
