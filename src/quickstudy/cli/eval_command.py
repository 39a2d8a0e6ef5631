"""`quickstudy eval`."""

from collections.abc import Sequence

from quickstudy.cli.options import add_proof_options, add_run_options, open_run, typed_baselines
from quickstudy.cli.parser import Parser, as_json
from quickstudy.cli.progress import evaluation_progress
from quickstudy.core.options import take_options
from quickstudy.proof.evaluate import beside_baselines
from quickstudy.proof.held_out import EvalOptions


def run(arguments: Sequence[str]) -> str:
    parser = Parser("eval", "RUN [options]")
    parser.add_options("evaluation", EvalOptions)
    add_proof_options(parser)
    add_run_options(parser)
    given = parser.parse(arguments)

    options = take_options(EvalOptions, given)
    baselines, (agent, family, layout) = typed_baselines(given), open_run(given)
    with evaluation_progress() as show:
        evaluation = beside_baselines(agent, family, options, layout, baselines, show).summary
    return as_json(evaluation.to_dict()) if "json" in given else str(evaluation)
