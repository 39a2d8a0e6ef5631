"""Short trial episodes on a host environment, to learn its length and its cost."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
import psutil

from quickstudy.core.errors import ON_FAILURE, InputError, RunError
from quickstudy.core.global_random import seeded_globals
from quickstudy.core.rewards import one_number
from quickstudy.core.spaces import ActionSpace, Box, SpaceMismatch
from quickstudy.core.tasks import describe_task
from quickstudy.core.types import FAILED, Cost, Task
from quickstudy.envs.adapters.host.base import BlueprintFamily

HORIZON_CAP = 10_000
_HORIZON_CAP_SECONDS = 30
_HORIZON_EPISODES = 5
_TIMED_SECONDS = 0.05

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


class Trial(NamedTuple):
    seed: int | None  # of the reset
    actions: int = 0  # their seed
    hold: int = 1  # steps for which each is held


class Horizon(NamedTuple):
    steps: int
    guessed: bool


def random_actions(space: ActionSpace, seed: int) -> Iterator[Any]:
    rng = np.random.default_rng(seed)
    while True:
        if isinstance(space, Box):
            yield from space.legal(rng.uniform(-1, 1, (64, space.size)).astype(np.float32))
        else:
            yield from space.legal(rng.integers(space.counts, size=(64, len(space.counts))))


def episode(
    family: BlueprintFamily, instance: Live, task: Task, trial: Trial, limit: int, pulse: Pulse
) -> Iterator[Row]:
    """The first observation, then a row for each step."""
    observation_space, action_space = family.spaces
    if hasattr(instance, "random_action"):  # it knows its masks
        actions: Iterator[Any] = map(
            instance.random_action, repeat(np.random.default_rng(trial.actions))
        )
    else:
        drawn = random_actions(action_space, trial.actions)
        actions = (action.copy() for action in drawn for _ in range(trial.hold))
    for step in range(limit + 1):
        pulse(task, step)
        doing, advice = (f"at step {step}", ON_FAILURE) if step else ("in reset", "")
        with family.blame(task, doing, advice):
            obs, reward, terminated, truncated, info = (
                instance.step(next(actions)) if step else (instance.reset(trial.seed), 0, 0, 0, {})
            )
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


def open_instance(family: BlueprintFamily, task: Task, pulse: Pulse) -> closing[Live]:
    pulse(task, 0)
    with family.blame(task):
        return closing(family.open(task))


def find_horizon(family: BlueprintFamily, pulse: Pulse = no_pulse) -> Horizon:
    """The length of random episodes, or twice the longest where they differ."""
    deadline = time.monotonic() + _HORIZON_CAP_SECONDS
    lengths: list[int] = []
    for seed, task in enumerate(
        family.sample(np.random.default_rng(0), _HORIZON_EPISODES, "train")
    ):
        with seeded_globals(seed), open_instance(family, task, pulse) as instance:
            rows = episode(family, instance, task, Trial(seed, seed), HORIZON_CAP, pulse)
            for length, row in enumerate(rows):
                if row.terminated or row.truncated:
                    lengths.append(length)
                elif length == HORIZON_CAP or time.monotonic() > deadline:
                    raise InputError(
                        f"{family.name} declares no step limit, and a trial episode had not ended "
                        f"after {length} steps (the cap is {HORIZON_CAP} steps or "
                        f"{_HORIZON_CAP_SECONDS} s). Give one with --horizon N."
                    )
        if len(lengths) > 1 and time.monotonic() > deadline - _HORIZON_CAP_SECONDS / 2:
            break
    if len(set(lengths)) == 1:
        return Horizon(lengths[0], guessed=False)
    return Horizon(2 * max(lengths), guessed=True)


def measure_cost(family: BlueprintFamily, pulse: Pulse = no_pulse) -> Cost:
    (task,) = family.sample(np.random.default_rng(0), 1, "train")
    process = psutil.Process()
    memory, start = process.memory_info().rss, time.perf_counter()
    with seeded_globals(0), open_instance(family, task, pulse) as instance:
        build_seconds = time.perf_counter() - start
        first = episode(family, instance, task, Trial(0), 1, pulse)
        next(first)
        reset_seconds = time.perf_counter() - start - build_seconds
        next(first)
        memory_bytes = max(process.memory_info().rss - memory, 0)

        durations = []
        untimed_step = instance.step

        def timed_step(action: Any) -> Any:
            start = time.perf_counter()
            result = untimed_step(action)
            durations.append(time.perf_counter() - start)
            return result

        instance.step = timed_step
        deadline = time.monotonic() + _TIMED_SECONDS
        limit = min(family.spec.horizon, 50)
        episodes = (episode(family, instance, task, Trial(n, n), limit, pulse) for n in range(20))
        for _ in chain.from_iterable(episodes):
            if durations and time.monotonic() > deadline:
                break
    return Cost(float(np.median(durations)), build_seconds, memory_bytes, reset_seconds)
