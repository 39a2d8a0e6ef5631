"""The data of a study's figures: sweeps of conditions, noise and delay, and traces over time.

Every controller plays the same first episodes.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PRNGKeyArray

from quickstudy.core.episodes import slot_returns
from quickstudy.core.errors import InputError, RunError
from quickstudy.core.family import Family
from quickstudy.core.masks import flag_span
from quickstudy.core.spaces import indexed
from quickstudy.core.specifications import Specifications
from quickstudy.core.task_space import Category, TaskSpace
from quickstudy.core.tasks import Task, at_start, conditions_at, with_course
from quickstudy.core.types import Names, Rollout
from quickstudy.plants.distributions import task_value
from quickstudy.plants.families import with_options
from quickstudy.plants.recipe import IMPERFECTIONS
from quickstudy.plants.transforms.imperfections import for_simulator, measured_columns
from quickstudy.plants.transforms.revealed import revealed
from quickstudy.proof.findings import Series, Sweep, Trace
from quickstudy.proof.wording import task_words
from quickstudy.runs.agent import Agent
from quickstudy.runs.storage.config import as_json_value
from quickstudy.sampling.layout import Layout
from quickstudy.sampling.request import numpy_rng, task_streams
from quickstudy.sampling.sampler import sampler_for

DELAY_SWEEP = "steps of delay"

_EXAMPLES, _MOST_ENTRIES, _MOST_SWEEPS = 1000, 4, 8
_EXTRAPOLATION = 0.3  # a sweep passes each end of the trained range by this share of it
_STARTS = 2  # initial states for each point of a sweep
_NOISES, _DELAYS = (0, 0.01, 0.03, 0.1, 0.3), (0, 1, 2, 4)  # shares of a column's spread; steps
_MOST_OBSERVATIONS, _MOST_ACTIONS, _MOST_ESTIMATES, _MOST_POINTS = 8, 4, 8, 400

# Given tasks and their random streams, each controller's episodes.
Play = Callable[[Sequence[Task], np.ndarray], dict[str, Rollout]]


class Bench(NamedTuple):
    """A study's controllers, and the simulator to test them on."""

    agents: Mapping[str, Agent]  # belief's is the first
    baselines: Sequence[str]
    family: Family
    layout: Layout
    names: Names
    key: PRNGKeyArray
    specifications: Specifications

    def only(self, *names: str) -> "Bench":
        """With only these learners, and the baselines."""
        kept = (*names, *self.baselines)
        return self._replace(agents={k: x for k, x in self.agents.items() if k in kept})

    def with_plant_options(self, **options: Any) -> "Bench":
        """With other noise, delay or changes of conditions."""
        recipe = dataclasses.replace(self.family.recipe, **options)
        return self._replace(family=with_options(self.family.plain, recipe))

    @contextmanager
    def playing(self) -> Iterator[Play]:
        with ExitStack() as stack:
            usual = stack.enter_context(sampler_for(self.family, self.layout))
            samplers = dict.fromkeys(self.agents, usual)
            if "oracle" in samplers:
                samplers["oracle"] = stack.enter_context(
                    sampler_for(revealed(self.family), self.layout)
                )

            def play(tasks: Sequence[Task], streams: np.ndarray) -> dict[str, Rollout]:
                actors = {k: x.algorithm.actor(x.state) for k, x in self.agents.items()}
                return {k: samplers[k]._on_streams(x, tasks, streams) for k, x in actors.items()}

            yield play


def condition_sweeps(bench: Bench, typical: Task, points: int) -> Iterator[Sweep]:
    """One key at a time, with the others as in a typical task, and the same starts throughout."""
    family, base = bench.family, at_start(typical)
    examples = family.sample(np.random.default_rng(0), _EXAMPLES, "train")
    drawn, swept = family.variation.drawn if family.has_keys else {}, 0
    with bench.playing() as play:
        returns = partial(_returns, play, points, bench.key)
        for name in (x for x in base if x not in (*family.label_keys, *IMPERFECTIONS)):
            kind = drawn[name].kind if name in drawn else None
            if kind == "choice":
                values = drawn[name].arguments[:points]
                tasks = [{**base, name: task_value(value)} for value in values]
                places, labels = list(map(float, range(len(values)))), list(map(str, values))
                yield Sweep(name, places, returns(tasks), labels=labels)
            elif _is_real(base[name]) and np.size(base[name]) <= _MOST_ENTRIES:
                seen = np.array([np.ravel(task[name]) for task in examples])
                for entry in np.flatnonzero(np.ptp(seen, axis=0))[: max(_MOST_SWEEPS - swept, 0)]:
                    swept += 1
                    is_log = bool(kind in ("loguniform", "scale") and seen[0, entry] > 0)
                    yield _sweep(returns, base, name, entry, seen[:, entry], is_log, points)


def _sweep(
    returns: Callable[[Sequence[Task]], Series],
    base: Task,
    name: str,
    entry: int,
    seen: np.ndarray,
    is_log: bool,
    points: int,
) -> Sweep:
    def changed(value: float) -> Task:
        own = np.array(base[name], float)
        own.flat[entry] = value
        return {**base, name: own if isinstance(base[name], np.ndarray) else float(own)}

    def through(beyond: float) -> Sweep:
        first, last = low - beyond * (high - low), high + beyond * (high - low)
        if is_log:
            values = low * (high / low) ** np.linspace(-beyond, 1 + beyond, points)
        else:  # a mass or a friction must keep its sign
            first = max(first, low / 2) if low >= 0 else first
            values = np.linspace(first, min(last, high / 2) if high <= 0 else last, points)
        return Sweep(title, values.tolist(), returns([*map(changed, values)]), [low, high], is_log)

    low, high, shape = float(seen.min()), float(seen.max()), np.shape(base[name])
    title = indexed(name, shape)[entry] if np.prod(shape) > 1 else name
    try:
        return through(_EXTRAPOLATION)
    except (InputError, RunError):  # the simulator may not work beyond the trained range
        return through(0)


def _returns(play: Play, batch: int, key: PRNGKeyArray, tasks: Sequence[Task]) -> Series:
    """The tasks are repeated to fill the batch, since another size would need compiling."""
    filled = [tasks[n % len(tasks)] for n in range(batch)]
    starts = task_streams(key, range(_STARTS), 1)
    rounds = [play(filled, np.repeat(start[None], batch, axis=0)) for start in starts]
    return {
        name: np.mean([slot_returns(x[name])[: len(tasks), 0] for x in rounds], axis=0).tolist()
        for name in rounds[0]
    }


def _is_real(value: Any) -> bool:
    return isinstance(value, float | np.ndarray) and np.asarray(value).dtype.kind == "f"


def noise_and_delay_sweeps(bench: Bench, count: int) -> Iterator[Sweep]:
    """The return against sensor noise and against delay, each replacing the level in training."""

    def played(**options: Any) -> dict[str, Rollout]:
        own = bench.only("belief", "blind").with_plant_options(**options)
        with own.playing() as play:
            tasks = own.family.sample(numpy_rng(bench.key), count, "test")
            return play(tasks, task_streams(bench.key, range(count), 1))

    def means(rounds: Sequence[dict[str, Rollout]]) -> Series:
        return {k: [float(slot_returns(each[k]).mean()) for each in rounds] for k in rounds[0]}

    spaces, clean = bench.family.spaces, played(sensor_noise=0)
    if columns := list(measured_columns(spaces[0])):
        spread = clean["belief"].obs[clean["belief"].valid][:, columns].std(axis=0, dtype=float)
        spread[len(columns) - len(bench.family.set_points) :] = 0
        noisy = [played(sensor_noise=(share * spread).tolist()) for share in _NOISES[1:]]
        title = "sensor noise, as % of each column's spread"
        yield Sweep(title, [100 * x for x in _NOISES], means([clean, *noisy]))
    if flag_span(*spaces) is None:
        is_same = not bench.family.recipe.sensor_noise and not bench.family.recipe.action_delay
        delayed = [clean if is_same and not n else played(action_delay=n) for n in _DELAYS]
        yield Sweep(DELAY_SWEEP, list(_DELAYS), means(delayed))


def traces(
    bench: Bench, cases: dict[str, Task], streams: np.ndarray, jump: int | None = None
) -> list[Trace]:
    """`cases` has each task by its title. Without a baseline, the blind control stands in."""
    own, tasks = bench.only("belief", *["blind"] * (not bench.baselines)), list(cases.values())
    with own.playing() as play:
        played = play([tasks[n % len(tasks)] for n in range(len(streams))], streams)
    found = []
    for number, (title, task) in enumerate(cases.items()):
        trace = trace_of(bench, title, task, played, number, jump)
        steps = _thinned(int(played["belief"].valid[number, 0].sum()))
        estimates = _estimates(
            bench.agents["belief"].spec.task, played["belief"], number, steps, task
        )
        found.append(dataclasses.replace(trace, estimates=estimates))
    return found


def trace_of(
    bench: Bench,
    title: str,
    task: Task,
    played: Mapping[str, Rollout],
    number: int,
    jump: int | None = None,
) -> Trace:
    """Of the task with this `number` in each rollout. A set-point is drawn with what follows it."""
    asked, names, space = bench.specifications, bench.names, bench.family.spaces[1]
    wanted = [x.column for x in asked.tracked] + [
        x.entry for x in asked.limits if x.source == "obs"
    ]
    places = dict.fromkeys([*wanted, *range(len(names.observation))])
    hidden = {None, *(x.set_point for x in asked.tracked)} - {x.column for x in asked.tracked}
    observed = [x for x in places if x is not None and x not in hidden][:_MOST_OBSERVATIONS]
    titles = {("obs", n): names.observation[n] for n in observed}
    for n, name in enumerate(names.action[:_MOST_ACTIONS]):
        titles["action", n] = name + " (action)" * (name[:6] != "action")
    steps = {k: _thinned(int(x.valid[number, 0].sum())) for k, x in played.items()}
    columns: dict[str, Series] = {}
    for who, rollout in played.items():
        rows = (number, 0, steps[who])
        values = {"obs": rollout.obs[rows], "action": space.legal(rollout.action[rows])}
        for (source, n), name in titles.items():
            columns.setdefault(name, {})[who] = _rounded(
                values[source].reshape(len(steps[who]), -1)[:, n]
            )
        columns.setdefault("reward per step", {})[who] = _rounded(rollout.reward[rows])
    obs = played["belief"].obs[number, 0, steps["belief"]]
    set_points = {
        names.observation[x.column]: _rounded(x.wanted(obs) + 0 * obs[:, 0]) for x in asked.tracked
    }
    limits = {
        name: [x.bound for x in asked.limits if x.source == source and x.entry in (n, None)]
        for (source, n), name in titles.items()
    }
    moments = [task] if jump is None else [task, conditions_at(task, jump)]
    words = ", and then ".join(task_words(as_json_value(at_start(x))) for x in moments)
    shown: Any = {k: list(x) for k, x in steps.items()}
    return Trace(title, words, shown, columns, {}, jump, set_points, limits)


def jump_trace(bench: Bench, tasks: Sequence[Task], start: Task, streams: np.ndarray) -> Trace:
    """An episode whose conditions jump, half-way, to the test task that is furthest from them."""
    halfway, space = max(bench.family.spec.horizon // 2, 1), bench.agents["belief"].spec.task
    end = tasks[0] if tasks[0] is not start else tasks[-1]
    if space is not None:
        end = tasks[int(np.abs(space.vectors(tasks) - space.vectors([start])).sum(axis=1).argmax())]
    jumping = bench.with_plant_options(redraw_every=halfway, drift=None)
    later = [for_simulator(end, bench.family.recipe)] * 2
    task = with_course(at_start(start), later, halfway, glides=False)
    return traces(jumping, {"Through a jump": task}, streams, halfway)[0]


def _estimates(
    space: TaskSpace | None, rollout: Rollout, number: int, steps: range, task: Task
) -> dict[str, Series]:
    if space is None:
        return {}
    outputs = [rollout.extras[name][number, 0, steps] for name in ("mean", "std", "log_probs")]
    moments = [space.flat_moments(a, b, np.exp(c), np) for a, b, c in zip(*outputs, strict=True)]
    truths = []
    for values in (space.values(conditions_at(task, step)) for step in steps):
        parts = (
            x.encoded(values[x.name]) if isinstance(x, Category) else np.ravel(values[x.name])
            for x in space.parts
        )
        truths.append(np.concatenate(list(parts)))
    means, stds = np.moveaxis(np.array(moments), 0, -1)
    names = space.entry_names[:_MOST_ESTIMATES]
    return {
        name: {"mean": _rounded(mean), "std": _rounded(std), "truth": _rounded(truth)}
        for name, mean, std, truth in zip(names, means, stds, np.transpose(truths), strict=False)
    }


def _thinned(steps: int) -> range:
    return range(0, steps, math.ceil(steps / _MOST_POINTS))


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.6g}") for value in values.tolist()]
