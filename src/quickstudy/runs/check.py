"""Tell a user whether their environment is fit for training."""

import time
from typing import Any, NamedTuple

import numpy as np

from quickstudy.algorithms.registry import ALGORITHMS
from quickstudy.core.episodes import slot_returns
from quickstudy.core.protocols import BatchTasks, HostTasks, TaskFamily
from quickstudy.core.types import Rollout
from quickstudy.envs.revealed import unrevealed
from quickstudy.nets.actors import RandomActor
from quickstudy.runs.keys import run_key
from quickstudy.runs.vetting import vet
from quickstudy.sampling.jax_setup import set_up_jax
from quickstudy.sampling.layout import Layout
from quickstudy.sampling.sampler import sampler_for

_TRIAL_SECONDS = 1.0
_MOST_TRIAL_TASKS, _MOST_TRIAL_SLOTS, _MOST_TRIAL_FLOATS = 20, 20, 10_000_000
_TASKS_DIFFER = "Two tasks give different episodes for the same seed and actions."
_ONE_TASK = (
    "There is only one task. For a meta-learner, give --vary 'KEY=uniform(1,5)', or add "
    "sample_tasks and set_task methods."
)


class Finding(NamedTuple):
    topic: str
    ok: bool
    message: str


def check(family: TaskFamily, layout: Layout) -> dict[str, Any]:
    """The findings, as a JSON document. An environment that cannot be run at all raises."""
    set_up_jax()
    layout.require_available()
    problems = vet(family, layout)
    rollout, steps_per_second, layout = _trial(family, layout)
    spec = family.spec
    hidden_tasks = family.varies and unrevealed(family) is family
    suitable = [
        name
        for name, each in ALGORITHMS.items()
        if (hidden_tasks or not each.needs_tasks) and not each.misfit(*family.spaces, spec.team)
    ]
    if layout.ray:
        where = f"on the Ray cluster at {layout.ray}"
    elif isinstance(family, BatchTasks):
        where = f"in {max(layout.workers or 1, 1)} of MuJoCo's threads"
    elif not isinstance(family, HostTasks):
        where = "compiled"
    else:
        where = f"in {layout.workers} workers" if layout.workers else "in this process"

    spaces = f"Observations {spec.observation}; actions {spec.action}."
    findings = [
        Finding("spaces", True, spaces if spec.team is None else f"Agents: {spec.team}."),
        Finding("seeding", True, "The same seed and actions give the same episode."),
        Finding("episodes", True, _describe_episodes(rollout, spec.horizon)),
        Finding("tasks", True, _TASKS_DIFFER if family.varies else _ONE_TASK),
        Finding(
            "speed", True, f"{steps_per_second:,.0f} steps per second with random actions, {where}."
        ),
        Finding("algorithms", True, ", ".join(suitable)),
    ]
    if family.varies and any(topic == "seeding" for topic, _ in problems):
        problems.append(("tasks", "Whether they differ cannot be told until seeding works."))
    for index, (topic, _, good_news) in enumerate(findings):
        if messages := [message for about, message in problems if about == topic]:
            facts = [good_news] if topic == "episodes" else []
            findings[index] = Finding(topic, False, " ".join(facts + messages))
    return {
        "env": family.name,
        "fit": all(finding.ok for finding in findings),
        "findings": [finding._asdict() for finding in findings],
        "horizon": spec.horizon,
        "steps_per_second": steps_per_second,
        "algorithms": suitable,
    }


def _trial(family: TaskFamily, layout: Layout) -> tuple[Rollout, float, Layout]:
    """Random episodes through the real sampler, as many as take about a second."""
    spec = family.spec
    affordable = _MOST_TRIAL_FLOATS / (spec.horizon * spec.observation.size)
    if isinstance(family, HostTasks):
        affordable = min(affordable, _TRIAL_SECONDS / (spec.horizon * family.cost().step_seconds))
    count = int(np.clip(affordable, 2, _MOST_TRIAL_TASKS))
    slots = int(np.clip(affordable / count, 1, _MOST_TRIAL_SLOTS))
    layout = layout.resolved(family, _MOST_TRIAL_TASKS * _MOST_TRIAL_SLOTS)  # as in training

    key, actor = run_key(0, "evaluate"), RandomActor(spec)
    with sampler_for(family, layout) as sampler:
        tasks = sampler.draw(count, key)
        sampler.episodes(actor, tasks, key, slots=slots)  # starts the workers, and compiles
        start = time.perf_counter()
        rollout = sampler.episodes(actor, tasks, key, slots=slots)
        return rollout, int(rollout.valid.sum()) / (time.perf_counter() - start), layout


def _describe_episodes(rollout: Rollout, horizon: int) -> str:
    lengths = rollout.valid.sum(axis=-1)
    terminated = int(rollout.terminated.sum())
    span = f"{lengths.min()} to {lengths.max()}" if np.ptp(lengths) else lengths.max()
    return (
        f"{lengths.size} random episodes took {span} steps, with a limit of {horizon}: "
        f"{terminated} terminated and {lengths.size - terminated} were truncated. Their mean "
        f"return was {slot_returns(rollout).mean():.4g}."
    )
