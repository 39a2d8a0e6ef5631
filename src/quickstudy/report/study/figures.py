"""A study's pictures."""

from collections.abc import Iterable, Mapping, Sequence
from xml.etree.ElementTree import Element

import numpy as np

from quickstudy.evaluation.long_run import TENTHS
from quickstudy.experiments.comparison_results import Comparison, Method
from quickstudy.experiments.findings import Sweep, Trace
from quickstudy.report.markup import Parts, figure, grid, legend, tag
from quickstudy.report.plot import BLUE, GREEN, GREY, ORANGE, RED, Plot

Colours = Mapping[str, str]

_ROLES = {"method": BLUE, "non-adapting": "#a371f7", "oracle": GREEN, "random": GREY}
_BASELINES = (ORANGE, RED, "#d65db1", "#9a9420")
_Z_95 = 1.96


def colours_of(result: Comparison) -> dict[str, str]:
    own = {
        x.name: _BASELINES[n % len(_BASELINES)] for n, x in enumerate(result.with_role("baseline"))
    }
    return {each.name: own.get(each.name) or _ROLES[each.role] for each in result.methods}


def key_to(names: Iterable[str], colours: Colours, *others: tuple[str, str]) -> Element:
    return legend([*((name, colours[name]) for name in names), *others])


def sweep_figure(sweep: Sweep, colours: Colours) -> Element:
    ticks = sweep.values if sweep.labels else None
    plot = Plot("", "return", x_ticks=ticks, x_texts=sweep.labels, log_x=sweep.is_log)
    if sweep.trained:
        plot.span(sweep.trained[0], sweep.trained[1], GREY)
    if sweep.labels:
        plot.include(x=(-0.5, len(sweep.labels) - 0.5))
    for number, (name, returns) in enumerate(reversed(sweep.returns.items())):
        if sweep.labels:
            plot.dots(
                np.add(sweep.values, 0.05 * (number - len(sweep.returns) / 2)),
                returns,
                colours[name],
                5,
            )
        else:
            plot.line(sweep.values, returns, colours[name])
    # A controller that fails somewhere would flatten the difference between the others.
    values = np.array(list(sweep.returns.values()))
    floor = values.max() - 3 * (values.max() - np.quantile(values, 0.25))
    is_cut = values.min() < floor < values.max()
    if is_cut:
        plot.floor(floor)
    return figure(
        sweep.name, plot.svg(), caption="Lower returns are drawn on the axis." * bool(is_cut)
    )


def trace_figures(trace: Trace, colours: Colours) -> Parts:
    figures = []
    for column, series in trace.columns.items():
        plot = _over_time(trace)
        for name, values in reversed(series.items()):
            plot.line(trace.steps[name], values, colours[name], 1.6)
        figures.append(figure(column, plot.svg()))
    facts = tag("p", f"{trace.task}.", class_="facts")
    return [tag("h4", trace.title), facts, key_to(trace.steps, colours), grid(figures, "medium")]


def estimate_figures(trace: Trace, untold: Sequence[str]) -> Parts:
    figures, steps = [], trace.steps["belief"]
    for name, series in trace.estimates.items():
        plot, mean, margin = _over_time(trace), series["mean"], _Z_95 * np.array(series["std"])
        low, high = np.subtract(mean, margin), np.add(mean, margin)
        if "=" not in name:  # or else it is a choice's probability
            plot.band(steps, low, high, BLUE)
        plot.line(steps, series["truth"], GREEN)
        plot.line(steps, mean, BLUE)
        is_untold = any(name == key or name.startswith((f"{key}[", f"{key}=")) for key in untold)
        title = f"{name}, {trace.title[0].lower()}{trace.title[1:]}"
        figures.append(
            figure(title, plot.svg(), caption="It has not learned to tell this key." * is_untold)
        )
    return figures


def long_run_figures(methods: Sequence[Method], colours: Colours) -> Parts:
    figures = []
    for title, part, scale in (
        ("Reward per step", "reward", 1),
        ("The action's move per step, in % of its range", "action_change", 100),
    ):
        plot = Plot("step", "")
        plot.include(y=(0,) * (part == "action_change"))
        for each in reversed(methods):
            assert each.long_run is not None
            values, steps = getattr(each.long_run, part), each.long_run.steps
            reached = [n for n in range(TENTHS) if values[n] is not None]
            x, y = (
                [(n + 0.5) * steps / TENTHS for n in reached],
                [scale * values[n] for n in reached],
            )
            plot.include(x=(0, steps))
            plot.line(x, y, colours[each.name])
        figures.append(figure(title, plot.svg()))
    return figures


def _over_time(trace: Trace) -> Plot:
    plot = Plot("step", "")
    if trace.jump is not None:
        plot.span(trace.jump, trace.jump, GREY)
    return plot
