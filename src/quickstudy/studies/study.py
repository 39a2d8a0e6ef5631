"""Check, train, prove, report and export. The command and `qs.study` both come here."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

from quickstudy.belief.algorithm import Belief
from quickstudy.core import activity
from quickstudy.core.activity import Interrupts
from quickstudy.core.errors import InputError, warn
from quickstudy.core.family import Family, as_family
from quickstudy.core.options import checked_value
from quickstudy.core.protocols import TaskFamily
from quickstudy.learning.registry import make_algorithm
from quickstudy.plants.checks.fairness import require_fair
from quickstudy.plants.checks.refusals import require_suitable
from quickstudy.plants.recipe import recipe_of
from quickstudy.proof.baselines.baseline import Baseline, Given, baselines_of
from quickstudy.proof.baselines.tuning import Tuned
from quickstudy.proof.baselines.vetting import try_baseline
from quickstudy.proof.comparison_results import Comparison
from quickstudy.proof.held_out import EvalOptions, TestSplit, require_room_to_score
from quickstudy.proof.limits import Limits
from quickstudy.report.page import write_page
from quickstudy.report.study import study_page
from quickstudy.runs.memory import require_iteration_within_budget
from quickstudy.runs.run import Run, prepare_run
from quickstudy.runs.settings import Settings
from quickstudy.runs.storage.config import Budget, Inputs
from quickstudy.runs.storage.folder import STUDY_FILE, RunFolder, default_folder
from quickstudy.sampling import process
from quickstudy.sampling.layout import Layout, can_use_workers
from quickstudy.sampling.request import numpy_rng, run_key
from quickstudy.studies.clock import Clock
from quickstudy.studies.comparison import require_own_names, write_comparison
from quickstudy.studies.jobs import Tuning, learners
from quickstudy.studies.lockstep import Job, in_lockstep
from quickstudy.studies.measuring import measure
from quickstudy.studies.names import column_names
from quickstudy.studies.results import REPORT_FILE, finish_replacing, staged

MINUTES = 5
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
    give_reward: bool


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
    give_reward: bool = False,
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
        EvalOptions(num_tasks, None, episodes, split, True, seed, limits, run_for),
        Layout(workers, num_envs, worker_timeout),
        observation_names,
        action_names,
        checked_value("give_reward", give_reward, bool),
    )
    folder = RunFolder(out or default_folder("study", recipe.label))
    return run_study(as_family(tasks), brief, folder)


def belief_with(options: Mapping[str, Any]) -> Any:
    if "knows" in options:
        raise InputError("A study trains the oracle and the blind control itself. Drop --knows.")
    return make_algorithm(Belief, options)


def run_study(family: Family, brief: Brief, folder: RunFolder) -> Comparison:
    minutes = brief.budget.minutes if brief.budget else MINUTES
    with brief.layout.patience(minutes):
        return _study(family, brief, folder, minutes)


def _study(family: Family, brief: Brief, folder: RunFolder, minutes: float | None) -> Comparison:
    started, layout, scoring = activity.command_started(), brief.layout, brief.scoring
    if not (folder.path / STUDY_FILE).exists():
        folder.require_unused()
    require_own_names(brief.baselines, ("belief", "blind", "oracle"))
    require_suitable("belief", brief.belief, family)
    require_iteration_within_budget(brief.belief.plan(family.spec), family, brief.budget, layout)
    clock = Clock(minutes, started, family, layout, brief.belief, brief.baselines)
    run = _prepared(family, brief, folder)
    trained = learners(run, folder)
    names = column_names(family, brief.observation_names, brief.action_names)
    _require_scorable(family, brief)
    actions = {x.name: try_baseline(x, family, layout).tobytes() for x in brief.baselines}
    clock.require_enough()

    with Interrupts(), folder.locked():
        clock.start(folder)
        finish_replacing(folder)
        tunings = [
            Tuning(each, family, layout, folder.path, clock.tuning_ends, actions[each.name])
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
        with staged(folder) as results:
            result, findings = measure(trained, tuned, scoring, layout, names, results, clock)
            write_comparison(results, result)
            findings.write(results)
            write_page(results.path / REPORT_FILE, study_page(folder, results))
    return result


def _prepared(family: Family, brief: Brief, folder: RunFolder) -> Run:
    """belief's run. The family is unchanged, so a baseline that takes the reward gets it."""
    # The deployed networks are averages, so the last is as good as a validated one.
    values = {"seed": brief.scoring.seed, "validate_every": _NEVER, "steps": _NEVER}
    settings = Settings.of(brief.belief, brief.layout.settings() | values, Inputs(), None)
    run, hides = prepare_run(settings, family, None), _hides_reward(family, brief, folder)
    config = run.config
    with activity.doing(f"trying {family.name} out"):
        needs_no_reward = hides and not family.recipe.hide_reward
        fingerprint = config.layout.probed(require_fair, family.plain, needs_no_reward)
    config = dataclasses.replace(config, spec=dataclasses.replace(config.spec, hides_reward=hides))
    return dataclasses.replace(run, config=config, fingerprint=fingerprint)


def _hides_reward(family: Family, brief: Brief, folder: RunFolder) -> bool:
    if brief.give_reward and family.recipe.hide_reward:
        raise InputError("--give-reward and --hide-reward contradict each other. Drop one.")
    earlier = RunFolder(folder.path / "belief")
    if brief.give_reward or family.recipe.hide_reward or not earlier.holds_run():
        return not brief.give_reward
    if not (hides := earlier.read_config().spec.hides_reward):
        warn(
            f"{folder.name}'s controller was trained with the reward, and goes on so, as with "
            "--give-reward. For one that does without it, give a new folder with --out."
        )
    return hides


def _require_scorable(family: Family, brief: Brief) -> None:
    """Now, and not once all the training is done."""
    scoring, spec = brief.scoring, family.spec
    family.sample(numpy_rng(run_key(0, "evaluate")), 1, scoring.split or "test")
    require_room_to_score(
        brief.belief.plan(spec), spec, scoring.tasks or 1, scoring.episodes or 1, 1
    )
    Limits(scoring.limit, family)


def _can_be_sent(jobs: Sequence[Job]) -> bool:
    try:
        process.pack(jobs)
    except InputError:
        return False
    return True
