"""`quickstudy fit`."""

from collections.abc import Sequence
from pathlib import Path

from quickstudy.cli.config_file import ConfigFile, read_config_file, with_known_settings
from quickstudy.cli.options import add_log_options, as_list, typed_column, typed_out, typed_recipe
from quickstudy.cli.parser import Parser, as_json, number
from quickstudy.core.errors import InputError, shell_line
from quickstudy.core.options import flag, flagged_fields
from quickstudy.fitting.fit import MINUTES, REPORT_FILE, fit
from quickstudy.fitting.result import RANGES_FILE
from quickstudy.plants.families import make_family
from quickstudy.plants.recipe import Recipe
from quickstudy.runs.storage import trust
from quickstudy.runs.storage.folder import default_folder

_RECIPE = ("env_arg", "vary", "action_delay", "action_lag", "sensor_bias")


def run(arguments: Sequence[str]) -> str:
    parser = _parser()
    typed = parser.parse(arguments)
    file = read_config_file(typed["config"]) if "config" in typed else ConfigFile()
    file = with_known_settings(file, "fit", parser.flags(), {})
    given, recipe = {**file.settings, **typed}, file.recipe.overlaid(typed_recipe(typed).pinned())
    if others := file.recipe.chosen().keys() - {"env_args", *_RECIPE}:
        raise InputError(f"{file.path} sets {flag(min(others))}, which fit does not have.")
    if recipe.env is None or not (
        logs := as_list(typed.get("logs") or file.settings.get("logs", ()))
    ):
        parser.error("Name a simulator and a log, as in: fit heater.py:Heater monday.csv")
    if "env" not in typed:
        trust.require_trust(trust.environment_code(file.recipe), file.path, "trust" in typed)
    out = typed_out(given) or str(default_folder("fit", recipe.label))
    options = {
        x: given[x] for x in ("time", "minutes", "seed", "workers", "worker_timeout") if x in given
    }
    result = fit(make_family(recipe), logs, column=typed_column(given), out=out, **options)
    trust.remember(trust.environment_code(recipe))
    if "json" in given:
        return as_json({**result.to_dict(), "folder": out})
    study = [
        "quickstudy",
        "study",
        typed.get("env", recipe.env),
        "--config",
        str(Path(out, RANGES_FILE)),
    ]
    return f"{result}\n\nThe report is {Path(out, REPORT_FILE)}. Next: {shell_line(study)}"


def _parser() -> Parser:
    parser = Parser("fit", "ENV LOG.csv ... --vary KEY=BOUNDS [options]")
    text = "file.py:Class, module:factory or a Gymnasium id"
    parser.add_argument("env", nargs="?", metavar="ENV", help=text)
    parser.add_argument("logs", nargs="*", metavar="LOG", help="a CSV file from the plant")
    add_log_options(parser)
    text = f"the most that it may take (default: {MINUTES})"
    parser.add_argument("--minutes", type=number, metavar="X", help=text)
    parser.add_argument("--seed", type=number, metavar="N", help="of the starts (default: 0)")
    parser.add_argument("--out", metavar="DIR", help="a new folder, or a fit to replace")
    parser.add_argument("--config", metavar="FILE", help="a TOML file of these flags")
    parser.add_argument("--trust", action="store_true", help="run the code that --config names")
    text = "processes that run the simulator (default: one for each core)"
    parser.add_argument("--workers", type=number, metavar="N", help=text)
    text = "the seconds after which a step counts as hung"
    parser.add_argument("--worker-timeout", type=number, metavar="X", help=text)
    parser.add_options("environment", Recipe, skip=flagged_fields(Recipe).keys() - set(_RECIPE))
    return parser
