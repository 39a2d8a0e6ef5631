"""Check, train, prove, report and export. The command and `qs.study` both come here."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from quickstudy.belief.algorithm import Belief
from quickstudy.core import activity
from quickstudy.core.activity import Interrupts
from quickstudy.core.errors import InputError, warn
from quickstudy.core.family import Family, as_family
from quickstudy.core.machine import usable_cores
from quickstudy.core.options import checked_value
from quickstudy.core.protocols import TaskFamily
from quickstudy.learning.registry import make_algorithm
from quickstudy.plants.checks.fairness import require_fair
from quickstudy.plants.checks.refusals import require_suitable
from quickstudy.plants.recipe import recipe_of
from quickstudy.plants.transforms.revealed import revealed
from quickstudy.proof.baselines.baseline import Baseline, Given, baselines_of
from quickstudy.proof.baselines.tuning import POOL_TASKS, Tuned
from quickstudy.proof.comparison_results import Comparison, write_comparison
from quickstudy.proof.held_out import EvalOptions, TestSplit
from quickstudy.report.page import write_page
from quickstudy.report.study import study_page
from quickstudy.runs.forecast import Forecast
from quickstudy.runs.memory import require_iteration_within_budget
from quickstudy.runs.storage.config import Budget, Inputs, RunOptions
from quickstudy.runs.storage.folder import STUDY_FILE, RunFolder, default_folder
from quickstudy.runs.timetable import Deadline
from quickstudy.sampling.layout import Layout
from quickstudy.studies.comparison import Learner, prepare, vet
from quickstudy.studies.entrants import entrants_of, line_up
from quickstudy.studies.lockstep import Job, Pace, Tuning, in_lockstep
from quickstudy.studies.measuring import TASKS, ProofCost, measure
from quickstudy.studies.names import column_names
from quickstudy.studies.results import (
    REPORT_FILE,
    finish_replacing,
    read_seconds,
    staged,
    write_seconds,
)

MINUTES = 5
_NEVER = 10**12
_TIMING_SECONDS = 0.5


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
        return _study(family, brief, folder, Deadline(minutes, activity.command_started()))


def _study(family: Family, brief: Brief, folder: RunFolder, whole: Deadline) -> Comparison:
    """`whole` has all the minutes, whatever earlier commands have used of them."""
    layout, baselines = brief.layout, brief.baselines
    if not (folder.path / STUDY_FILE).exists():
        folder.require_unused()
    require_suitable("belief", brief.belief, family)
    require_iteration_within_budget(brief.belief.plan(family.spec), family, brief.budget, layout)
    cost = ProofCost(len(baselines))
    if whole.minutes < math.inf:
        cost = ProofCost.of(Forecast(brief.belief, family, layout, _TIMING_SECONDS), len(baselines))
    _require_time(cost, whole)
    learners = _learners(family, brief, folder)
    names = column_names(family, brief.observation_names, brief.action_names)
    actions = vet(learners, baselines, family, brief.scoring, layout)
    _require_time(cost, whole)  # again, since the checks can take long on a slow simulator

    with Interrupts(), folder.locked():
        # An interrupted proof starts over, so a repeated command needs time for all of it.
        least = min(1.5 * cost.reserve(whole.minutes), whole.left)
        deadline = Deadline(whole.minutes, whole.started, read_seconds(folder), least)
        write_seconds(folder, deadline.spent)
        finish_replacing(folder)
        tuned = _train(learners, actions, brief, folder, deadline, cost)
        with staged(folder) as results:
            given = (brief.scoring, layout, names, results, deadline, cost)
            result, findings = measure(learners, tuned, *given)
            write_comparison(results, result)
            findings.write(results)
            write_page(results.path / REPORT_FILE, study_page(folder, results))
    return result


def _require_time(cost: ProofCost, deadline: Deadline) -> None:
    """Refuse minutes that cannot hold each job's first iteration and the smallest proof."""
    if (forecast := cost.forecast) is None:
        return
    jobs = 3 + cost.baselines
    simulator = jobs * (forecast.opening() + forecast.sampling(warm_up=True))
    simulator += cost.seconds(TASKS[-1]) - cost.fixed
    updates = jobs * forecast.update(warm_up=True) / min(usable_cores(), jobs)
    # A study whose time would go mostly on compiling is not refused, but may overrun.
    if simulator + updates > cost.fixed and not deadline.holds(simulator, updates + cost.fixed):
        text = f"{forecast.in_words(warm_up=True)} With the controls and the proof"
        raise deadline.refusal(simulator, updates + cost.fixed, text)


def _learners(family: Family, brief: Brief, folder: RunFolder) -> list[Learner]:
    """belief and its controls. The family is unchanged, so a baseline still gets the reward."""
    hides_reward = _hides_reward(family, brief, folder)
    # The deployed networks are averages, so the last is as good as a validated one.
    run = RunOptions(brief.scoring.seed, validate_every=_NEVER)
    run = run.resolved(brief.belief.plan(family.spec), family.spec.horizon)
    entries = line_up("belief", family, oracle=_can_reveal(family))
    changes = {"belief": vars(brief.belief) | vars(run)}
    entrants = entrants_of(entries, changes, family, brief.layout, Inputs(), folder)
    learners = prepare(entrants, folder, _NEVER, hides_reward=hides_reward)
    with activity.doing(f"trying {family.name} out"):
        hides_unasked = hides_reward and not family.recipe.hide_reward
        learners[0].run.config.layout.probed(require_fair, family.plain, hides_unasked)
    return learners


def _train(
    learners: Sequence[Learner],
    actions: Mapping[str, np.ndarray],
    brief: Brief,
    folder: RunFolder,
    deadline: Deadline,
    cost: ProofCost,
) -> list[Tuned]:
    """Train the learners, and meanwhile tune the baselines."""
    ends = deadline.end - min(cost.reserve(deadline.minutes), 60 * deadline.minutes / 2)
    # Tuning may take a third of the proof's time, to play its last finalist on the whole pool.
    given = (learners[0].run.family, brief.layout, folder.path, (2 * ends + deadline.latest) / 3)
    tunings = [Tuning(x, *given, actions[x.name].tobytes()) for x in brief.baselines if x.tuned]
    ends -= bool(tunings) * POOL_TASKS * cost.episode
    jobs: list[Job] = [*learners, *tunings]
    steps = brief.budget.steps or math.inf
    pace = Pace(jobs, steps, ends, cost.fixed, lambda: write_seconds(folder, deadline.used()))
    found = in_lockstep(jobs, pace, brief.layout)
    write_seconds(folder, deadline.used(ran_out=pace.steps["belief"] < steps))
    return [
        found[x.name]._replace(baseline=x) if x.tuned else Tuned(x, dict(x.arguments), 0)
        for x in brief.baselines
    ]


def _can_reveal(family: Family) -> bool:
    try:
        revealed(family)
    except InputError as reason:
        warn(f"There is no oracle: {str(reason).partition(' Leave out')[0]}")
        return False
    return True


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
