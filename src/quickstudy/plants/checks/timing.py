"""Time a few random episodes, for a forecast of what a run will cost."""

import time
from typing import NamedTuple

import numpy as np

from quickstudy.core.family import Family
from quickstudy.core.randomness import seeded_globals
from quickstudy.plants.recording import FEWEST_STEPS, Player, Trial

_MOST_EPISODES = 10
_AMPLE_SECONDS = 0.2


class Timing(NamedTuple):
    """One instance's times in seconds. Each is a mean, since rare slow steps count too."""

    step: float
    reset: float = 0.0
    build: float = 0.0
    assign: float = 0.0  # to take on another task, which may mean a new build
    length: float | None = None  # steps in an episode, if one was seen to end
    busy_share: float = 0.0  # of its time on a core, and not waiting
    seconds: float = 0.0  # that all this took


def time_episodes(family: Family, patience: float) -> Timing | None:
    """Step for about `patience` seconds at most. A failure gives None: the sampler reports it."""
    try:
        with seeded_globals(0):
            return _timed(family, patience)
    except Exception:
        return None


def _timed(family: Family, patience: float) -> Timing:
    horizon, steps, resets, lengths = family.spec.horizon, [], [], list[int]()
    first, task = family.sample(np.random.default_rng(0), 2, "train")
    began, busy = time.monotonic(), time.process_time()
    with Player(family, first) as player:
        built = time.monotonic()
        if family.varies:
            player.assign(task)
        start = time.monotonic()
        for seed in range(_MOST_EPISODES):
            rows = player.rows(Trial(seed, seed), horizon)
            resets.append(next(rows).seconds)
            for step, row in enumerate(rows, 1):
                steps.append(row.seconds)
                ended = row.terminated or row.truncated or step == horizon
                is_late = time.monotonic() > start + patience + resets[0]
                if is_late := is_late and len(steps) >= FEWEST_STEPS:
                    break
            if ended or (lengths and step > max(lengths)):
                lengths.append(step)
            always_whole = min(lengths, default=0) == horizon
            if is_late or (always_whole and time.monotonic() > start + _AMPLE_SECONDS + resets[0]):
                break

    seconds = time.monotonic() - began
    return Timing(
        step=float(np.mean(steps)),
        reset=float(np.mean(resets[1:] or resets)),  # the first may import or compile
        build=player.build_seconds,
        assign=(start - built) * family.varies,
        length=float(np.mean(lengths)) if lengths else None,
        busy_share=min((time.process_time() - busy) / max(seconds, 1e-9), 1),
        seconds=seconds,
    )
