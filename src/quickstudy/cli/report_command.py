"""`quickstudy report`."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from quickstudy.cli.options import (
    add_proof_options,
    add_run_options,
    open_run,
    typed_baselines,
    typed_recipe,
)
from quickstudy.cli.parser import Parser
from quickstudy.cli.progress import evaluation_progress
from quickstudy.core.errors import InputError, RunError, warn
from quickstudy.core.family import Family
from quickstudy.core.options import flag, take_options
from quickstudy.core.specifications import SPECIFICATIONS
from quickstudy.plants.recipe import Recipe
from quickstudy.proof.findings import FINDINGS_FILE
from quickstudy.proof.held_out import EvalOptions
from quickstudy.report.measuring import Measured, measure
from quickstudy.report.page import page, require_writable, write_page
from quickstudy.report.study import study_page
from quickstudy.report.subjects import Compared, Run, read_subject
from quickstudy.runs.agent import reopen_family
from quickstudy.runs.storage.folder import RunFolder
from quickstudy.sampling.layout import Layout

_FILE = "report.html"
# With one of these flags, a run that cannot be evaluated is an error, as the flag may be why.
_MAY_NOT_FIT = {"checkpoint", "split", "stages", "run_for", *SPECIFICATIONS}


def run(arguments: Sequence[str]) -> str:
    parser = _parser()
    given = parser.parse(arguments)
    if "run" not in given:
        parser.error("Name a run or a comparison, as in: report runs/pendulum.")
    names = list(dict.fromkeys([given["run"], *given.get("others", ())]))
    eval_flags = given.keys() - {"run", "others", "out", "no_eval"}
    if "no_eval" in given and eval_flags:
        raise InputError(f"--no-eval plays no episodes, so it takes no {flag(min(eval_flags))}.")
    # Refuse wrong values now, since `_evaluated` would turn their errors into warnings.
    take_options(EvalOptions, given)
    Layout.of(given).require_available()
    typed_baselines(given)

    studies = [name for name in names if (RunFolder(name).path / FINDINGS_FILE).exists()]
    if studies and (len(names) > 1 or eval_flags):
        raise InputError(
            f"{studies[0]} is a study, whose page shows what it measured, and nothing else. To "
            f"change that, repeat the study command, or report on {Path(studies[0], 'belief')}."
        )
    subjects = [] if studies else [read_subject(name) for name in names]
    out = Path(given.get("out", Path(names[0], _FILE) if len(names) == 1 else _FILE)).expanduser()
    file = out.absolute()  # a simulator may change directory
    require_writable(file)
    if studies:
        write_page(file, study_page(RunFolder(studies[0])))
        return f"Wrote {out}"
    alone = len(subjects) == 1
    evaluated = [
        _evaluated(each, given, alone) if isinstance(each, Run) else _with_featured(each, given)
        for each in subjects
    ]
    write_page(file, page(evaluated))
    return f"Wrote {out}"


def _parser() -> Parser:
    parser = Parser("report", "RUN... [--out FILE.html] [options]", prints_json=False)
    text = f"(default: {_FILE}, in the run's folder, or for several in the current one)"
    parser.add_argument("--out", metavar="FILE.html", help=text)
    text = "play no episodes; show only what the folders hold"
    parser.add_argument("--no-eval", action="store_true", help=text)
    parser.add_options("evaluation", EvalOptions)
    add_proof_options(parser)
    add_run_options(parser)
    text = "more runs; any may be a folder that compare wrote"
    parser.add_argument("others", nargs="*", metavar="RUN...", help=text)
    return parser


def _with_featured(compared: Compared, given: Mapping[str, Any]) -> Compared:
    if result := compared.result:  # evaluate on the tasks of the comparison's own scores
        names = ("tasks", "episodes", "deterministic")
        own = {name: getattr(result, name) for name in names} | {"seed": result.seeds[0]}
        given = {**own, **({} if result.split == "test" else {"split": result.split}), **given}
    done = {each.name: _evaluated(each, given, alone=False) for each in compared.featured()}
    runs = {name: [done.get(x.name, x) for x in own] for name, own in compared.runs.items()}
    return compared._replace(runs=runs)


def _evaluated(run: Run, given: Mapping[str, Any], alone: bool) -> Run:
    """A run that cannot be evaluated is still reported, unless the user's options may be why."""
    if "no_eval" in given:
        return run._replace(measured="It was made with --no-eval. Leave that out to evaluate.")
    chosen = typed_recipe(given) != Recipe(None) or given.keys() & _MAY_NOT_FIT
    try:
        return run._replace(measured=_measured(run, given, alone))
    except (InputError, RunError) as error:
        if (chosen and isinstance(error, InputError)) or "baseline" in given:
            raise
        warn(f"{run.name} is reported without an evaluation: {error}")
        return run._replace(measured=str(error))


def _measured(run: Run, given: Mapping[str, Any], alone: bool) -> Measured:
    agent, family, layout = open_run({**given, "run": run.name})
    options = take_options(EvalOptions, given)
    if not alone and not agent.algorithm.plan(agent.spec).stages:  # this run cannot adapt
        options = dataclasses.replace(options, stages=None)
    trained_on: Family | None = family
    if typed_recipe(given) != Recipe(None):
        trained_on = None
        with contextlib.suppress(InputError, RunError):
            trained_on = reopen_family(run.config, run.name, Recipe(None), "trust" in given)
    with evaluation_progress() as show:
        return measure(agent, family, trained_on, options, layout, show, typed_baselines(given))
