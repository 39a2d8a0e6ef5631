"""A study from start to end: check, train, score, export and write the report.

The command and `qs.study` both call `run_study`. "The proof" is everything after training.
"""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from quickstudy.belief.algorithm import Belief
from quickstudy.core import activity
from quickstudy.core.activity import Interrupts
from quickstudy.core.errors import InputError, warn
from quickstudy.core.family import Family, as_family
from quickstudy.core.machine import usable_cores
from quickstudy.core.options import checked_value, worked_out
from quickstudy.core.protocols import TaskFamily
from quickstudy.core.types import Names
from quickstudy.learning.registry import make_algorithm
from quickstudy.plants.checks.fairness import require_fair
from quickstudy.plants.checks.refusals import require_suitable
from quickstudy.plants.column_names import column_names
from quickstudy.plants.recipe import recipe_of
from quickstudy.plants.transforms.revealed import revealed
from quickstudy.proof.comparison_results import Comparison, write_comparison
from quickstudy.proof.held_out import EvalOptions, TestSplit, fewest_tasks
from quickstudy.report.page import write_page
from quickstudy.report.study import study_page
from quickstudy.runs.baselines.baseline import Baseline, Given, baselines_of
from quickstudy.runs.baselines.tuning import POOL_TASKS, Tuned
from quickstudy.runs.forecast import Forecast, iteration_steps, paced
from quickstudy.runs.memory import require_iteration_within_budget
from quickstudy.runs.scoring import scoring_batch
from quickstudy.runs.storage.config import Budget, Inputs, RunOptions
from quickstudy.runs.storage.folder import STUDY_FILE, RunFolder, default_folder
from quickstudy.runs.timetable import Deadline
from quickstudy.sampling.layout import Layout
from quickstudy.studies.comparison import Learner, check_before_training, prepare
from quickstudy.studies.entrants import entrants_of, line_up
from quickstudy.studies.files import (
    REPORT_FILE,
    finish_replacing,
    read_seconds,
    staged,
    write_seconds,
)
from quickstudy.studies.lockstep import Job, Pace, Tuning, in_lockstep
from quickstudy.studies.measuring import TASKS, ProofCost, measure

MINUTES = 5
_UNLIMITED = 10**12
_TIMING_SECONDS = 0.5
_VALIDATION_SHARE = 1 / 8  # of the training steps, at most


class StudyRequest(NamedTuple):
    belief: Belief
    budget: Budget
    baselines: Sequence[Baseline]
    scoring: EvalOptions  # it has the specifications too, since a repeated study may add limits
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
    report, the exports and the runs in `out`. A second call resumes the study in `out`."""
    recipe, belief = recipe_of(tasks), belief_with(options)
    request = StudyRequest(
        belief,
        Budget(steps=steps, minutes=minutes),
        baselines_of(baseline, baseline_arg),
        EvalOptions(num_tasks, None, episodes, split, True, seed, run_for, **belief.specified()),
        Layout(workers, num_envs, worker_timeout),
        observation_names,
        action_names,
        checked_value("give_reward", give_reward, bool),
    )
    folder = RunFolder(out or default_folder("study", recipe.label))
    return run_study(as_family(tasks), request, folder)


def belief_with(options: Mapping[str, Any]) -> Any:
    if "knows" in options:
        raise InputError("A study trains the oracle and the blind control itself. Drop --knows.")
    return make_algorithm(Belief, options)


def run_study(family: Family, request: StudyRequest, folder: RunFolder) -> Comparison:
    minutes = request.budget.minutes if request.budget else MINUTES
    with request.layout.patience(minutes):
        return _study(family, request, folder, Deadline(minutes, activity.command_started()))


def _study(family: Family, request: StudyRequest, folder: RunFolder, whole: Deadline) -> Comparison:
    """`whole` has all the minutes, whatever earlier commands have used of them."""
    belief, layout = request.belief, request.layout
    if not (folder.path / STUDY_FILE).exists():
        folder.require_unused()
    require_suitable("belief", belief, family)
    names = trained_names = column_names(family, request.observation_names, request.action_names)
    if (earlier := RunFolder(folder.path / "belief")).holds_run():
        config = earlier.read_config()
        belief = _with_recorded_limits(
            worked_out(belief, family.spec, config.options), config.options
        )
        trained_names = config.spec.names or names
    belief = belief.tracking(family.set_points, trained_names)
    request = request._replace(scoring=request.scoring.tracking(family.set_points, names))
    belief = worked_out(paced(belief, family, request.budget, layout), family.spec)
    baselines = [
        x.held_like(belief, replace(family.spec, names=trained_names)) for x in request.baselines
    ]
    request = request._replace(belief=belief, baselines=baselines)
    require_iteration_within_budget(belief.plan(family.spec), family, request.budget, layout)
    cost = ProofCost(len(baselines))
    if whole.minutes < math.inf:
        cost = ProofCost.of(Forecast(belief, family, layout, _TIMING_SECONDS), len(baselines))
    cost = cost._replace(
        fewest=fewest_tasks(request.scoring),
        tracks=bool(belief.track),
        batch=scoring_batch(belief.plan(family.spec)),
    )
    _require_time(cost, whole)
    learners = _learners(family, request, folder, trained_names)
    actions = check_before_training(learners, baselines, family, request.scoring, layout)
    _require_time(cost, whole)  # again, since the checks can take long on a slow simulator

    with Interrupts(), folder.locked():
        # An interrupted proof starts over, so a repeated command needs time for all of it.
        least = min(1.5 * cost.reserve(whole.minutes), whole.left)
        deadline = Deadline(whole.minutes, whole.started, read_seconds(folder), least)
        write_seconds(folder, deadline.spent)
        finish_replacing(folder)
        tuned = _train(learners, actions, request, folder, deadline, cost)
        with staged(folder) as results:
            given = (request.scoring, layout, names, results, deadline, cost)
            result, findings = measure(learners, tuned, *given)
            write_comparison(results, result)
            findings.write(results)
            write_page(results.path / REPORT_FILE, study_page(folder, results))
    return result


def _with_recorded_limits(belief: Belief, recorded: Mapping[str, Any]) -> Belief:
    """A study that goes on may be given other limits. Its controller was built for the first."""
    limits = tuple(recorded.get("limit", ()))
    if new := [each for each in belief.limit if each not in limits]:
        warn(f"{new[0]} is judged, but not trained for. For that, give a new folder with --out.")
    return replace(belief, limit=limits, risk=recorded.get("risk"))


def _require_time(cost: ProofCost, deadline: Deadline) -> None:
    """Refuse minutes that cannot hold each job's first iteration and the smallest proof."""
    if (forecast := cost.forecast) is None:
        return
    jobs = 3 + cost.baselines
    simulator = jobs * (forecast.opening() + forecast.sampling(warm_up=True))
    simulator += cost.seconds(TASKS[-1]) - cost.fixed
    updates = jobs * forecast.update(warm_up=True) / min(usable_cores(), jobs)
    # A study whose time would go mostly on compiling is not refused, but may overrun.
    if simulator + updates > cost.fixed and not deadline.fits(simulator, updates + cost.fixed):
        text = f"{forecast.in_words(warm_up=True)} With the controls and the proof"
        raise deadline.refusal(simulator, updates + cost.fixed, text)


def _learners(
    family: Family, request: StudyRequest, folder: RunFolder, names: Names
) -> list[Learner]:
    """belief and its controls. Only their spec hides the reward, so a baseline still gets it."""
    hides_reward = _hides_reward(family, request, folder)
    plan, horizon = request.belief.plan(family.spec), family.spec.horizon
    run = RunOptions(request.scoring.seed).resolved(plan, horizon)
    earlier = RunFolder(folder.path / "belief")
    if earlier.holds_run():
        run = replace(earlier.read_config().run, seed=run.seed)
    else:
        steps = (run.validation_tasks or 0) * (plan.stages + 1) * horizon / _VALIDATION_SHARE
        run = replace(run, validate_every=math.ceil(steps / iteration_steps(plan, horizon, False)))
    entries = line_up("belief", family, oracle=_can_reveal(family))
    changes = {"belief": vars(request.belief) | vars(run)}
    entrants = entrants_of(entries, changes, family, request.layout, Inputs(), folder)
    probe = partial(require_fair, needs_no_reward=hides_reward and not family.recipe.hide_reward)
    ours, *controls = prepare(
        entrants, folder, _UNLIMITED, hides_reward=hides_reward, probe=probe, names=names
    )
    teacher = next(iter(request.baselines), None)
    return [ours._replace(run=replace(ours.run, baseline=teacher)), *controls]


def _train(
    learners: Sequence[Learner],
    actions: Mapping[str, np.ndarray],
    request: StudyRequest,
    folder: RunFolder,
    deadline: Deadline,
    cost: ProofCost,
) -> list[Tuned]:
    """Train the learners, and meanwhile tune the baselines."""
    ends = deadline.end - min(cost.reserve(deadline.minutes), 60 * deadline.minutes / 2)
    # After its last generation, a tuning plays its best gains on the whole pool of tasks. Training
    # ends earlier by that much, and the tuning is stopped a third of the way into the proof's time.
    given = (learners[0].run.family, request.layout, folder.path, (2 * ends + deadline.latest) / 3)
    tunings = [Tuning(x, *given, actions[x.name].tobytes()) for x in request.baselines if x.tuned]
    ends -= bool(tunings) * POOL_TASKS * cost.episode
    jobs: list[Job] = [*learners, *tunings]
    steps = request.budget.steps or math.inf
    pace = Pace(jobs, steps, ends, cost.fixed, lambda: write_seconds(folder, deadline.used()))
    found = in_lockstep(jobs, pace, request.layout)
    write_seconds(folder, deadline.used(ran_out=pace.steps["belief"] < steps))
    return [
        found[x.name]._replace(baseline=x) if x.tuned else Tuned(x, dict(x.arguments), 0)
        for x in request.baselines
    ]


def _can_reveal(family: Family) -> bool:
    try:
        revealed(family)
    except InputError as reason:
        warn(f"There is no oracle: {str(reason).partition(' Leave out')[0]}")
        return False
    return True


def _hides_reward(family: Family, request: StudyRequest, folder: RunFolder) -> bool:
    if request.give_reward and family.recipe.hide_reward:
        raise InputError("--give-reward and --hide-reward contradict each other. Drop one.")
    earlier = RunFolder(folder.path / "belief")
    if request.give_reward or family.recipe.hide_reward or not earlier.holds_run():
        return not request.give_reward
    if not (hides := earlier.read_config().spec.hides_reward):
        warn(
            f"{folder.name}'s controller was trained with the reward, and goes on so, as with "
            "--give-reward. For one that does without it, give a new folder with --out."
        )
    return hides
