"""`quickstudy export`."""

from collections.abc import Sequence

from quickstudy.cli.options import open_agent
from quickstudy.cli.parser import Parser
from quickstudy.core.options import option_types
from quickstudy.plants.recipe import Recipe
from quickstudy.runs.agent import reopen_family
from quickstudy.runs.exporting import ExportOptions, export, new_files


def run(arguments: Sequence[str]) -> str:
    parser = Parser("export", "RUN FILE.onnx|FILE.c [options]", prints_json=False)
    parser.add_argument("run", nargs="?", metavar="RUN", help="a run folder")
    text = "a new .onnx file, or a new .c file, which gets a .h beside it"
    parser.add_argument("file", nargs="?", metavar="FILE", help=text)
    text = "best (the default), last, or an iteration that --keep-every kept"
    parser.add_argument("--checkpoint", metavar="NAME", help=text)
    parser.add_argument("--env", metavar="ENV", help="to distil on, in place of the run's own")
    parser.add_argument("--trust", action="store_true", help="run the code that the run names")
    parser.add_options("the file", ExportOptions)
    given = parser.parse(arguments)
    if "file" not in given:
        parser.error("Name a run and a file, as in: quickstudy export runs/crane crane.onnx.")
    options = ExportOptions(**{k: given[k] for k in option_types(ExportOptions) if k in given})
    new_files(given["file"], options)  # before the slow work

    agent, recipe = open_agent(given), Recipe(given.get("env"))
    return export(
        agent,
        given["file"],
        options,
        lambda: reopen_family(agent._config, given["run"], recipe, "trust" in given),
        given["run"],
    )
