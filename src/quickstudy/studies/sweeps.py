"""The return against each condition, and against noise and delay."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from quickstudy.core.courses import at_start
from quickstudy.core.episodes import slot_returns
from quickstudy.core.errors import InputError, RunError
from quickstudy.core.masks import flag_span
from quickstudy.core.spaces import indexed
from quickstudy.core.types import Rollout, Task
from quickstudy.envs.real_plant.imperfections import DELAY, NOISE, measured_columns
from quickstudy.envs.tasks.distributions import task_value
from quickstudy.experiments.findings import Series, Sweep
from quickstudy.sampling.request import numpy_rng, task_streams
from quickstudy.studies.bench import Bench, Play

DELAY_SWEEP = "steps of delay"

_EXAMPLES, _MOST_ENTRIES, _MOST_SWEEPS = 1000, 4, 8
_BEYOND, _STARTS = 0.3, 2  # of the trained range, on each side
_NOISES, _DELAYS = (0, 0.01, 0.03, 0.1, 0.3), (0, 1, 2, 4)  # shares of a column's spread; steps


def condition_sweeps(
    bench: Bench, typical: Task, points: int, key: PRNGKeyArray
) -> Iterator[Sweep]:
    """One key at a time, with the others as in a typical task, and the same starts throughout."""
    family, base = bench.family, at_start(typical)
    examples = family.sample(np.random.default_rng(0), _EXAMPLES, "train")
    drawn, swept = family.variation.drawn if family.has_keys else {}, 0
    with bench.playing() as play:
        for name in (x for x in base if x not in (*family.label_keys, NOISE, DELAY)):
            kind = drawn[name].kind if name in drawn else None
            if kind == "choice":
                values = drawn[name].arguments[:points]
                tasks = [{**base, name: task_value(value)} for value in values]
                places, labels = list(map(float, range(len(values)))), list(map(str, values))
                yield Sweep(name, places, _returns(play, tasks, points, key), labels=labels)
            elif _is_real(base[name]) and np.size(base[name]) <= _MOST_ENTRIES:
                seen = np.array([np.ravel(task[name]) for task in examples])
                for entry in np.flatnonzero(np.ptp(seen, axis=0))[: max(_MOST_SWEEPS - swept, 0)]:
                    swept, is_log = (
                        swept + 1,
                        kind in ("loguniform", "scale") and seen[0, entry] > 0,
                    )
                    yield _sweep(play, base, name, entry, seen[:, entry], bool(is_log), points, key)


def _sweep(
    play: Play,
    base: Task,
    name: str,
    entry: int,
    seen: np.ndarray,
    is_log: bool,
    points: int,
    key: PRNGKeyArray,
) -> Sweep:
    def changed(value: float) -> Task:
        own = np.array(base[name], float)
        own.flat[entry] = value
        return {**base, name: own if isinstance(base[name], np.ndarray) else float(own)}

    def through(beyond: float) -> Sweep:
        shares = np.linspace(-beyond, 1 + beyond, points)
        if is_log:
            values = low * (high / low) ** shares
        else:  # a mass or a friction must keep its sign
            values = low + shares * (high - low)
            ends = (
                max(values[0], low / 2) if low >= 0 else values[0],
                min(values[-1], high / 2) if high <= 0 else values[-1],
            )
            values = np.linspace(*ends, points)
        returns = _returns(play, [*map(changed, values)], points, key)
        return Sweep(title, values.tolist(), returns, [low, high], is_log)

    low, high, shape = float(seen.min()), float(seen.max()), np.shape(base[name])
    title = indexed(name, shape)[entry] if np.prod(shape) > 1 else name
    try:
        return through(_BEYOND)
    except (InputError, RunError):  # the simulator may not work out there
        return through(0)


def _returns(play: Play, tasks: Sequence[Task], batch: int, key: PRNGKeyArray) -> Series:
    """Always a whole batch, which needs no new compilation."""
    filled = [tasks[n % len(tasks)] for n in range(batch)]
    starts = task_streams(key, range(_STARTS), 1)
    rounds = [play(filled, np.repeat(start[None], batch, axis=0)) for start in starts]
    return {
        name: np.mean([slot_returns(x[name])[: len(tasks), 0] for x in rounds], axis=0).tolist()
        for name in rounds[0]
    }


def _is_real(value: Any) -> bool:
    return isinstance(value, float | np.ndarray) and np.asarray(value).dtype.kind == "f"


def decay_sweeps(bench: Bench, count: int, key: PRNGKeyArray) -> Iterator[Sweep]:
    """Each takes the place of the noise or the delay that it was trained with."""

    def played(**options: Any) -> dict[str, Rollout]:
        own = bench.only("belief", "blind").on_a_plant(**options)
        with own.playing() as play:
            tasks = own.family.sample(numpy_rng(key), count, "test")
            return play(tasks, task_streams(key, range(count), 1))

    def means(rounds: Sequence[dict[str, Rollout]]) -> Series:
        return {k: [float(slot_returns(each[k]).mean()) for each in rounds] for k in rounds[0]}

    spaces, clean = bench.family.spaces, played(sensor_noise=0)
    if columns := list(measured_columns(spaces[0])):
        spread = clean["belief"].obs[clean["belief"].valid][:, columns].std(axis=0, dtype=float)
        noisy = [played(sensor_noise=(share * spread).tolist()) for share in _NOISES[1:]]
        yield Sweep(
            "sensor noise, as % of each column's spread",
            [100 * x for x in _NOISES],
            means([clean, *noisy]),
        )
    if flag_span(*spaces) is None:
        is_same = not bench.family.recipe.sensor_noise and not bench.family.recipe.action_delay
        delayed = [clean if is_same and not n else played(action_delay=n) for n in _DELAYS]
        yield Sweep(DELAY_SWEEP, list(_DELAYS), means(delayed))
