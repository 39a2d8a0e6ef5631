"""What `train` and `resume` share: the progress, the closing evaluation and the result."""

import dataclasses
import shlex
import sys
from collections.abc import Mapping
from typing import Any

from quickstudy.cli.parser import as_json
from quickstudy.cli.progress import evaluation_progress, training_progress
from quickstudy.core.errors import InputError, warn
from quickstudy.evaluation.held_out import EvalOptions, closing_options, run_evaluation
from quickstudy.evaluation.results import Evaluation
from quickstudy.training.run import Run
from quickstudy.training.timetable import Timetable


def require_one_budget(given: Mapping[str, Any]) -> None:
    if len(given.keys() & {"iterations", "steps", "minutes"}) > 1:
        raise InputError("Give only one of --iterations, --steps and --minutes.")


def announce(title: str, preset: str | None) -> None:
    print(f"Training {title}{f' with the preset {preset}' if preset else ''}", file=sys.stderr)


def train_and_report(run: Run, json: bool) -> str:
    config, family, folder, timetable = run.config, run.family, run.folder, Timetable(closes=True)
    assert folder is not None

    def evaluate(options: EvalOptions | None) -> Evaluation:
        options = options or closing_options(agent, family, progress.iteration)
        with evaluation_progress() as show:
            return run_evaluation(agent, family, options, agent._config.layout, show)

    announce(f"{config.algorithm} on {family.name} in {folder.name}", config.preset)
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
            command = shlex.join(["quickstudy", "resume", folder.name, *flags])
            interrupt.add_note(f"The run is saved. To go on: {command}")
        raise
    if evaluation is None:
        command = shlex.join(["quickstudy", "eval", folder.name])
        warn(f"--minutes ran out during the closing evaluation. To score the run: {command}")
        evaluation = Evaluation(
            config.algorithm, family.name, "test", False, 0, 0, False, (), None, 0
        )
    evaluation = dataclasses.replace(evaluation, failures=progress.failures + evaluation.failures)
    if json:
        return as_json({**evaluation.to_dict(), "run": folder.name})
    table = f"{evaluation}\n" if evaluation.curve else ""
    return f"{table}The run is in {folder.name}"
