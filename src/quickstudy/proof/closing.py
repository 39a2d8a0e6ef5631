"""The evaluation that ends a training command."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager

from quickstudy.core.errors import shell_line, warn
from quickstudy.proof.held_out import EvalOptions, run_evaluation
from quickstudy.proof.results import Evaluation
from quickstudy.runs.agent import Agent
from quickstudy.runs.closing_sizes import Size, closing_size
from quickstudy.runs.run import Run
from quickstudy.runs.storage.config import Progress
from quickstudy.runs.timetable import Timetable

# A context for each attempt, which holds the callback for the share of it that is done.
Watch = Callable[[], AbstractContextManager[Callable[[float], None] | None]]


def closing_evaluation(
    run: Run, agent: Agent, progress: Progress, timetable: Timetable, watch: Watch
) -> Evaluation:
    """It has no curve if the minutes ran out. Its failures include those of training."""
    config, family = run.config, run.family

    def evaluate(size: Size | None) -> Evaluation:
        size = size or closing_size(agent.algorithm.plan(agent.spec), family, progress.iteration)
        options = EvalOptions(tasks=size.tasks, episodes=size.episodes)
        with watch() as show:
            return run_evaluation(agent, family, options, config.layout, show)

    result = timetable.closing(evaluate, progress.iteration)
    if result is None:
        command = shell_line(["quickstudy", "eval", run.folder.name if run.folder else "RUN"])
        warn(f"--minutes ran out during the closing evaluation. To score the run: {command}")
        result = Evaluation(config.algorithm, family.name, "test", False, 0, 0, False, (), None, 0)
    return dataclasses.replace(result, failures=progress.failures + result.failures)
