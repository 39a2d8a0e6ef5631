"""What `train` and `resume` share: the progress, the closing evaluation and the result."""

import shlex
import sys
from collections.abc import Callable, Mapping
from typing import Any

from quickstudy.cli.parser import as_json, take_options
from quickstudy.cli.progress import evaluation_progress, training_progress
from quickstudy.core.errors import InputError
from quickstudy.core.protocols import TaskFamily
from quickstudy.runs.agent import Agent
from quickstudy.runs.budget import Budget, Progress
from quickstudy.runs.config import Config
from quickstudy.runs.evaluation import closing_options, run_evaluation
from quickstudy.runs.folder import RunFolder
from quickstudy.runs.loop import Callback


def typed_budget(given: Mapping[str, Any]) -> Budget:
    if len(given.keys() & {"iterations", "steps", "minutes"}) > 1:
        raise InputError("Give only one of --iterations, --steps and --minutes.")
    return take_options(Budget, given)


def train_and_report(
    training: Callable[[Callback], tuple[Agent, Progress]],
    config: Config,
    family: TaskFamily,
    folder: RunFolder,
    json: bool,
) -> str:
    print(f"Training {config.algorithm} on {family.name} in {folder.name}", file=sys.stderr)
    try:
        with training_progress(config.budget) as report:
            agent, progress = training(report)
        print(
            f"Trained {progress.iteration} iterations and {progress.env_steps:,} steps in "
            f"{progress.seconds:.0f} s{', and stopped early' * progress.stopped_early}. The "
            f"best checkpoint is iteration {agent._checkpoint.progress.iteration}.",
            file=sys.stderr,
        )
        with evaluation_progress() as show:
            options = closing_options(agent, family, progress.iteration)
            evaluation = run_evaluation(agent, family, options, agent._config.layout, show)
    except KeyboardInterrupt as interrupt:
        if folder.holds_run():
            places = {"--ray": config.layout.ray, "--device": config.layout.device}
            flags = [word for name, value in places.items() if value for word in (name, value)]
            command = shlex.join(["quickstudy", "resume", folder.name, *flags])
            interrupt.add_note(f"The run is saved. To go on: {command}")
        raise
    if json:
        return as_json({**evaluation.to_dict(), "run": folder.name})
    return f"{evaluation}\nThe run is in {folder.name}"
