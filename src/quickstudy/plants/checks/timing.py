"""Time a few random episodes, for a forecast of what a run will cost."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from quickstudy.core.randomness import seeded_globals
from quickstudy.plants.adapters.host import probes

_MOST_EPISODES = 10
_FEWEST_STEPS = 3
_AMPLE_SECONDS = 0.2


class Timing(NamedTuple):
    """Of one instance, in seconds. They are means, since rare slow steps count towards a total."""

    step: float
    reset: float = 0.0
    build: float = 0.0
    assign: float = 0.0  # to take on another task, which may mean a new build
    length: float | None = None  # steps in an episode, if one was seen to end
    busy_share: float = 0.0  # of its time on a core, and not waiting
    seconds: float = 0.0  # that all this took


def time_episodes(
    family: Any, patience: float, pulse: probes.Pulse = probes.no_pulse
) -> Timing | None:
    """It steps for about `patience` seconds at most. None if the environment fails, which the
    sampler can handle or report, and we cannot."""
    try:
        with seeded_globals(0):
            return _timed(family, patience, pulse)
    except Exception:
        return None


def _timed(family: Any, patience: float, pulse: probes.Pulse) -> Timing:
    spent: dict[str, list[float]] = {"step": [], "reset": [], "build": [], "assign": []}

    @contextmanager
    def timed(part: str, task: Any, step: int = 0) -> Iterator[None]:
        pulse(task, step)
        start = time.monotonic()
        yield
        spent[part].append(time.monotonic() - start)

    horizon, flatten = family.spec.horizon, family.spaces[0].flatten
    first, task = family.sample(np.random.default_rng(0), 2, "train")
    script = probes.Script(family, probes.Trial(0))
    lengths: list[int] = []
    began, busy = time.monotonic(), time.process_time()
    with timed("build", first):
        instance = family.open(first)
    with closing(instance):
        if family.varies:
            with timed("assign", task):
                instance.assign(task)
        start = time.monotonic()
        for seed in range(_MOST_EPISODES):
            with timed("reset", task):
                obs = instance.reset(seed)
            deadline = start + patience + spent["reset"][0]
            for step in count(1):
                action = script.legal(flatten(obs))
                with timed("step", task, step):
                    obs, _, terminated, truncated, _ = instance.step(action)
                ended = terminated or truncated or step == horizon
                is_late = time.monotonic() > deadline and len(spent["step"]) >= _FEWEST_STEPS
                if ended or is_late:
                    break
            if ended or (lengths and step > max(lengths)):
                lengths.append(step)
            is_ample = (
                min(lengths, default=0) == horizon and time.monotonic() > start + _AMPLE_SECONDS
            )
            if is_late or is_ample:
                break

    seconds, means = time.monotonic() - began, [float(np.mean(x or 0)) for x in spent.values()]
    busy_share = min((time.process_time() - busy) / max(seconds, 1e-9), 1)
    length = float(np.mean(lengths)) if lengths else None
    return Timing(means[0], means[1], means[2], means[3], length, busy_share, seconds)
