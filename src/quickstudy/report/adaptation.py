"""The adaptation curve with its controls, as a chart and as a table."""

from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from quickstudy.core.intervals import Estimate
from quickstudy.proof.scores import Stage
from quickstudy.proof.wording import stage_rows
from quickstudy.report.markup import Parts, figure, grid, legend, table, tag
from quickstudy.report.measuring import Measured
from quickstudy.report.plot import BLUE, GREY, ORANGE, RED, Plot, round_ticks, series_colour

_MOST_DOTS = 25


class Curve(NamedTuple):
    name: str
    colour: str
    stages: Sequence[Stage]  # a single stage is drawn as a level line


def _curve_chart(curves: Sequence[Curve], by_steps: bool, score: str = "returns") -> Element:
    """`by_steps` puts methods whose stages differ on one axis. `score` is a field of a stage."""
    y_title = "return" if score == "returns" else "share of episodes"
    last = max(curve.stages[-1].stage for curve in curves)
    if not last:
        return _side_by_side(curves, y_title, score)
    if by_steps:
        plot = Plot("steps spent on the new task", y_title)
    else:
        plot = Plot("stage of adaptation", y_title, x_ticks=round_ticks(0, last, 1))
    plot.include(y=(0, 1) if score == "success" else ())
    for _, colour, stages in sorted(curves, key=lambda curve: len(curve.stages) > 1):
        mean, low, high = np.array([_bounds(getattr(stage, score)) for stage in stages]).T
        if len(stages) == 1:
            plot.level(mean[0], low[0], high[0], colour)
            continue
        x = [stage.env_steps if by_steps else stage.stage for stage in stages]
        plot.band(x, low, high, colour)
        plot.line(x, mean, colour)
        if len(x) <= _MOST_DOTS:
            plot.dots(x, mean, colour)
    return plot.svg()


def curve_figures(curves: Sequence[Curve], by_steps: bool, caption: str) -> Parts:
    figures = []
    for title, score in (("Return", "returns"), ("Success", "success")):
        if drawn := [x for x in curves if all(getattr(stage, score) for stage in x.stages)]:
            shown = _without_far_random(drawn) if score == "returns" else drawn
            names, chart = legend(x[:2] for x in shown), _curve_chart(shown, by_steps, score)
            text = caption + " Random play lies far below." * (len(shown) < len(drawn))
            figures.append(figure(f"{title} in evaluation", chart, names, caption=text))
    return figures


def _without_far_random(curves: list[Curve]) -> list[Curve]:
    """Leave random play out if it would stretch the axis and flatten the other curves."""
    others = [curve for curve in curves if curve.colour != GREY]
    ours, everyone = (
        [_bounds(x.returns) for each in own for x in each.stages] for own in (others, curves)
    )
    return others if ours and np.min(ours) - np.min(everyone) > 3 * np.ptp(ours) else curves


def curve_table(curves: Sequence[Curve]) -> Element:
    titles, *rows = stage_rows(["played by"], {(x.name,): x.stages for x in curves})
    if all(len(curve.stages) == 1 for curve in curves):  # the stage and its steps say nothing
        titles = (titles[0], "", "", *titles[3:])
    return table(titles, rows)


def adaptation_curve(measured: Measured) -> Parts:
    main, result = measured.main.summary, measured.main.comparison
    assert result is not None
    curves = [Curve("the agent", BLUE, main.curve)]
    unadapted = [Curve("without adapting", ORANGE, main.curve[:1])] * (len(main.curve) > 1)
    others = [Curve(x.name, series_colour(2 + n), x.curve) for n, x in enumerate(main.baselines)]
    others += [Curve(x.name, GREY, x.curve) for x in result.with_role("random")]
    if measured.ood is not None:
        others.append(Curve("the agent, on ood tasks", RED, measured.ood.summary.curve))
    caption = f"With 95% intervals over {'tasks' if main.tasks > 1 else 'episodes'}."
    figures = curve_figures(curves + unadapted + others, False, caption)
    return [
        tag("p", f"{main._heading()}. The checkpoint is of iteration {measured.iteration:,}."),
        grid([*figures, curve_table(curves + others)], "wide with-table"),
        *(tag("p", x) if isinstance(x, str) else table(x[0], x[1:]) for x in main._details()),
    ]


def _side_by_side(curves: Sequence[Curve], y_title: str, score: str) -> Element:
    plot = Plot("", y_title, x_ticks=())
    plot.include((-0.5, len(curves) - 0.5), (0, 1) if score == "success" else ())
    for place, (_, colour, stages) in enumerate(curves):
        mean, low, high = _bounds(getattr(stages[0], score))
        plot.band([place - 0.2, place + 0.2], [low, low], [high, high], colour)
        plot.line([place - 0.2, place + 0.2], [mean, mean], colour, 3)
    return plot.svg()


def _bounds(estimate: Estimate) -> tuple[float, float, float]:
    mean, low, high = estimate.mean, estimate.low, estimate.high
    return mean, mean if low is None else low, mean if high is None else high
