"""Check, train, prove, report and export. The command and `qs.study` both come here."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

from quickstudy.algorithms.meta.belief import Belief
from quickstudy.algorithms.registry import make_algorithm
from quickstudy.core import activity
from quickstudy.core.errors import InputError
from quickstudy.core.family import Family, as_family
from quickstudy.core.protocols import TaskFamily
from quickstudy.envs.tasks.recipe import recipe_of
from quickstudy.evaluation.baselines.naming import Baseline, Given, baselines_of
from quickstudy.evaluation.baselines.tuning import Tuned, try_baseline
from quickstudy.evaluation.held_out import EvalOptions, TestSplit, require_room_to_score
from quickstudy.evaluation.limits import Limits
from quickstudy.experiments.comparison import require_own_names, write_comparison
from quickstudy.experiments.comparison_results import Comparison
from quickstudy.pools import process
from quickstudy.report.page import write_page
from quickstudy.report.study.page import study_page
from quickstudy.sampling.layout import Layout, can_use_workers
from quickstudy.sampling.request import numpy_rng
from quickstudy.sampling.run_keys import run_key
from quickstudy.storage.budget import Budget
from quickstudy.storage.folder import STUDY_FILE, RunFolder, default_folder
from quickstudy.storage.inputs import Inputs
from quickstudy.studies.clock import Clock
from quickstudy.studies.jobs import Tuning, learners
from quickstudy.studies.lockstep import Job, in_lockstep
from quickstudy.studies.measuring import measure
from quickstudy.studies.names import column_names
from quickstudy.training.interrupts import Interrupts
from quickstudy.training.run import prepare_run
from quickstudy.training.settings import Settings

REPORT_FILE = "report.html"

_MINUTES = 5
_NEVER = 10**12


class Brief(NamedTuple):
    """What a study is asked for."""

    belief: Belief
    budget: Budget
    baselines: Sequence[Baseline]
    scoring: EvalOptions
    layout: Layout
    observation_names: Sequence[str] | str | None
    action_names: Sequence[str] | str | None


def study(
    tasks: TaskFamily,
    *,
    minutes: float | None = None,
    steps: int | None = None,
    out: str | os.PathLike[str] | None = None,
    seed: int = 0,
    baseline: Given | Sequence[Given] | None = None,
    baseline_arg: Mapping[str, Any] | None = None,
    limit: str | Sequence[str] = (),
    run_for: int | None = None,
    num_tasks: int | None = None,
    episodes: int | None = None,
    split: TestSplit | None = None,
    observation_names: Sequence[str] | None = None,
    action_names: Sequence[str] | None = None,
    workers: int | None = None,
    num_envs: int | None = None,
    worker_timeout: float | None = None,
    **options: Any,
) -> Comparison:
    """Train `Belief(**options)` and its controls, score them beside the baselines, and leave the
    report, the exports and the runs in `out`. Called again, it goes on from where it stopped."""
    recipe, limits = recipe_of(tasks), cast(Any, limit)
    brief = Brief(
        belief_with(options),
        Budget(steps=steps, minutes=minutes),
        baselines_of(baseline, baseline_arg),
        EvalOptions(num_tasks, None, episodes, split, False, seed, limits, run_for),
        Layout(workers, num_envs, worker_timeout),
        observation_names,
        action_names,
    )
    folder = RunFolder(out or default_folder("study", recipe.label))
    return run_study(as_family(tasks), brief, folder)


def belief_with(options: Mapping[str, Any]) -> Any:
    if "knows" in options:
        raise InputError("A study trains the oracle and the blind control itself. Drop --knows.")
    return make_algorithm(Belief, options)


def run_study(family: Family, brief: Brief, folder: RunFolder) -> Comparison:
    started, layout, scoring = activity.command_started(), brief.layout, brief.scoring
    if not (folder.path / STUDY_FILE).exists():
        folder.require_unused()
    require_own_names(brief.baselines, ("belief", "blind", "oracle"))
    # The deployed networks are averages, so the last is as good as a validated one.
    values = {**layout.settings(), "seed": scoring.seed, "validate_every": _NEVER, "steps": _NEVER}
    run = prepare_run(Settings.of(brief.belief, values, Inputs(), None), family, None)
    trained, plan = learners(run, folder), brief.belief.plan(run.config.spec)
    names = column_names(family, brief.observation_names, brief.action_names)
    _require_scorable(family, brief)
    minutes = brief.budget.minutes if brief.budget else _MINUTES
    clock = Clock(minutes, started, family, plan, len(brief.baselines))

    with Interrupts(), folder.locked():
        clock.start(folder)
        deadline = clock.training_ends + (clock.ends - clock.training_ends) / 3
        tunings = [
            Tuning(each, family, layout, folder.path, deadline if minutes else clock.ends)
            for each in brief.baselines
            if each.tuned
        ]
        jobs: list[Job] = [*trained, *tunings]
        in_processes = layout.workers != 0 and can_use_workers(family) and _can_be_sent(jobs)
        found = in_lockstep(jobs, brief.budget.steps, clock, in_processes)
        tuned = [
            found[x.name]._replace(baseline=x) if x.tuned else Tuned(x, dict(x.arguments), 0)
            for x in brief.baselines
        ]
        result, findings = measure(trained, tuned, scoring, layout, names, folder, clock)
        write_comparison(folder, result)
        findings.write(folder)
        write_page(folder.path / REPORT_FILE, study_page(folder))
    return result


def _require_scorable(family: Family, brief: Brief) -> None:
    """Now, and not once all the training is done."""
    scoring, spec = brief.scoring, family.spec
    family.sample(numpy_rng(run_key(0, "evaluate")), 1, scoring.split or "test")
    require_room_to_score(
        brief.belief.plan(spec), spec, scoring.tasks or 1, scoring.episodes or 1, 1
    )
    Limits(scoring.limit, family)
    for baseline in brief.baselines:
        try_baseline(baseline, family, brief.layout)


def _can_be_sent(jobs: Sequence[Job]) -> bool:
    try:
        process.pack(jobs)
    except InputError:
        return False
    return True
