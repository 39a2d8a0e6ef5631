"""Tell a user whether their environment is fit for training."""

import time
from typing import Any, NamedTuple

import numpy as np

from quickstudy.core.episodes import slot_returns
from quickstudy.core.family import Family
from quickstudy.core.types import SLOW_SECONDS, Rollout
from quickstudy.learning.actors import RandomActor
from quickstudy.learning.registry import builtins_that
from quickstudy.plants.checks.fairness import ending_that_pays
from quickstudy.plants.checks.findings import try_out
from quickstudy.plants.checks.refusals import lacks_bounds
from quickstudy.plants.checks.set_points import tracking_findings
from quickstudy.plants.checks.survey import scenario_warning
from quickstudy.plants.distributions import plain as plain_value
from quickstudy.sampling.jax_setup import set_up_jax
from quickstudy.sampling.layout import Layout
from quickstudy.sampling.request import run_key
from quickstudy.sampling.sampler import sampler_for

_TRIAL_SECONDS, _LONGEST_EPISODE_SECONDS = 1.0, 2.0
_MOST_TRIAL_TASKS, _MOST_TRIAL_SLOTS, _MOST_TRIAL_FLOATS = 20, 20, 10_000_000
_SEEDED = "The same seed and actions give the same episode."
_REFUSED = "Training will refuse it, unless given --allow-no-effect."
_NO_BOUNDS = (
    "An action lacks a bound, so study and the methods that squash their actions will refuse it. "
    "Give each action the actuator's lowest and highest value."
)
_TASKS_DIFFER = "Two tasks give different episodes for the same seed and actions."
_ONE_TASK = (
    'There is only one task. For a meta-learner, give --vary "KEY=uniform(1,5)", or add '
    "sample_tasks and set_task methods."
)


class Finding(NamedTuple):
    topic: str
    ok: bool
    message: str


def check(family: Family, layout: Layout) -> dict[str, Any]:
    """The findings, as a JSON document. An environment that cannot be run at all raises."""
    set_up_jax()
    layout.require_available()
    problems, keys, refusal = try_out(family, layout)
    spec = family.spec
    rollout, steps_per_second, failures, layout = _trial(family, layout)
    if family.has_keys and (problem := layout.probed(ending_that_pays, family.plain)):
        problems.append(("episodes", problem))
    traits = family.traits
    wants_parameters = not keys or not all(key.effect for key in keys.values())
    parameters = family.parameters() if wants_parameters else {}
    hidden_tasks = family.varies and not family.reveals_task
    if unbounded := lacks_bounds(family):
        problems.append(("spaces", _NO_BOUNDS))
    suitable = builtins_that(
        lambda x: (
            (hidden_tasks or not x.needs_tasks)
            and not (unbounded and x.squashes)
            and not x.misfit(*family.spaces, spec.team)
        )
    )
    if layout.ray:
        where = f"on the Ray cluster at {layout.ray}"
    elif family.has_threads:
        where = f"in {max(layout.workers or 1, 1)} of MuJoCo's threads"
    elif family.has_lanes:
        where = "as a vector environment"
    elif family.is_compiled:
        where = "compiled"
    else:
        where = f"in {layout.workers} workers" if layout.workers else "in this process"

    spaces = f"Observations {spec.observation}; actions {spec.action}."
    findings = [
        Finding("spaces", True, spaces if spec.team is None else f"Agents: {spec.team}."),
        Finding("seeding", True, scenario_warning(traits) or _SEEDED),
        Finding("episodes", True, _describe_episodes(rollout, spec.horizon, failures)),
        *([Finding("instances", True, "")] if "instances" in dict(problems) else []),
        Finding("tasks", True, _TASKS_DIFFER if family.varies else _ONE_TASK),
        Finding(
            "speed", True, f"{steps_per_second:,.0f} steps per second with random actions, {where}."
        ),
        *[Finding("tracking", *x) for x in tracking_findings(family, rollout, layout)],
        Finding("algorithms", True, ", ".join(suitable)),
    ]
    if refusal is not None:
        problems.append(("tasks", _REFUSED))
    for index, (topic, _, good_news) in enumerate(findings):
        if messages := [message for about, message in problems if about == topic]:
            facts = [good_news] if topic in ("spaces", "episodes") else []
            if topic == "seeding" and not traits.one_start:  # which its problem would say again
                messages += filter(None, [scenario_warning(traits)])
            findings[index] = Finding(topic, False, " ".join(facts + messages))
    return {
        "env": family.name,
        "fit": all(finding.ok for finding in findings),
        "findings": [finding._asdict() for finding in findings],
        "horizon": spec.horizon,
        "steps_per_second": steps_per_second,
        "algorithms": suitable,
        "keys": {name: key._asdict() for name, key in keys.items()},
        "parameters": {name: _as_json(value) for name, value in parameters.items()},
    }


def _trial(family: Family, layout: Layout) -> tuple[Rollout, float, int, Layout]:
    """Random episodes through the real sampler, as many as take about a second."""
    spec, rows, is_slow = family.spec, family.spec.horizon, False
    cost = family.cost() if family.has_instances else None
    if cost is not None:
        rows = int(np.clip(_LONGEST_EPISODE_SECONDS / max(cost.step_seconds, 1e-7), 1, rows))
    affordable = _MOST_TRIAL_FLOATS / (rows * spec.observation.size)
    if cost is not None:
        seconds = cost.reset_seconds + rows * cost.step_seconds
        affordable = min(affordable, _TRIAL_SECONDS / seconds)
        is_slow = cost.fixed_seconds > SLOW_SECONDS
    count = 2 if is_slow else int(np.clip(affordable, 2, _MOST_TRIAL_TASKS))
    slots = 1 if is_slow else int(np.clip(affordable / count, 1, _MOST_TRIAL_SLOTS))
    layout = layout.resolved(family, _MOST_TRIAL_TASKS * _MOST_TRIAL_SLOTS)  # as in training

    key, actor = run_key(0, "evaluate"), RandomActor(spec)
    with sampler_for(family, layout) as sampler:
        tasks = sampler.draw(count, key)
        if not is_slow:  # start the workers and compile; on the host, the rows do not matter
            sampler.episodes(actor, tasks, key, slots=slots, rows=min(rows, 20) if cost else rows)
        start, earlier = time.perf_counter(), sampler.usage.failures
        rollout = sampler.episodes(actor, tasks, key, slots=slots, rows=rows)
        speed = int(rollout.valid.sum()) / (time.perf_counter() - start)
        return rollout, speed, sampler.usage.failures - earlier, layout


def _as_json(value: Any) -> Any:
    """JSON has no infinity."""
    array = np.asarray(value, object)
    if array.ndim:
        return [_as_json(item) for item in array]
    number = plain_value(array.item())
    return number if np.isfinite(number) else str(number)


def _describe_episodes(rollout: Rollout, horizon: int, failures: int) -> str:
    lengths = rollout.valid.sum(axis=-1)
    ended = int(rollout.terminated.sum())
    limit = f"a limit of {horizon}"
    if (rows := rollout.valid.shape[-1]) < horizon:
        limit += f", cut to {rows} here to save time"
    failed = f"{failures} failed, " * bool(failures)
    span = f"{lengths.min()} to {lengths.max()}" if np.ptp(lengths) else lengths.max()
    return (
        f"{lengths.size} random episodes took {span} steps, with {limit}: "
        f"{failed}{ended - failures} terminated and {lengths.size - ended} were truncated. Their "
        f"mean return was {slot_returns(rollout).mean():.4g}."
    )
