"""`quickstudy eval`."""

from collections.abc import Sequence

from quickstudy.cli.parser import Parser, as_json
from quickstudy.cli.progress import evaluation_progress
from quickstudy.cli.run_options import add_run_options, open_run
from quickstudy.core.settings import take_options
from quickstudy.evaluation.held_out import EvalOptions, run_evaluation


def run(arguments: Sequence[str]) -> str:
    parser = Parser("eval", "RUN [options]")
    parser.add_options("evaluation", EvalOptions)
    add_run_options(parser)
    given = parser.parse(arguments)

    options = take_options(EvalOptions, given)
    agent, family, layout = open_run(given)
    with evaluation_progress() as show:
        evaluation = run_evaluation(agent, family, options, layout, show)
    return as_json(evaluation.to_dict()) if "json" in given else str(evaluation)
