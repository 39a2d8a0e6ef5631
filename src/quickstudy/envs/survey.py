"""Find out, before training, whether the tasks of a host family really differ."""

import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.global_random import seeded_globals
from quickstudy.core.tasks import task_id
from quickstudy.core.types import Cost, Task
from quickstudy.envs import probes
from quickstudy.envs.host_family import HostFamily, declared_horizon
from quickstudy.envs.instance import OWN_TASK

_SEEDS = 3
_VALUES_PER_KEY = 8
_MOST_STEPS = 1000
_MOST_SECONDS_PER_EPISODE = 1.0


class Survey(NamedTuple):
    horizon: probes.Horizon
    cost: Cost
    reproducible: bool
    inert_keys: tuple[str, ...]  # no value of these changed an observation or a reward


def survey(family: HostFamily, side_by_side: bool, pulse: probes.Pulse = probes.no_pulse) -> Survey:
    """`side_by_side` says that a process will hold more than one instance."""
    if family.known_horizon is None:
        horizon = probes.find_horizon(family, pulse)
    else:
        horizon = probes.Horizon(family.known_horizon, guessed=False)
    family.known_horizon = horizon.steps
    cost = probes.measure_cost(family, pulse)

    rng = np.random.default_rng(0)
    base, *others = family.sample(rng, 64, "train")
    traces = _Traces(family, pulse)
    reproducible = not traces.differ([base, base], seeds=1)

    inert = []
    varied = {**family.variation.ood, **family.variation.usual}
    for key in [*varied, *([OWN_TASK] if family.blueprint.own_tasks else [])]:
        values = _distinct(task[key] for task in (base, *others) if key in task)
        if key in family.variation.ood:
            values += _distinct(family.variation.ood[key].sample(rng) for _ in range(64))
        tasks = [{**base, key: value} for value in values]
        limits = set()
        for task in tasks:
            with probes.open_instance(family, task, pulse) as instance:
                family.check_spaces(instance.env, f"varying {key}")
                limits.add(declared_horizon(instance.env, family.team))
        if len(limits) > 1 and family.recipe.horizon is None:
            raise InputError(
                f"Varying {key} changes {family.name}'s step limit. Give the longest with "
                "--horizon N, and let the environment end the shorter episodes itself."
            )
        if not traces.differ(tasks, _SEEDS):
            inert.append(key)
        elif reproducible and side_by_side and traces.disturbed(tasks[0], tasks[-1]):
            raise InputError(
                f"Instances of {family.name} share state: setting {key} on one changed another's "
                "episodes. Give each its own (check class attributes, default arguments and "
                "module variables), or use --num-envs 1."
            )
    return Survey(horizon, cost, reproducible, tuple(inert))


def _distinct(values: Iterable[object]) -> list[object]:
    return list({task_id(value): value for value in values}.values())[:_VALUES_PER_KEY]


class _Traces(NamedTuple):
    family: HostFamily
    pulse: probes.Pulse

    def differ(self, tasks: Sequence[Task], seeds: int) -> bool:
        """Whether the same seed and actions give other observations or rewards on some task."""
        deadline = time.monotonic() + 5 * _MOST_SECONDS_PER_EPISODE
        for seed in range(seeds):
            reference = self._trace(tasks[0], seed)
            for task in tasks[1:]:
                if _unlike(reference, self._trace(task, seed)):
                    return True
                if time.monotonic() > deadline:
                    return False
        return False

    def disturbed(self, task: Task, other: Task) -> bool:
        """Whether an instance acts otherwise once a second one is set to another task."""
        return _unlike(self._trace(task, 0), self._trace(task, 0, beside=other))

    def _trace(self, task: Task, seed: int, beside: Task | None = None) -> list[Any]:
        family, pulse = self
        limit = min(family.spec.horizon, _MOST_STEPS)
        trace: list[Any] = []
        with seeded_globals(seed), ExitStack() as stack:
            instance = stack.enter_context(probes.open_instance(family, task, pulse))
            if beside is not None:
                with seeded_globals(seed):  # leaves the first one's random numbers alone
                    stack.enter_context(probes.open_instance(family, beside, pulse))
            deadline = time.monotonic() + _MOST_SECONDS_PER_EPISODE
            for row in probes.episode(family, instance, task, seed, limit, pulse):
                trace.append((row.obs.tobytes(), *row[1:]))
                if len(trace) > 2 and time.monotonic() > deadline:
                    break
        return trace


def _unlike(first: list[Any], second: list[Any]) -> bool:
    # A slow environment's traces are cut by the clock, so their lengths may differ.
    return any(a != b for a, b in zip(first, second, strict=False))
