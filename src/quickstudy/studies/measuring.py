"""A study's proof. The comparison comes first, and the rest as far as the minutes go."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from quickstudy.core import activity
from quickstudy.core.errors import Hang, InputError, RunError, warn
from quickstudy.core.intervals import figure
from quickstudy.proof.baselines.tuning import Tuned
from quickstudy.proof.comparison_results import Comparison, Scored
from quickstudy.proof.findings import Findings, Sweep
from quickstudy.proof.held_out import EvalOptions, detailed_evaluation, fixed_agent
from quickstudy.proof.long_run import TENTHS, FailsLate, LongRun, long_run
from quickstudy.runs.agent import Agent, load
from quickstudy.runs.constant_columns import warn_of_constant_columns
from quickstudy.runs.exporting import ExportOptions, export
from quickstudy.runs.scoring import scored_streams
from quickstudy.runs.storage.folder import RunFolder
from quickstudy.sampling.jax_setup import compile_seconds
from quickstudy.sampling.layout import Layout
from quickstudy.sampling.request import run_key
from quickstudy.studies.clock import TASKS, Clock
from quickstudy.studies.comparison import scored_others
from quickstudy.studies.jobs import Learner
from quickstudy.studies.names import Names
from quickstudy.studies.pictures import (
    DELAY_SWEEP,
    Bench,
    condition_sweeps,
    decay_sweeps,
    jump_trace,
    traces,
)
from quickstudy.studies.results import EXPORTS

_HORIZONS = 10  # of the long run
_OUT_OF_TIME = "There was no time for it. Repeat the command, which keeps the runs."


def measure(
    learners: Sequence[Learner],
    tuned: Sequence[Tuned],
    options: EvalOptions,
    layout: Layout,
    names: Names,
    folder: RunFolder,
    clock: Clock,
) -> tuple[Comparison, Findings]:
    family, seed, findings = learners[0].run.family, options.seed, Findings()
    agents = {each.name: load(each.folder.name) for each in learners}
    like = dataclasses.replace(agents["belief"]._config, layout=layout)
    steps = {name: agent._checkpoint.progress.env_steps for name, agent in agents.items()}
    count, seeds = options.tasks or clock.tasks(), range(seed, seed + 1)
    sizes: dict[str, Any] = {"tasks": count, "episodes": options.episodes or 1}
    usual = dataclasses.replace(options, **sizes, run_for=None)

    unproven = []
    if short := [
        x.baseline.name for x in tuned if not x.is_settled or 0 < x.steps < steps["belief"]
    ]:
        findings.missing["tuning"] = (
            f"The minutes ran out before the gains of {', '.join(short)} had settled, so they may "
            "be short of their best. Repeat the command with more."
        )
        unproven.append(findings.missing["tuning"])
    ours = agents["belief"]
    warn_of_constant_columns(ours.algorithm.actor(ours.state), ours.spec, names.observation)
    _export(ours, names, folder, findings)
    began = time.monotonic() - compile_seconds()

    def scores(options: EvalOptions) -> list[Scored]:
        found = []
        for name, role, run in learners:
            own = detailed_evaluation(agents[name], run.family, options, layout, repeat=seed)
            found.append(Scored(name, role, "belief", [own], steps[name]))
        return found + scored_others(tuned, family, like, seeds, options)

    # A study that has trained always gives a report. So if the tasks that it chose turn out too
    # many, it scores the fewest, however late that is.
    may_shrink = options.tasks is None and count > TASKS[-1]
    try:
        with activity.doing("scoring", deadline=clock.last_moment if may_shrink else math.inf):
            scored = scores(usual)
    except activity.OutOfTime:
        with activity.doing("scoring"):
            scored = scores(dataclasses.replace(usual, tasks=TASKS[-1]))
    result = Comparison.of(scored, seeds, steps["belief"])

    agents |= {x.baseline.name: fixed_agent(x.actor(family), like, family) for x in tuned}
    bench = Bench(agents, [each.baseline.name for each in tuned], family, layout)
    tasks, returns = scored[0].seeds[0].tasks, scored[0].seeds[0].returns.mean(axis=-1)
    aside = clock.tasks_aside(len(tasks), time.monotonic() - compile_seconds() - began)
    typical, worst = int(np.argsort(returns[0])[len(tasks) // 2]), int(returns.min(axis=0).argmin())
    key = run_key(seed, "evaluate", 1 + seed)
    streams = np.concatenate([scored_streams(key, range(n, n + 1), 1) for n in (typical, worst)])

    cases = {"On a typical task": tasks[typical], "On the worst task": tasks[worst]}
    length, ran = options.run_for or _HORIZONS * family.spec.horizon, {}

    failed: dict[str, str] = {}  # why a baseline has no long run

    def run_on() -> None:
        sizes: dict[str, Any] = {"steps": length, "stages": 0, "deterministic": True}

        def run(name: str) -> LongRun:
            return long_run(agents[name], family, layout, tasks[:aside], key, **sizes)

        for name in bench.baselines:
            with _noting(failed, name):
                ran[name] = run(name)
        try:
            ran["belief"] = run("belief")
        except FailsLate as failure:
            if not ran:
                raise
            # The simulator ran on under a baseline, so it is belief that has lost the plant.
            findings.missing["the long run"] = str(failure)
            ran["belief"] = LongRun(length, [None] * TENTHS, [None] * TENTHS, 1.0, 1.0)

    parts: dict[str, Callable[[], None]] = {
        "the long run": run_on,  # the verdict rests on it
        "noise and delay": lambda: findings.decay.extend(decay_sweeps(bench, aside, key)),
        "traces": lambda: findings.traces.extend(traces(bench, names, cases, streams)),
        "the conditions": lambda: findings.sweeps.extend(
            condition_sweeps(bench, tasks[typical], aside, key)
        ),
        "the jump": lambda: findings.traces.append(
            jump_trace(bench, names, tasks, tasks[typical], streams)
        ),
    }
    findings.missing.update(missed(parts, clock.ends))
    methods = (dataclasses.replace(x, long_run=ran.get(x.name)) for x in result.methods)
    cautions = [*_behind_in(findings.decay, bench.baselines)]
    if findings.missing.get("the long run") == _OUT_OF_TIME:
        unproven.append("There was no time for a long run. Repeat the command.")
    elif "belief" not in ran:
        cautions.append("It was not tried past the horizon, since the simulator cannot run on.")
    else:
        cautions += [f"{name} has no long run to compare with. {x}" for name, x in failed.items()]
    if not ours.spec.hides_reward:
        cautions.append("It needs the reward at every step, which a plant may not report.")
    return dataclasses.replace(result, methods=tuple(methods)).judged(cautions, unproven), findings


def _behind_in(sweeps: Sequence[Sweep], baselines: Sequence[str]) -> Iterator[str]:
    """Where a baseline overtakes it. The first point of a sweep has no noise or no delay."""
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


def missed(parts: dict[str, Callable[[], None]], deadline: float) -> dict[str, str]:
    """Measure each in turn. It gives the reason for each that could not be."""
    reasons: dict[str, str] = {}
    for name, part in parts.items():
        try:
            with _noting(reasons, name), activity.doing(f"measuring {name}", deadline=deadline):
                activity.advance()
                part()
        except activity.OutOfTime:
            reasons[name] = _OUT_OF_TIME
    return reasons


@contextmanager
def _noting(reasons: dict[str, str], name: str) -> Iterator[None]:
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
