"""Return against each of a task's parameters, with the training range marked."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from quickstudy.core.intervals import Estimate
from quickstudy.core.tasks import Task, at_start, task_id
from quickstudy.plants.distributions import Distribution, plain
from quickstudy.report.learning import is_drawable
from quickstudy.report.markup import Parts, brief, figure, grid, legend, note, table, tag
from quickstudy.report.measuring import Measured
from quickstudy.report.plot import BLUE, GREEN, ORANGE, Plot
from quickstudy.runs.storage.config import Config

_MOST_COMPONENTS, _MOST_CHARTS, _MOST_DOTS, _MOST_ROWS = 8, 24, 300, 50
_MOST_GROUPS, _FEWEST_IN_A_GROUP = 8, 5
_MOST_UNITS, _DRAWS = 100, 1000


class _Scores(NamedTuple):
    """One parameter's values, and the returns of the tasks that have it."""

    values: list[Any]
    before: np.ndarray | None
    after: np.ndarray


def return_by_parameter(config: Config, measured: Measured) -> Parts:
    scored = [each for each in (measured.main, measured.ood) if each is not None]
    tasks = [_parameters(task) for each in scored for task in each.tasks]
    returns = np.concatenate([each.returns.mean(axis=-1) for each in scored], axis=1)
    trained, declared = _training_values(config, measured.training_tasks)
    figures: Parts = []
    tables, left_out = [], []
    for name in dict.fromkeys(name for task in tasks for name in task):
        rows = [number for number, task in enumerate(tasks) if name in task]
        values = [tasks[number][name] for number in rows]
        scores = _Scores(values, returns[0, rows] if len(returns) > 1 else None, returns[-1, rows])
        if name in measured.labels or (len(set(values)) == 1 and values[0] is not None):
            continue
        if all(map(is_drawable, values)) and len(figures) < _MOST_CHARTS:
            seen = [x for x in trained.get(name, ()) if is_drawable(x)]
            figures.append(_chart(name, scores, seen, declared.get(name)))
        elif all(isinstance(x, str) for x in values) and len(set(values)) <= _MOST_ROWS:
            tables.append(_table(name, scores, trained.get(name)))
        else:
            left_out.append(name)

    parts = []
    if figures:
        names = [("before adapting", ORANGE), ("after adapting", BLUE)] * (len(returns) > 1)
        splits = " and ".join(each.summary.split for each in scored)
        text = (
            f"Dots are {splits} tasks, and lines join the means of neighbours. A low return can "
            "also mean a task in which less can be earned."
        )
        marks = legend([*(names or [("the agent", BLUE)]), ("training range", GREEN)])
        parts += [tag("p", text), marks, grid(figures, "medium" if len(figures) > 2 else "wide")]
    parts += tables
    if left_out:
        text = "these hold too many values, or are not numbers or text"
        parts.append(note(f"Not drawn, as {text}: {', '.join(left_out)}."))
    if not parts:
        return [note(_why_none(measured))]
    has_ood = any(each.summary.split == "ood" for each in scored)
    if (figures or tables) and not has_ood and not measured.main.summary.metaworld:
        text = "These tasks have no ood split. To see beyond the training range, report again with"
        parts.append(note(text, '--vary-ood "KEY=uniform(LOW,HIGH)"'))
    return parts


def _why_none(measured: Measured) -> str:
    if measured.main.summary.split == "adapted":
        return "An adapted run is scored on its one task. For others, add --split test."
    if measured.training_tasks:
        return "The scored tasks do not differ. Score more of them, with --tasks."
    return 'Nothing varies. To see how it copes with a change, add --vary "KEY=uniform(LOW,HIGH)".'


def _parameters(task: Task) -> dict[str, Any]:
    """A task's flattened values: each a number, a text, or None if it cannot be drawn."""
    return dict(pair for key, x in at_start(task).items() for pair in _flattened(str(key), x))


def _flattened(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, np.ndarray) and value.size == 1:  # such as a MuJoCo body's mass
        value = value.item()
    if np.size(value) > _MOST_COMPONENTS if isinstance(value, np.ndarray) else depth > 3:
        yield name, None
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flattened(f"{name}.{key}", item, depth + 1)
    elif isinstance(value := plain(value), list | tuple) and len(value) <= _MOST_COMPONENTS:
        for index, item in enumerate(value):
            yield from _flattened(f"{name}[{index}]", item, depth + 1)
        # Goals are often drawn from a ring, which neither coordinate shows.
        if name == "goal" and len(value) == 2 and all(map(is_drawable, value)):
            yield "goal's distance from the origin", float(np.hypot(*value))
    elif value is None or isinstance(value, str | bool):
        yield name, str(value)
    else:
        yield name, value if is_drawable(value) else None


def _training_values(
    config: Config, examples: Sequence[Task]
) -> tuple[dict[str, list[Any]], dict[str, str]]:
    """Each parameter's values in training, and the kind of distribution where one was given."""
    values: dict[str, list[Any]] = {}
    fixed = {k: x for k, x in config.recipe.env_args.items() if k not in config.recipe.vary}
    for task in (*examples, fixed):
        for name, value in _parameters(task).items():
            values.setdefault(name, []).append(value)
    kinds: dict[str, str] = {}
    for key, distribution in config.recipe.vary.items():
        if distribution.kind == "scale":  # its range is relative, so take it from the examples
            continue
        own: dict[str, list[Any]] = {}
        for value in _range_samples(distribution):
            for name, part in _flattened(key, value):
                own.setdefault(name, []).append(part)
        values |= own
        kinds |= dict.fromkeys(own, distribution.kind)
    return values, kinds


def _range_samples(distribution: Distribution) -> list[Any]:
    """Values that span the distribution's range. A normal's is two deviations each way."""
    if distribution.kind == "choice":
        return list(distribution.arguments)
    low, high = np.broadcast_arrays(*(np.asarray(x, float) for x in distribution.arguments))
    if distribution.kind == "normal":
        low, high = low - 2 * high, low + 2 * high
    # Interior points too, since a vector's norm can be least between its bounds.
    shares = np.random.default_rng(0).random((_DRAWS, *low.shape))
    return [low, high, *(low + shares * (high - low))]


def _chart(name: str, scores: _Scores, trained: Sequence[float], kind: str | None) -> Element:
    x = np.array(scores.values, float)
    plot, groups = Plot("", "return", log_x=kind == "loguniform"), _bins(x)
    if len(separate := _separate_values(trained, kind)) > 1:
        for value in separate:
            plot.span(value, value, GREEN)
        caption = (
            f"Trained only at {', '.join(map(brief, separate[:-1]))} and {brief(separate[-1])}."
        )
    elif trained:
        plot.span(min(trained), max(trained), GREEN)
        caption = f"Trained {_range_words(np.array(trained))}"
        caption += ", within two standard deviations." if kind == "normal" else "."
    else:
        caption = "The run records no training range for it."
    series = [(y, c) for y, c in ((scores.before, ORANGE), (scores.after, BLUE)) if y is not None]
    shown = slice(None, None, -(-len(x) // _MOST_DOTS))
    for y, colour in series:
        plot.dots(x[shown], y[shown], colour, 2.5, 0.4)
    if len(groups) > 1:
        for y, colour in series:
            plot.line([x[g].mean() for g in groups], [y[g].mean() for g in groups], colour, 2.5)
        caption += _extremes(x, scores, groups)
    return figure(name, plot.svg(), caption=caption)


def _separate_values(trained: Sequence[float], kind: str | None) -> list[float]:
    """The values in training, if they were a few discrete ones and not a range."""
    values = sorted(set(trained))
    discrete = kind == "choice" or (kind is None and len(trained) >= 2 * len(values))
    return values if discrete and len(values) <= _MOST_GROUPS else []


def _extremes(x: np.ndarray, scores: _Scores, groups: Sequence[np.ndarray]) -> str:
    means = [scores.after[group].mean() for group in groups]
    if min(means) == max(means):
        return ""
    worst, best = (_range_words(x[groups[means.index(pick(means))]]) for pick in (min, max))
    text = f" Lowest {worst} (return {brief(min(means))}); highest {best} ({brief(max(means))})."
    if scores.before is not None:
        if scores.before[first := scores.before.argmin()] < scores.after.min():
            text += (
                f" Before adapting, it fell to {brief(scores.before[first])} at {brief(x[first])}."
            )
        gain = scores.after - scores.before
        stretches = groupby(groups, key=lambda group: gain[group].mean() > 0)
        flat = [np.concatenate(list(own)) for gains, own in stretches if not gains]
        if flat:
            text += (
                f" No gain from adapting {', or '.join(_range_words(x[each]) for each in flat)}."
            )
    return text


def _bins(x: np.ndarray) -> list[np.ndarray]:
    """Groups of indices, of about one size, in the order of x. Equal values stay together."""
    count = min(_MOST_GROUPS, max(len(x) // _FEWEST_IN_A_GROUP, 1))
    edges = np.unique(x)
    if len(edges) > min(_MOST_GROUPS, len(x) / 2):
        edges = np.sort(x)[np.arange(count) * len(x) // count]
    group = np.searchsorted(edges, x, side="right")
    return [np.flatnonzero(group == each) for each in np.unique(group)]


def _range_words(x: np.ndarray) -> str:
    low, high = brief(x.min()), brief(x.max())
    return f"at {low}" if low == high else f"from {low} to {high}"


def _table(name: str, scores: _Scores, trained: Sequence[Any] | None) -> Element:
    rows = []
    for value in sorted(set(scores.values)):
        own = [number for number, x in enumerate(scores.values) if x == value]
        before, after = (
            "" if y is None else str(Estimate.of_returns(y[own, None]))
            for y in (scores.before, scores.after)
        )
        rows.append(
            (value, "yes" if value in (trained or ()) else "no", str(len(own)), before, after)
        )
    returns = ("", "return") if scores.before is None else ("before adapting", "after adapting")
    return table((name, "in training" * bool(trained), "tasks", *returns), rows)


def return_by_unit(measured: Measured) -> Parts:
    """The return on each measured unit of `--conditions`, beside its row of that table."""
    main, units = measured.main, measured.table
    if units is None or not (keys := [name for name in units.columns if name in main.tasks[0]]):
        return []
    scored = defaultdict(list)
    for number, task in enumerate(main.tasks):
        scored[task_id([task[key] for key in keys])].append(number)
    rows = []
    for cells in zip(*units.columns.values(), strict=True):
        row = dict(zip(units.columns, cells, strict=True))
        if numbers := scored.get(task_id([row[key] for key in keys])):
            returns = main.returns[:, numbers].mean(axis=(1, 2))
            rows.append((returns[-1], returns[0], ["" if x is None else str(x) for x in cells]))
    if not rows:
        return []
    adapts = len(main.returns) > 1
    titles = ("before adapting", "after adapting") if adapts else ("", "return")
    shown = [
        (*cells, brief(before) if adapts else "", brief(after))
        for after, before, cells in sorted(rows)[:_MOST_UNITS]
    ]
    text = f"The table's {main.summary.split} units, with the lowest return first."
    more = [note(f"{len(rows) - len(shown)} more are not shown.")] * (len(rows) > len(shown))
    return [tag("p", text), table((*units.columns, *titles), shown), *more]
