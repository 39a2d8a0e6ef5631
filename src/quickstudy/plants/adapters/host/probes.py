"""Short trial episodes on a host environment, to learn its length and its cost."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import psutil

from quickstudy.core.episodes import one_number
from quickstudy.core.errors import ON_FAILURE, InputError, RunError
from quickstudy.core.family import Family
from quickstudy.core.randomness import seeded_globals
from quickstudy.core.spaces import SpaceMismatch
from quickstudy.core.tasks import Task, describe_task
from quickstudy.core.types import FAILED, SLOW_SECONDS, Cost
from quickstudy.plants.adapters.host.base import BlueprintFamily
from quickstudy.plants.adapters.host.comparing import seeded_entropy
from quickstudy.plants.adapters.host.masks import require_no_late_mask
from quickstudy.plants.keys.parameters import is_numeric
from quickstudy.plants.random_play import Script as Script
from quickstudy.plants.random_play import Trial as Trial

HORIZON_CAP = 10_000
_HORIZON_CAP_SECONDS = 30
_HORIZON_EPISODES, _SLOW_HORIZON_EPISODES = 5, 3
_TIMED_SECONDS = 0.05
_TRIAL_TASKS, _READ_STEPS = 64, 1000

_drawn: WeakKeyDictionary[Family, list[Task]] = WeakKeyDictionary()

Live = Any  # an `Instance` that also has its `env`

# Called before every step with what is under way, so that a hang or a crash can be placed.
Pulse = Callable[[Task, int], None]


def no_pulse(task: Task, step: int) -> None:
    """For probes that nothing watches."""


class Row(NamedTuple):
    obs: np.ndarray
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    failed: bool = False


class Horizon(NamedTuple):
    steps: int
    guessed: bool


def trial_tasks(family: Family) -> list[Task]:
    """All probes share one draw, since a simulator's own tasks cost a build and a reset."""
    if family not in _drawn:
        _drawn[family] = family.sample(np.random.default_rng(0), _TRIAL_TASKS, "train")
    return _drawn[family]


def episode(
    family: BlueprintFamily, instance: Live, task: Task, trial: Trial, limit: int, pulse: Pulse
) -> Iterator[Row]:
    """The first observation, then a row for each step."""
    observation_space, script, flat = family.spaces[0], Script(family, trial), np.zeros(0)
    for step in range(limit + 1):
        pulse(task, step)
        doing, advice = (f"at step {step}", ON_FAILURE) if step else ("in reset", "")
        with family.blame(task, doing, advice):
            obs, reward, terminated, truncated, info = (
                instance.step(script.legal(flat))
                if step
                else (instance.reset(trial.seed), 0, 0, 0, {})
            )
            require_no_late_mask(family, info)
            try:
                flat = observation_space.flatten(obs).copy()
            except SpaceMismatch as error:
                problem = f"an observation that does not fit its space: {error}."
            else:
                with np.errstate(over="ignore"):  # as a rollout holds it
                    reward = float(np.float32(one_number(reward, family.name)))
                row = Row(flat, reward, bool(terminated), bool(truncated), info is FAILED)
                finite = np.isfinite(row.obs).all() and np.isfinite(row.reward)
                problem = "" if finite else f"NaN or infinity. {advice}".rstrip()
        if problem:
            raise RunError(f"{family.name} {doing} on {describe_task(task)} gave {problem}")
        yield row
        if row.terminated or row.truncated:
            return


def trace(family: BlueprintFamily, task: Task, trial: Trial, limit: int, pulse: Pulse) -> list[Row]:
    """An episode on a new instance."""
    with seeded_globals(trial.seed or 0), open_instance(family, task, pulse) as instance:
        return list(episode(family, instance, task, trial, limit, pulse))


def first_difference(first: Sequence[Row], second: Sequence[Row]) -> int | None:
    """The step at which two episodes part."""
    for step, (ours, theirs) in enumerate(zip(first, second, strict=False)):
        if ours[1:] != theirs[1:] or ours.obs.tobytes() != theirs.obs.tobytes():
            return step
    return None


def alike(first: Sequence[Row], second: Sequence[Row]) -> bool:
    return first_difference(first, second) is None


def require_read(family: BlueprintFamily, task: Task, keys: Sequence[str]) -> None:
    """**kwargs, a dict or reset's options may swallow a misspelt key."""
    for key in () if family.recipe.allow_no_effect else keys:
        others = [{name: x for name, x in task.items() if name != key}]
        if is_numeric(task[key]):  # in case it is the simulator's own value
            others.append({**task, key: np.add(np.multiply(task[key], 2), 1).tolist()})
        steps = min(family.spec.horizon, _READ_STEPS)
        play = partial(trace, family, trial=Trial(0, hold=10), limit=steps, pulse=no_pulse)
        with suppress(RunError), seeded_entropy():  # it fails with another value, so it reads it
            rows = play(task)
            if all(alike(rows, play(other)) for other in others):
                raise InputError(
                    f"{family.name} names no argument {key!r}, and giving it changed nothing in a "
                    "trial episode. Check the name, or pass --allow-no-effect."
                )


def open_instance(family: BlueprintFamily, task: Task, pulse: Pulse) -> closing[Live]:
    pulse(task, 0)
    with family.blame(task):
        return closing(family.open(task))


def find_horizon(family: BlueprintFamily, pulse: Pulse = no_pulse) -> Horizon:
    """The length of random episodes, or twice the longest where they differ."""
    deadline = time.monotonic() + _HORIZON_CAP_SECONDS
    lengths: list[int] = []
    for seed, task in enumerate(trial_tasks(family)[:_HORIZON_EPISODES]):
        start, is_slow = time.monotonic(), False
        with seeded_globals(seed), open_instance(family, task, pulse) as instance:
            rows = episode(family, instance, task, Trial(seed, seed), HORIZON_CAP, pulse)
            for length, row in enumerate(rows):
                is_slow = is_slow if length else time.monotonic() - start > SLOW_SECONDS
                if row.terminated or row.truncated:
                    lengths.append(length)
                elif length == HORIZON_CAP or time.monotonic() > deadline:
                    raise InputError(
                        f"{family.name} declares no step limit, and a trial episode had not ended "
                        f"after {length} steps (the cap is {HORIZON_CAP} steps or "
                        f"{_HORIZON_CAP_SECONDS} s). Give one with --horizon N."
                    )
        is_late = len(lengths) > 1 and time.monotonic() > deadline - _HORIZON_CAP_SECONDS / 2
        if is_late or (is_slow and len(lengths) >= _SLOW_HORIZON_EPISODES):
            break
    if len(set(lengths)) == 1:
        return Horizon(lengths[0], guessed=False)
    return Horizon(2 * max(lengths), guessed=True)


def measure_cost(family: BlueprintFamily, pulse: Pulse = no_pulse) -> Cost:
    task, process = trial_tasks(family)[0], psutil.Process()
    limit = min(family.spec.horizon, 50)
    memory, start = process.memory_info().rss, time.perf_counter()
    with seeded_globals(0), open_instance(family, task, pulse) as instance:
        build_seconds = time.perf_counter() - start
        durations: list[float] = []

        def timed_step(action: Any) -> Any:
            start = time.perf_counter()
            result = untimed_step(action)
            durations.append(time.perf_counter() - start)
            return result

        first = episode(family, instance, task, Trial(0), limit, pulse)
        next(first)
        reset_seconds = time.perf_counter() - start - build_seconds
        ended = any(next(first)[2:4])  # untimed, since a first step may compile
        memory_bytes = max(process.memory_info().rss - memory, 0)

        untimed_step, instance.step = instance.step, timed_step
        deadline = time.monotonic() + _TIMED_SECONDS
        more = 20 if reset_seconds < SLOW_SECONDS else int(ended or limit == 1)
        later = (episode(family, instance, task, Trial(n, n), limit, pulse) for n in range(more))
        for _ in chain(first, chain.from_iterable(later)):
            if durations and time.monotonic() > deadline:
                break
    return Cost(float(np.median(durations)), build_seconds, memory_bytes, reset_seconds)
