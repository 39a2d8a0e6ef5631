"""The evaluation that ends a training command."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager

from quickstudy.agents.agent import Agent
from quickstudy.core.errors import warn
from quickstudy.core.shell import shell_line
from quickstudy.evaluation.closing_sizes import closing_options
from quickstudy.evaluation.held_out import EvalOptions, run_evaluation
from quickstudy.evaluation.results import Evaluation
from quickstudy.storage.budget import Progress
from quickstudy.training.run import Run
from quickstudy.training.timetable import Timetable

# A context for each attempt, which holds the callback for the share of it that is done.
Watch = Callable[[], AbstractContextManager[Callable[[float], None] | None]]


def closing_evaluation(
    run: Run, agent: Agent, progress: Progress, timetable: Timetable, watch: Watch
) -> Evaluation:
    """It has no curve if the minutes ran out. Its failures include those of training."""
    config, family = run.config, run.family

    def evaluate(options: EvalOptions | None) -> Evaluation:
        options = options or closing_options(agent, family, progress.iteration)
        with watch() as show:
            return run_evaluation(agent, family, options, config.layout, show)

    result = timetable.closing(evaluate, progress.iteration)
    if result is None:
        command = shell_line(["quickstudy", "eval", run.folder.name if run.folder else "RUN"])
        warn(f"--minutes ran out during the closing evaluation. To score the run: {command}")
        result = Evaluation(config.algorithm, family.name, "test", False, 0, 0, False, (), None, 0)
    return dataclasses.replace(result, failures=progress.failures + result.failures)
