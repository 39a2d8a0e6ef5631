"""Several runs on the same axes: a comparison, or the runs that a user has named together."""

from collections.abc import Sequence
from operator import attrgetter
from xml.etree.ElementTree import Element

import numpy as np

from quickstudy.proof.wording import label
from quickstudy.report.adaptation import Curve, curve_figures, curve_table
from quickstudy.report.commands import compare_command, python_objects
from quickstudy.report.learning import duration, learning_side_by_side
from quickstudy.report.markup import counted, grid, note, section, table, tag
from quickstudy.report.measuring import Measured
from quickstudy.report.plot import GREY, series_colour
from quickstudy.report.subjects import Compared, Run
from quickstudy.report.summary import Summary, comparison_summary


def comparison_article(compared: Compared) -> Element:
    result, runs = compared.result, compared.runs
    names = dict.fromkeys([*(method.name for method in (result.methods if result else ())), *runs])
    colours = {name: series_colour(number) for number, name in enumerate(names)} | {"random": GREY}
    histories = {name: [run.history for run in own] for name, own in runs.items()}
    learning = learning_side_by_side(histories, colours)
    parts = [comparison_summary(result).box()]
    if result is not None:
        curves = [Curve(label(x), colours[x.name], x.curve) for x in result.methods]
        figures = curve_figures(curves, True, "With 95% intervals.")
        scores = grid([*figures, curve_table(curves)], "wide with-table")
        parts.append(section("Scores", tag("p", f"{result.heading()}."), scores))
    if learning is not None:
        parts.append(section("Learning", grid([learning, _costs(compared)], "wide with-table")))
    configs = {name: own[0].config for name, own in runs.items()}
    if result is not None and configs and not any(map(python_objects, configs.values())):
        command = tag("pre", tag("code", compare_command(result, configs)))
        text = note("The first seed of each method follows. For any other run, name its folder.")
        parts.append(section("To repeat it", command, text))
    title = f"Comparison on {result.env}" if result else "Comparison"
    return tag("article", tag("h2", title), tag("p", compared.name, class_="facts"), *parts)


def side_by_side(runs: Sequence[Run]) -> list[Element]:
    """An article for each environment that several of the runs share."""
    articles = []
    for env in dict.fromkeys(run.config.env_name for run in runs):
        own = [run for run in runs if run.config.env_name == env]
        colours = {run.name: series_colour(number) for number, run in enumerate(own)}
        scored = [(x.name, x.measured.main) for x in own if isinstance(x.measured, Measured)]
        curves = [Curve(name, colours[name], main.summary.curve) for name, main in scored]
        figures = curve_figures(curves, True, "With 95% intervals.")
        learning = learning_side_by_side({run.name: [run.history] for run in own}, colours)
        figures += [] if learning is None else [learning]
        if len(own) > 1 and figures:
            title = tag("h2", f"{len(own)} runs on {env}")
            numbers = curve_table(curves) if curves else None
            articles.append(
                tag("article", title, _warning_if_tasks_differ(own), grid(figures), numbers)
            )
    return articles


def _warning_if_tasks_differ(runs: Sequence[Run]) -> Element | None:
    tasks = attrgetter("env_args", "vary", "conditions", "reset_seed")
    configs = [run.config for run in runs]
    settings = [(tasks(x.recipe), x.spec.horizon, x.adaptation) for x in configs]
    if all(each == settings[0] for each in settings):
        return None
    headline = "These runs differ in their tasks or horizon, so their returns may not compare."
    return Summary("plain", headline).box()


def _costs(compared: Compared) -> Element:
    rows = []
    for name, runs in compared.runs.items():
        steps, seconds = (
            float(np.mean([run.history.last(total) for run in runs]))
            for total in ("env_steps", "seconds")
        )
        update = float(np.mean([run.history.total("update_seconds") for run in runs]))
        share = f"{update / seconds:.0%}" if seconds else ""
        rows.append((name, counted(len(runs), "seed"), f"{steps:,.0f}", duration(seconds), share))
    return table(("method", "mean of", "steps", "time", "in updates"), rows)
