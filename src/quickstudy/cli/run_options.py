"""What the commands that take a RUN share."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from quickstudy.agents.agent import Agent, load
from quickstudy.agents.reopen import reopen_algorithm_class, reopen_family
from quickstudy.cli.environment_options import add_environment_options, claimed, typed_recipe
from quickstudy.cli.parser import Parser
from quickstudy.core.errors import InputError
from quickstudy.core.family import Family
from quickstudy.core.machine import usable_cores
from quickstudy.sampling.layout import LAYOUT_SETTINGS, Layout
from quickstudy.storage.budget import Budget
from quickstudy.storage.config import Config
from quickstudy.storage.folder import RunFolder


class OpenRun(NamedTuple):
    agent: Agent
    family: Family
    layout: Layout


def add_run_options(parser: Parser, *, checkpoint: bool = True) -> None:
    parser.add_argument("run", nargs="?", metavar="RUN", help="a run folder")
    if checkpoint:
        text = "best (the default), last, or an iteration that --keep-every kept"
        parser.add_argument("--checkpoint", metavar="NAME", help=text)
    parser.add_argument("--env", metavar="ENV", help="in place of the run's own environment")
    parser.add_argument("--trust", action="store_true", help="run the code that the run names")
    add_environment_options(parser)


def run_folder(given: Mapping[str, Any]) -> RunFolder:
    if "run" not in given:
        raise InputError("Name a run folder, as in runs/pendulum.")
    return RunFolder(given["run"])


def open_run(given: Mapping[str, Any]) -> OpenRun:
    folder, trusted = run_folder(given), "trust" in given
    config, recipe = folder.read_config(), typed_recipe(given)
    layout = typed_layout(config, given)
    if "workers" not in given and layout.workers and not layout.ray:
        # It may have been trained on a larger machine.
        layout = dataclasses.replace(layout, workers=min(layout.workers, usable_cores()))
    return OpenRun(open_agent(given), reopen_family(config, folder.name, recipe, trusted), layout)


def open_agent(given: Mapping[str, Any]) -> Agent:
    folder = run_folder(given)
    cls = reopen_algorithm_class(folder.read_config(), folder.name, "trust" in given)
    return load(folder.name, checkpoint=given.get("checkpoint", "best"), algorithm=cls)


def typed_layout(config: Config, given: Mapping[str, Any]) -> Layout:
    typed = {name: given[name] for name in LAYOUT_SETTINGS if name in given}
    return claimed(config.layout.relaunched(**typed), Budget(minutes=given.get("minutes")).minutes)
