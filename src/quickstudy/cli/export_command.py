"""`quickstudy export`."""

from collections.abc import Sequence

from quickstudy.cli.options import add_run_options, open_agent
from quickstudy.cli.parser import Parser
from quickstudy.core.options import take_options
from quickstudy.plants.recipe import Recipe
from quickstudy.runs.agent import reopen_family
from quickstudy.runs.exporting import ExportOptions, export, new_files


def run(arguments: Sequence[str]) -> str:
    parser = Parser("export", "RUN FILE.onnx|FILE.c [options]", prints_json=False)
    add_run_options(parser, environment=False)
    text = "a new .onnx file, or a new .c file, which gets a .h beside it"
    parser.add_argument("file", nargs="?", metavar="FILE", help=text)
    parser.add_options("the file", ExportOptions)
    given = parser.parse(arguments)
    if "file" not in given:
        parser.error("Name a run and a file, as in: quickstudy export runs/crane crane.onnx.")
    options = take_options(ExportOptions, given)
    new_files(given["file"], options)  # before the slow work

    agent, recipe = open_agent(given), Recipe(given.get("env"))
    return export(
        agent,
        given["file"],
        options,
        lambda: reopen_family(agent._config, given["run"], recipe, "trust" in given),
        given["run"],
    )
