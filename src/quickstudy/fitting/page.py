"""A fit's page: each log against the fitted simulator, and the residuals."""

from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from quickstudy.fitting.result import RANGES_FILE, Fit, LogFit
from quickstudy.report.markup import figure, grid, legend, section, table, tag
from quickstudy.report.page import document
from quickstudy.report.plot import BLUE, GREEN, GREY, ORANGE, Plot

_MOST_POINTS, _MOST_ACTIONS = 800, 4


class Curves(NamedTuple):
    """One log and its simulations, with a row for each of its rows."""

    times: np.ndarray
    unit: str  # of the times
    is_first: np.ndarray  # after a gap
    actions: dict[str, np.ndarray]
    readings: np.ndarray  # [rows, columns]
    simulated: np.ndarray
    mended: np.ndarray | None


def fit_page(fit: Fit, curves: Sequence[Curves]) -> str:
    is_good = fit.explains and not fit.missing
    notes = tag("ul", *(tag("li", x) for x in fit.notes)) if fit.notes else None
    verdict = tag(
        "div", tag("p", fit.headline()), notes, class_=f"verdict {'good' if is_good else 'bad'}"
    )
    (titles, *keys), (heads, *logs) = fit.key_rows(), fit.log_rows()
    article = tag(
        "article",
        tag("h2", f"{fit.env} against the plant"),
        verdict,
        section("Keys", table([*titles[:-1], "remark" * any(x[-1] for x in keys)], keys)),
        section("Errors", table(heads, logs)),
        *(
            _log_section(log, own, len(curves) > 1)
            for log, own in zip(fit.logs, curves, strict=True)
        ),
        section(RANGES_FILE, tag("pre", tag("code", fit.ranges_text()))),
    )
    return document([article])


def _log_section(log: LogFit, curves: Curves, has_own_keys: bool) -> Element:
    fitted = [("simulated", BLUE, curves.simulated)]
    fitted += [] if curves.mended is None else [("with what is missing", GREEN, curves.mended)]
    figures = []
    for number, name in enumerate(log.rmse):
        read = curves.readings[:, number]
        own = [(title, colour, values[:, number]) for title, colour, values in fitted]
        figures.append(_chart(name, name, curves, [("logged", GREY, read), *own]))
        residuals = [(title, colour, read - values) for title, colour, values in own]
        figures.append(_chart(f"{name}: logged minus simulated", name, curves, residuals))
    for name, values in list(curves.actions.items())[:_MOST_ACTIONS]:
        figures.append(_chart(name, name, curves, [("played", ORANGE, values)]))
    rows = [[k, f"{x.value:.4g}", f"{x.low:.4g} to {x.high:.4g}"] for k, x in log.keys.items()]
    keys = table(["key", "value from this log", "95% interval"], rows) if has_own_keys else None
    return section(log.file, keys, grid(figures))


def _chart(
    title: str, axis: str, curves: Curves, lines: Sequence[tuple[str, str, np.ndarray]]
) -> Element:
    plot, stride = Plot(f"time ({curves.unit})", axis), -(-len(curves.times) // _MOST_POINTS)
    plot.include(curves.times[[0, -1]].tolist(), [] if np.isfinite(lines[0][2]).any() else [0])
    for _, colour, values in lines:
        rows = np.flatnonzero(np.isfinite(values))[::stride]
        parts = np.cumsum(curves.is_first)[rows]
        for own in np.split(rows, np.flatnonzero(np.diff(parts)) + 1) if len(rows) else ():
            plot.line(curves.times[own], values[own], colour, 2.5 if colour == GREY else 1.2)
    return figure(title, plot.svg(), legend((name, colour) for name, colour, _ in lines))
