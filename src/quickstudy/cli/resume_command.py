"""`quickstudy resume`."""

from collections.abc import Sequence

from quickstudy.cli.options import add_run_options, run_folder, typed_layout, typed_recipe
from quickstudy.cli.parser import Parser
from quickstudy.cli.progress import require_one_budget, train_and_report
from quickstudy.core.options import take_options
from quickstudy.runs.agent import reopen_algorithm_class, reopen_family
from quickstudy.runs.run import prepare_to_resume
from quickstudy.runs.storage import trust
from quickstudy.runs.storage.config import Budget


def run(arguments: Sequence[str]) -> str:
    parser = Parser("resume", "RUN [options]")
    parser.add_options("budget (totals, not increments; default: the run's own)", Budget)
    add_run_options(parser, checkpoint=False)
    given = parser.parse(arguments)

    folder, trusted = run_folder(given), "trust" in given
    config = folder.read_config()
    require_one_budget(given)
    budget, layout = take_options(Budget, given), typed_layout(config, given)
    if trusted:
        trust.remember(trust.baseline_code(config.inputs.baseline))
    cls = reopen_algorithm_class(config, folder.name, trusted)
    family = reopen_family(config, folder.name, typed_recipe(given), trusted)
    return train_and_report(prepare_to_resume(folder, family, cls, budget, layout), "json" in given)
