"""Short trial episodes on a Python simulator: its horizon, its cost, and whether it reads a key."""

import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import psutil

from quickstudy.core.errors import InputError, RunError
from quickstudy.core.family import Family
from quickstudy.core.randomness import seeded_globals
from quickstudy.core.tasks import Task
from quickstudy.core.types import SLOW_SECONDS, Cost
from quickstudy.plants.adapters.host.comparing import seeded_entropy
from quickstudy.plants.keys.parameters import is_numeric
from quickstudy.plants.recording import Episode, Player, Trial, alike, trial_tasks

HORIZON_CAP = 10_000
_HORIZON_CAP_SECONDS = 30
_HORIZON_EPISODES, _SLOW_HORIZON_EPISODES = 5, 3
_TIMED_SECONDS = 0.05
_READ_STEPS = 1000


class Horizon(NamedTuple):
    steps: int
    guessed: bool


def require_read(family: Family, task: Task, keys: Sequence[str]) -> None:
    """**kwargs, a dict or reset's options may swallow a misspelt key."""

    def play(task: Task) -> Episode:
        with Player.seeded(family, task) as player:
            return player.play(Trial(0, hold=10), min(family.spec.horizon, _READ_STEPS))

    for key in () if family.recipe.allow_no_effect else keys:
        others = [{name: x for name, x in task.items() if name != key}]
        if is_numeric(task[key]):  # in case the given value is the simulator's default
            others.append({**task, key: np.add(np.multiply(task[key], 2), 1).tolist()})
        # A simulator that fails with another value does read the key.
        with suppress(RunError), seeded_entropy():
            usual = play(task)
            if all(alike(usual, play(other)) for other in others):
                raise InputError(
                    f"{family.name} names no argument {key!r}, and giving it changed nothing in a "
                    "trial episode. Check the name, or pass --allow-no-effect."
                )


def find_horizon(family: Family) -> Horizon:
    """The length of random episodes, or twice the longest where they differ."""
    deadline = time.monotonic() + _HORIZON_CAP_SECONDS
    lengths: list[int] = []
    for seed, task in enumerate(trial_tasks(family)[:_HORIZON_EPISODES]):
        with seeded_globals(seed), Player(family, task) as player:
            rows = player.rows(Trial(seed, seed), HORIZON_CAP)
            is_slow = player.build_seconds + next(rows).seconds > SLOW_SECONDS
            for length, row in enumerate(rows, 1):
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


def measure_cost(family: Family) -> Cost:
    task, process = trial_tasks(family)[0], psutil.Process()
    limit, memory = min(family.spec.horizon, 50), process.memory_info().rss
    with seeded_globals(0), Player(family, task) as player:
        rows = player.rows(Trial(0), limit)
        reset, first = islice(rows, 2)  # the first step is not timed, since it may compile
        memory_bytes = max(process.memory_info().rss - memory, 0)

        has_ended = first.terminated or first.truncated or limit == 1
        more = range(20 if reset.seconds < SLOW_SECONDS else has_ended)
        later = (islice(player.rows(Trial(n, n), limit), 1, None) for n in more)
        durations, deadline = [], time.monotonic() + _TIMED_SECONDS
        for row in chain(rows, *later):
            durations.append(row.seconds)
            if time.monotonic() > deadline:
                break
    return Cost(float(np.median(durations)), player.build_seconds, memory_bytes, reset.seconds)
