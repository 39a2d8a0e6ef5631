"""`quickstudy study`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from quickstudy.belief.algorithm import Belief
from quickstudy.cli.config_file import ConfigFile, read_config_file, with_known_settings
from quickstudy.cli.options import (
    add_environment_options,
    add_proof_options,
    claimed,
    listed_baselines,
    typed_baselines,
    typed_out,
    typed_recipe,
)
from quickstudy.cli.parser import Parser, as_json, number
from quickstudy.cli.progress import repeatable
from quickstudy.core.errors import InputError
from quickstudy.core.options import checked_value, field_names, flag, take_options
from quickstudy.plants.checks.refusals import refuse_ignored
from quickstudy.plants.families import make_family
from quickstudy.proof.data_sheet import data_sheet
from quickstudy.proof.held_out import EvalOptions
from quickstudy.proof.wording import aligned
from quickstudy.report.subjects import read_study
from quickstudy.report.summary import study_summary
from quickstudy.runs.storage import trust
from quickstudy.runs.storage.config import Budget
from quickstudy.runs.storage.folder import STUDY_FILE, RunFolder, default_folder
from quickstudy.sampling.layout import Layout
from quickstudy.studies.files import REPORT_FILE
from quickstudy.studies.study import MINUTES, StudyRequest, belief_with, run_study

_REFUSED = ("reveal_task", "ray", "device", "multi_agent", "discount_rate")


def run(arguments: Sequence[str]) -> str:
    parser = _parser()
    typed = parser.parse(arguments)
    file = read_config_file(typed["config"]) if "config" in typed else ConfigFile()
    if file.options:
        raise InputError(f"{file.path} is a run's. A study's --config is a TOML file of its flags.")
    file = with_known_settings(file, "study", parser.flags(), {})
    given, recipe = {**file.settings, **typed}, file.recipe.overlaid(typed_recipe(typed).pinned())
    if recipe.env is None:
        parser.error('Name a simulator, as in: study sim.py:Oven --vary "power=uniform(600,2400)".')
    if refused := [name for name in _REFUSED if name in given or getattr(recipe, name, None)]:
        raise InputError(f"study takes no {flag(refused[0])}. Leave it out, or use compare.")
    for code in _named_by(file, typed):
        trust.require_trust(code, file.path, "trust" in typed)

    options = {name: given[name] for name in field_names(Belief) if name in given}
    budget = Budget(steps=given.get("steps"), minutes=given.get("minutes"))
    request = StudyRequest(
        belief_with(options),
        budget,
        typed_baselines(given),
        take_options(EvalOptions, given),
        claimed(Layout.of(given), budget.minutes if budget else MINUTES),
        given.get("observation_names"),
        given.get("action_names"),
        checked_value("give_reward", given.get("give_reward", False), bool),
    )
    folder = RunFolder(typed_out(given) or default_folder("study", recipe.label))
    family = make_family(recipe)
    refuse_ignored(options, request.belief, family)
    with repeatable(folder, STUDY_FILE, "out" in given):
        result = run_study(family, request, folder)
    if "json" in given:
        return as_json({**result.to_dict(), "folder": folder.name})
    study = read_study(folder)
    words, files = study_summary(study), ", ".join(study.findings.exports)
    where = f"The report is {Path(folder.name, REPORT_FILE)}{f', beside {files}' * bool(files)}."
    sheet = data_sheet(result.methods)
    lines = [
        result.table(),
        "",
        *[aligned(sheet), ""] * bool(sheet),
        words.headline,
        *words.lines,
        "",
        *words.advice,
        where,
    ]
    return "\n".join(map(str, lines))


def _named_by(file: ConfigFile, typed: dict[str, Any]) -> list[trust.NamedCode | None]:
    """The code that the file would run, and that the command itself does not name."""
    found = [] if "env" in typed else [trust.environment_code(file.recipe)]
    own = {} if "baseline" in typed else file.settings
    return found + [trust.baseline_code(each) for each in listed_baselines(own)]


def _parser() -> Parser:
    parser = Parser("study", "ENV [--vary KEY=DIST] [--baseline FILE.py:NAME] [options]")
    text = "file.py:Class, module:factory, a Gymnasium id or a built-in family"
    parser.add_argument("env", nargs="?", metavar="ENV", help=text)
    text = "for the whole command (default: 5, unless --steps is given)"
    parser.add_argument("--minutes", type=number, metavar="X", help=text)
    parser.add_argument("--steps", type=number, metavar="N", help="of training")
    parser.add_argument("--seed", type=number, metavar="N", help="of everything (default: 0)")
    text = "a new folder, or a study to go on with (default: under runs/)"
    parser.add_argument("--out", metavar="DIR", help=text)
    parser.add_argument("--config", metavar="FILE", help="a TOML file of these flags")
    parser.add_argument("--trust", action="store_true", help="run the code that --config names")
    for part in ("observation", "action"):
        text = f"of the {part}'s columns, with commas between them (default: the simulator's own)"
        parser.add_argument(f"--{part}-names", nargs="+", metavar="NAMES", help=text)
    text = "let the controller see the reward, if your plant reports one"
    parser.add_argument("--give-reward", action="store_true", help=text)
    add_proof_options(parser, run_for=" (default: 10 horizons, on a fifth of the tasks)")
    group = parser.add_options(
        "scoring", EvalOptions, skip={"tasks", "episodes", "stages", "deterministic", "seed"}
    )
    text = "tasks to score (default: 100, or as many as there is time for)"
    group.add_argument("--tasks", type=number, metavar="N", help=text)
    group.add_argument("--episodes", type=number, metavar="N", help="on each task (default: 1)")
    add_environment_options(parser)
    parser.add_options("belief", Belief, skip={"knows"})
    parser.hide(_REFUSED)
    return parser
