"""A study's proof: export, score, and then add the long run and the figures while time lasts."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from quickstudy.core import activity
from quickstudy.core.errors import Hang, InputError, RunError, warn
from quickstudy.core.intervals import figure
from quickstudy.core.tasks import Task
from quickstudy.core.types import TRUE_OBSERVATION, Names
from quickstudy.plants.info_fields import info_shapes
from quickstudy.proof.comparison_results import Comparison
from quickstudy.proof.findings import Findings, Sweep
from quickstudy.proof.held_out import (
    DetailedEvaluation,
    EvalOptions,
    detailed_evaluation,
    fixed_agent,
    specifications_of,
)
from quickstudy.proof.long_run import LongRunFailed, long_run
from quickstudy.proof.margins import margins
from quickstudy.proof.results import Evaluation
from quickstudy.proof.scores import TENTHS, LongRun, Margins, Method
from quickstudy.runs.agent import Agent
from quickstudy.runs.baselines.tuning import Tuned
from quickstudy.runs.constant_columns import warn_of_constant_columns
from quickstudy.runs.exporting import ExportOptions, export
from quickstudy.runs.forecast import Forecast, contention
from quickstudy.runs.scoring import scored_streams
from quickstudy.runs.storage.folder import RunFolder
from quickstudy.runs.timetable import Deadline
from quickstudy.sampling.jax_setup import compile_seconds
from quickstudy.sampling.layout import Layout
from quickstudy.sampling.request import run_key
from quickstudy.sampling.sampler import sampler_for
from quickstudy.studies.comparison import Learner, score
from quickstudy.studies.files import EXPORTS
from quickstudy.studies.hand_over import hand_over_trace
from quickstudy.studies.sweeps import (
    DELAY_SWEEP,
    Bench,
    condition_sweeps,
    jump_trace,
    noise_and_delay_sweeps,
    traces,
)

TASKS = (100, 80, 60, 40, 20, 10, 5)  # a study scores the largest count that it has time for

_HORIZONS = 10  # of the long run
_FEWEST_FIGURE_TASKS, _MOST_FIGURE_TASKS = 5, 20  # tasks in each measurement besides the comparison
_PROOF_SHARE = 0.3  # of the minutes
_FIXED_SECONDS = 20.0  # for compiling, exporting and the page
# With the fewest tasks that can show --risk, one breach spoils the proof. So the controller's
# limits are counted on up to this many times more, in these seconds.
_LIMIT_FACTOR, _LIMIT_SECONDS = 10, 6.0
_STEP_SECONDS = 3e-5  # outside the simulator
# Episodes on each task, not counting baselines: for the scores, and for all the figures together.
_SCORED_EPISODES, _FIGURE_EPISODES, _MARGIN_EPISODES, _LIMIT_EPISODES = 6, 46, 10, 3
_LONG_RUN, _HAND_OVER = "the long run", "the hand-over"
_OUT_OF_TIME = "There was no time for it. Repeat the command, which keeps the runs."


class ProofCost(NamedTuple):
    """Estimates the seconds that the proof takes, which a study reserves out of its minutes."""

    baselines: int
    episode: float = 0.0  # seconds for one episode
    fixed: float = 0.0  # seconds that do not depend on the number of tasks
    forecast: Forecast | None = None  # None without a limit of minutes
    fewest: int = 1  # tasks that can show --risk
    tracks: bool = False
    batch: int = 1  # tasks that are scored at once. A partial batch needs another compilation.

    @classmethod
    def of(cls, forecast: Forecast, baselines: int) -> "ProofCost":
        """A trained controller's episodes are taken to last the whole horizon."""
        load, horizon = contention(), forecast.horizon
        episode = forecast.playing(_MOST_FIGURE_TASKS, 1, 1, horizon) / _MOST_FIGURE_TASKS
        episode += horizon * _STEP_SECONDS * (1 if forecast.is_timed else 2)
        return cls(baselines, load * episode, load * _FIXED_SECONDS, forecast)

    def seconds(self, tasks: int) -> float:
        """To score so many tasks, and make the figures on a fifth of them."""
        few = min(tasks / 5, _MOST_FIGURE_TASKS)
        episodes = tasks * self._scored_episodes + few * self._figure_episodes
        episodes += self.tasks_for_limits(tasks) * _LIMIT_EPISODES
        return self.fixed + episodes * self.episode

    def reserve(self, minutes: float) -> float:
        return self.seconds(self.tasks_within(_PROOF_SHARE * 60 * minutes))

    def tasks_within(self, seconds: float) -> int:
        fitting = (n for n in TASKS if self.seconds(n) <= max(seconds, 1.25 * self.fixed))
        least = math.ceil(self.fewest / self.batch) * self.batch if self.fewest > 1 else 1
        return max(next(fitting, TASKS[-1]), least)

    def tasks_for_limits(self, scored: int) -> int:
        """0 if they would be no more than were `scored`. No breach so far may change this count."""
        cheap = int(_LIMIT_SECONDS / max(_LIMIT_EPISODES * self.episode, 1e-9))
        count = min(_LIMIT_FACTOR * self.fewest, cheap) // self.batch * self.batch
        return count if self.fewest > 1 and count > scored else 0

    def tasks_for_figures(self, scored: int, seconds: float, left: float) -> int:
        """As many as fit in the seconds `left`, given that `scored` tasks took `seconds`."""
        episode = max(seconds, 1e-3) / scored / self._scored_episodes
        left -= self.tasks_for_limits(scored) * _LIMIT_EPISODES * episode
        affordable = (left - self.fixed / 2) / (episode * self._figure_episodes)
        return int(max(min(affordable, scored // 5, _MOST_FIGURE_TASKS), _FEWEST_FIGURE_TASKS))

    @property
    def _scored_episodes(self) -> float:
        return _SCORED_EPISODES + self.baselines

    @property
    def _figure_episodes(self) -> float:
        return _FIGURE_EPISODES * (1 + self.baselines / 2) + self.tracks * _MARGIN_EPISODES * (
            1 + self.baselines
        )


def measure(
    learners: Sequence[Learner],
    tuned: Sequence[Tuned],
    options: EvalOptions,
    layout: Layout,
    names: Names,
    folder: RunFolder,
    deadline: Deadline,
    cost: ProofCost,
) -> tuple[Comparison, Findings]:
    family, findings = learners[0].run.family, Findings()
    agents = {each.name: each.agent() for each in learners}
    ours, count = agents["belief"], cost.tasks_within(deadline.latest - time.monotonic())
    steps = learners[0].folder.progress().env_steps
    if short := [x.baseline.name for x in tuned if not x.is_settled or 0 < x.steps < steps]:
        findings.missing["tuning"] = (
            f"The minutes ran out before the gains of {', '.join(short)} had settled, so they may "
            "be short of their best. Repeat the command with more."
        )
    warn_of_constant_columns(ours.algorithm.actor(ours.state), ours.spec, names.observation)
    _export(ours, names, folder, findings)

    scoring = replace(options, episodes=options.episodes or 1, run_for=None)

    def scores(tasks: int, stop: float) -> tuple[Comparison, DetailedEvaluation]:
        with activity.doing("scoring", deadline=stop):
            sized = replace(scoring, tasks=tasks)
            return score(learners, tuned, family, sized, steps, layout, agents)

    # A study that has trained must give a report. If scoring runs out of time, it starts over with
    # the fewest tasks and no deadline.
    began = time.monotonic() - compile_seconds()
    may_shrink = not options.tasks and count > TASKS[-1]
    try:
        result, scored = scores(options.tasks or count, deadline.cutoff if may_shrink else math.inf)
    except activity.OutOfTime:
        result, scored = scores(TASKS[-1], math.inf)
    tasks, now = scored.tasks, time.monotonic()
    few = cost.tasks_for_figures(len(tasks), now - compile_seconds() - began, deadline.latest - now)

    agents |= {x.baseline.name: fixed_agent(x.actor(family), ours._config, family) for x in tuned}
    key = run_key(options.seed, "evaluate", 1 + options.seed)
    asked = specifications_of(options, ours.spec.names, family)
    bench = Bench(agents, [each.baseline.name for each in tuned], family, layout, names, key, asked)
    found: dict[str, Margins | None] = {}
    returns = scored.returns.mean(axis=-1)
    typical, worst = int(np.argsort(returns[0])[len(tasks) // 2]), int(returns.min(axis=0).argmin())
    streams = np.concatenate([scored_streams(key, range(n, n + 1), 1) for n in (typical, worst)])
    cases = {"On a typical task": tasks[typical], "On the worst task": tasks[worst]}
    runs = _LongRuns(bench, tasks[:few], options.run_for or _HORIZONS * family.spec.horizon)

    def count_limits() -> None:
        nonlocal result
        if not options.tasks and family.varies and (more := cost.tasks_for_limits(len(tasks))):
            counted = detailed_evaluation(
                ours, family, replace(scoring, tasks=more), layout
            ).summary
            first, *others = result.methods
            result = replace(result, methods=(_with_limits(first, counted), *others))

    parts: dict[str, Callable[[], None]] = {
        _LONG_RUN: runs.play,  # the verdict rests on these two
        "the limits": count_limits,
        "the margins": lambda: found.update(_margins(bench, tasks[:few])),
        "noise and delay": lambda: findings.decay.extend(noise_and_delay_sweeps(bench, few)),
        "traces": lambda: findings.traces.extend(traces(bench, cases, streams)),
        _HAND_OVER: lambda: findings.traces.append(hand_over_trace(bench, tasks[typical], streams)),
        "the conditions": lambda: findings.sweeps.extend(
            condition_sweeps(bench, tasks[typical], few)
        ),
        "the jump": lambda: findings.traces.append(
            jump_trace(bench, tasks, tasks[typical], streams)
        ),
    }
    if not tuned:
        del parts[_HAND_OVER]
    findings.missing |= measure_each(parts, deadline.latest)
    result = replace(
        result, methods=tuple(replace(x, margins=found.get(x.name)) for x in result.methods)
    )
    return _judged(result, findings, runs, ours.spec.hides_reward), findings


def _with_limits(method: Method, counted: Evaluation) -> Method:
    curve = tuple(
        replace(stage, limits=other.limits, limit_bounds=other.limit_bounds)
        for stage, other in zip(method.curve, counted.curve, strict=True)
    )
    return replace(method, curve=curve, limits=counted.limits, breached_at=counted.breached_at)


def _margins(bench: Bench, tasks: Sequence[Task]) -> Iterator[tuple[str, Margins | None]]:
    with sampler_for(
        bench.family, bench.layout, info_shapes(bench.family, [TRUE_OBSERVATION])
    ) as sampler:
        for name, agent in bench.only("belief").agents.items():
            actor = agent.algorithm.actor(agent.state)
            yield name, margins(actor, sampler, bench.specifications, tasks, bench.key)


class _LongRuns:
    """The long runs of the baselines and then of belief. A failure keeps the earlier results."""

    def __init__(self, bench: Bench, tasks: Sequence[Task], steps: int) -> None:
        self._bench, self._tasks, self._steps = bench, tasks, steps
        self.ran: dict[str, LongRun] = {}
        self.failed: dict[str, str] = {}  # why a baseline has none

    def play(self) -> None:
        for name in self._bench.baselines:
            with _recording_failure(self.failed, name):
                self._play(name)
        try:
            self._play("belief")
        except LongRunFailed:
            if self.ran:  # the simulator ran on under a baseline, so the fault is belief's
                self.ran["belief"] = LongRun(
                    self._steps, [None] * TENTHS, [None] * TENTHS, 1.0, 1.0
                )
            raise

    def _play(self, name: str) -> None:
        bench = self._bench
        given = (bench.agents[name], bench.family, bench.layout, self._tasks, bench.key)
        self.ran[name] = long_run(
            *given,
            steps=self._steps,
            stages=0,
            deterministic=True,
            specifications=bench.specifications,
        )


def _judged(
    result: Comparison, findings: Findings, runs: _LongRuns, hides_reward: bool
) -> Comparison:
    """Judge the comparison again, now with the long runs and the sweeps."""
    cautions = [*_overtaken(findings.decay, [x.name for x in result.with_role("baseline")])]
    unproven = [*filter(None, [findings.missing.get("tuning")])]
    if findings.missing.get(_LONG_RUN) == _OUT_OF_TIME:
        unproven.append("There was no time for a long run. Repeat the command.")
    elif "belief" not in runs.ran:
        cautions.append("It was not tried past the horizon, since the simulator cannot run on.")
    else:
        cautions += [f"{k} has no long run to compare with. {x}" for k, x in runs.failed.items()]
    if not hides_reward:
        cautions.append("It needs the reward at every step, which a plant may not report.")
    methods = tuple(x.with_long_run(runs.ran.get(x.name)) for x in result.methods)
    return replace(result, methods=methods).judged(cautions, unproven)


def _overtaken(sweeps: Sequence[Sweep], baselines: Sequence[str]) -> Iterator[str]:
    """Where a baseline overtakes belief. The first point of a sweep has no noise or no delay."""
    for sweep, name in itertools.product(sweeps, baselines):
        points = zip(sweep.values, sweep.returns["belief"], sweep.returns[name], strict=True)
        for value, ours, theirs in itertools.islice(points, 1, None):
            if ours < theirs:
                scores = f"{figure(ours)} against {figure(theirs)}"
                yield f"With {_amount(sweep, value)} it is behind {name}: {scores}."
                break


def _amount(sweep: Sweep, value: float) -> str:
    if sweep.name == DELAY_SWEEP:
        return f"{value:g} step{'s' * (value > 1)} of delay"
    return f"sensor noise of {value:g}% of each column's spread"


def measure_each(parts: dict[str, Callable[[], None]], deadline: float) -> dict[str, str]:
    """Measure each part in turn. Returns the reason for each that failed or had no time."""
    reasons: dict[str, str] = {}
    for name, part in parts.items():
        try:
            with (
                _recording_failure(reasons, name),
                activity.doing(f"measuring {name}", deadline=deadline),
            ):
                activity.advance()
                part()
        except activity.OutOfTime:
            reasons[name] = _OUT_OF_TIME
    return reasons


@contextmanager
def _recording_failure(reasons: dict[str, str], name: str) -> Iterator[None]:
    """A measurement that fails is left out, with its reason."""
    try:
        yield
    except Hang:
        raise
    except (InputError, RunError) as reason:
        reasons[name] = str(reason)


def _export(agent: Agent, names: Names, folder: RunFolder, findings: Findings) -> None:
    for files in EXPORTS:
        try:
            with activity.doing(f"writing {files[0]}"):
                export(agent, folder.path / files[0], ExportOptions(), names=names)
            findings.exports += files
        except InputError as reason:
            findings.missing[files[0]] = str(reason)
            warn(f"There is no {files[0]}: {reason}")
