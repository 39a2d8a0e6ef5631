"""How training went: the learning curves, and where the time was spent."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from quickstudy.proof.comparison_results import LARGEST_NUMBER
from quickstudy.report.markup import Parts, counted, figure, grid, legend, note, tag
from quickstudy.report.plot import BLUE, GREEN, GREY, ORANGE, Plot, round_ticks, series_colour
from quickstudy.runs.storage.config import Config
from quickstudy.runs.storage.folder import RunFolder

_FEW_ITERATIONS, _NOTABLE_RISE = 8, 0.05  # the rise is a share of the whole curve's range
_MOST_POINTS, _MOST_AGENTS = 250, 8
_X_TITLES = {"env_steps": "environment steps", "iteration": "iteration"}

Line = tuple[str, str, str]  # a metric, its name in the legend, and its colour


class History(NamedTuple):
    """A run's `metrics.jsonl`, as far as it can be read."""

    lines: list[dict[str, float]]
    unreadable: int  # lines that were left out

    def has(self, name: str) -> bool:
        return any(name in line for line in self.lines)

    def series(self, name: str, against: str = "env_steps") -> tuple[np.ndarray, np.ndarray]:
        pairs = [(line[against], line[name]) for line in self.lines if name in line]
        x, y = np.array(pairs, float).reshape(-1, 2).T
        return x, y

    def total(self, name: str) -> float:
        return sum(line.get(name, 0) for line in self.lines)

    def climbing(self) -> str | None:
        """A warning, if the return was still rising when training stopped."""
        from scipy import stats  # slow to import

        steps, returns = self.series("return", "iteration")
        if len(returns) < 2 or self.last("stopped_early"):
            return None
        if len(returns) < _FEW_ITERATIONS:
            is_rising = returns[-1] > returns[0]
        else:
            late = slice(len(returns) // 2, None)
            fit = stats.linregress(steps[late], returns[late], alternative="greater")
            rise = fit.slope * np.ptp(steps[late])
            is_rising = fit.pvalue < 0.05 and rise > _NOTABLE_RISE * np.ptp(returns)
        if not is_rising:
            return None
        return (
            f"It is undertrained: the return was still rising after {steps[-1]:,.0f} iterations, "
            "so more training should help."
        )

    def last(self, name: str) -> float:
        return self.lines[-1].get(name, 0) if self.lines else 0


def read_history(folder: RunFolder) -> History:
    file = folder.path / "metrics.jsonl"
    try:
        texts = file.read_bytes().splitlines() if file.is_file() else []
    except OSError:
        texts = []
    read = [_numbers(text) for text in texts if text.strip()]
    lines = [line for line in read if {"iteration", "env_steps"} <= line.keys()]
    return History(lines, len(read) - len(lines))


def is_drawable(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < LARGEST_NUMBER


def _numbers(text: bytes) -> dict[str, float]:
    try:
        return {name: x for name, x in json.loads(text).items() if is_drawable(x)}
    except (ValueError, AttributeError, RecursionError):  # a kill may have cut it short
        return {}


def learning_curves(config: Config, history: History) -> Parts:
    if not history.lines:
        return [note(_why_empty(config))]
    # Behaviour cloning takes environment steps only to score, so plot it against iterations.
    against = "iteration" if history.has("loss") else "env_steps"
    figures = [
        _chart(title, y_title, drawn, history, against)
        for title, y_title, lines in _charts(config, history)
        if (drawn := [line for line in lines if history.has(line[0])])
    ]
    parts = [grid(figures)]
    if history.unreadable:
        lines = counted(history.unreadable, "line")
        parts.append(note(f"Left out: {lines} of metrics.jsonl, cut short or damaged."))
    return parts


def learning_side_by_side(
    groups: Mapping[str, Sequence[History]], colours: Mapping[str, str]
) -> Element | None:
    """A line for each run, in the colour of its group."""
    plot, names = Plot(_X_TITLES["env_steps"], "return"), {}
    for name, histories in groups.items():
        for history in (each for each in histories if each.has("return")):
            x, y, _, _ = _binned(*history.series("return"))
            plot.line(x, y, colours[name], 1.5)
            names[name] = colours[name]
    if not names:
        return None
    caption = "A line for each run, on training tasks; after adapting, where the method adapts."
    return figure("Return in training", plot.svg(), legend(names.items()), caption=caption)


def time_split(config: Config, history: History) -> Parts:
    total = history.last("seconds")
    if total <= 0:
        return [note(_why_empty(config))]
    environment, policy, update = (
        history.total(f"{part}_seconds") for part in ("environment", "policy", "update")
    )
    shares = [
        # A compiled environment and its policy are one program.
        ("environment" if policy else "environment and policy", environment, BLUE),
        ("policy", policy, GREEN),
        ("update", update, ORANGE),
        ("validation and saving", total - environment - policy - update, GREY),
    ]
    shares = [share for share in shares if share[1] > total / 1000]
    bar = (tag("i", style=f"flex:{x / total:.4f};background:{colour}") for _, x, colour in shares)
    names = ((f"{name}: {duration(x)} ({x / total:.0%})", colour) for name, x, colour in shares)
    pace = f"{duration(total)} in all, at {history.last('env_steps') / total:,.0f} steps a second."
    text = tag("p", f"{pace} Compiling is counted in the part that needed it.")
    return [text, tag("div", *bar, class_="bar"), legend(names)]


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _why_empty(config: Config) -> str:
    if config.adaptation is not None:
        return "An adapted run keeps no record of training. Report on the run that it came from."
    return (
        "metrics.jsonl holds no iterations: training stopped before its first, or the run was "
        "written by Agent.save. From Python, pass out= to qs.train to record them."
    )


def _charts(config: Config, history: History) -> Iterable[tuple[str, str, list[Line]]]:
    # The charts follow from the recorded metrics, since a report never imports a user's class.
    if "num_skills" in config.options and history.has("distance") and history.has("bonus"):
        yield "How far the skills go", "distance", [("distance", "training", BLUE)]
        yield "How distinct they are (0 is the most)", "bonus", [("bonus", "training", BLUE)]
        return
    adapts, team = history.has("return_before"), config.spec.team
    after = "after adapting" if adapts else "training"
    returns = [("return_before", "before adapting", ORANGE), ("return", after, BLUE)]
    # Validation measures what training aims at, which need not be an episode's plain return.
    validation = [("validation_return", "validation", GREEN)]
    if history.has("trial_return"):
        yield "Return", "return", returns
        yield "A trial's total", "return", [("trial_return", "training", BLUE), *validation]
    elif team is not None and team.discount_rate is not None:
        yield "Return", "return", returns
        yield "Return, discounted by elapsed time", "discounted return", validation
    else:
        yield "Return", "return", returns + validation
    yield "Success", "share of episodes", [("success", after, BLUE)]
    losses = [("loss", "training", BLUE), ("validation_loss", "held back", GREEN)]
    yield "Loss", "loss", losses
    if team is not None and not team.solo:
        names = [str(agent.name) for agent in team.agents[:_MOST_AGENTS]]
        title = (
            "Each agent's return" if len(names) == len(team.agents) else "The first agents' returns"
        )
        yield title, "return", [(f"return/{x}", x, series_colour(n)) for n, x in enumerate(names)]


def _chart(title: str, y_title: str, lines: list[Line], history: History, against: str) -> Element:
    counts = round_ticks(1, history.last(against), 1) if against == "iteration" else None
    plot, caption = Plot(_X_TITLES[against], y_title, x_ticks=counts), ""
    for metric, _, colour in lines:
        every_x, every_y = history.series(metric, against)
        x, y, low, high = _binned(every_x, every_y)
        if len(x) < len(every_x):
            plot.band(x, low, high, colour)
            caption = "Lines are means of neighbouring iterations. Bands reach their extremes."
        if metric == "validation_return":
            plot.dots(x, y, colour, 3 if len(x) < 40 else 1.5)
        else:
            plot.line(x, y, colour)
    return figure(title, plot.svg(), legend(line[1:] for line in lines), caption=caption)


def _binned(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, ...]:
    """The mean x, and the mean, least and greatest y, of groups of neighbouring points."""
    starts = np.linspace(0, len(x), min(len(x), _MOST_POINTS), endpoint=False).astype(int)
    sizes = np.diff(starts, append=len(x))
    means = (np.add.reduceat(each, starts) / sizes for each in (x, y))
    return *means, np.minimum.reduceat(y, starts), np.maximum.reduceat(y, starts)
