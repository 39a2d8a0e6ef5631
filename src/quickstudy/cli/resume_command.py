"""`quickstudy resume`."""

import dataclasses
from collections.abc import Sequence
from functools import partial

from quickstudy.agents.agent import restore_algorithm
from quickstudy.agents.reopen import reopen_algorithm_class, reopen_family
from quickstudy.cli.environment_options import typed_recipe
from quickstudy.cli.parser import Parser
from quickstudy.cli.run_options import add_run_options, run_folder, typed_layout
from quickstudy.cli.training_output import train_and_report, typed_budget
from quickstudy.storage.budget import Budget, limits_minutes
from quickstudy.training.start import resume_run


def run(arguments: Sequence[str]) -> str:
    parser = Parser("resume", "RUN [options]")
    parser.add_options("budget (totals, not increments; default: the run's own)", Budget)
    add_run_options(parser, checkpoint=False)
    given = parser.parse(arguments)

    folder, trusted = run_folder(given), "trust" in given
    config = folder.read_config()
    config = dataclasses.replace(
        config, budget=typed_budget(given) or config.budget, layout=typed_layout(config, given)
    )
    algorithm = restore_algorithm(config, reopen_algorithm_class(config, folder.name, trusted))
    family = reopen_family(config, folder.name, typed_recipe(given), trusted)
    training = partial(resume_run, algorithm, config, family, folder)
    asked = limits_minutes(config.budget, algorithm.plan(config.spec))
    return train_and_report(training, config, family, folder, asked, "json" in given)
