"""A study's page. It is made from the folder alone, and runs no code of the user's."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from xml.etree.ElementTree import Element

import numpy as np

from quickstudy.core import intervals
from quickstudy.core.errors import InputError
from quickstudy.proof.comparison_results import Comparison
from quickstudy.proof.data_sheet import MARGINS_NOTE, data_sheet
from quickstudy.proof.estimates import accuracy_rows
from quickstudy.proof.findings import Sweep, Trace
from quickstudy.proof.scores import TENTHS, Method
from quickstudy.proof.wording import label, percent, unlearned_keys, value_words
from quickstudy.report.learning import learning_side_by_side
from quickstudy.report.markup import Parts, counted, figure, grid, legend, note, section, table, tag
from quickstudy.report.page import document
from quickstudy.report.plot import BLUE, GREEN, GREY, ORANGE, RED, Plot
from quickstudy.report.run_article import settings_listing
from quickstudy.report.subjects import Study, read_study
from quickstudy.report.summary import Summary, study_summary
from quickstudy.runs.storage.folder import RunFolder

Colours = Mapping[str, str]

_ROLES = {"method": BLUE, "non-adapting": "#a371f7", "oracle": GREEN, "random": GREY}
_BASELINES = (ORANGE, RED, "#d65db1", "#9a9420")
_MODES = {"shadow": GREY, "bad_input": ORANGE, "unfamiliar": "#a371f7", "limit": RED}
_Z_95 = 1.96


def study_page(folder: RunFolder, results: RunFolder | None = None) -> str:
    try:
        return document([_article(read_study(folder, results))])
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(
            f"{folder.name}'s results are damaged: {error!r}. Repeat the study command, which "
            "keeps the runs and writes them anew."
        ) from error


def _article(study: Study) -> Element:
    result, colours = study.result, colours_of(study.result)
    facts = [study.name, f"seed {result.seeds[0]}", f"{counted(result.steps, 'step')} of training"]
    learning = learning_side_by_side({k: [x.history] for k, x in study.runs.items()}, colours)
    return tag(
        "article",
        tag("h2", f"A controller for {result.env}"),
        tag("p", " · ".join(facts), class_="facts"),
        *_opening(study),
        section("Scores", *_scores(study)),
        section("Against each condition", *_conditions(study, colours)),
        section("Step by step", *_traces(study, colours)),
        *_hand_over(study, colours),
        section("What it finds out", *_estimates(study)),
        section("Running on", *_long_run(study, colours)),
        section("With noise and delay", *_decay(study, colours)),
        section("Learning", None if learning is None else grid([learning])),
        section("Files", *_files(study)),
        section("Settings", settings_listing(study.runs["belief"])),
    )


def _opening(study: Study) -> Parts:
    """The verdict, and right under it the specifications, which an engineer signs for."""
    summary, (sheet, verdict) = (
        study_summary(study),
        (data_sheet(study.result.methods), study.result.verdict),
    )
    if not (sheet and verdict):
        return [summary.box()]
    judged = len(verdict.lines()) - 1
    parts = [table(sheet[0], sheet[1:]), *[note(MARGINS_NOTE)] * bool(study.ours.margins)]
    parts += _why_missing(study, "the margins")
    return [
        summary._replace(lines=summary.lines[:judged], advice=()).box(),
        tag("div", section("Specifications", *parts), class_="sheet"),
        Summary("plain", "In brief", summary.lines[judged:], summary.advice).box(),
    ]


def _hand_over(study: Study, colours: Colours) -> Parts:
    drawn = [
        x for trace in study.findings.traces if trace.modes for x in _trace_figures(trace, colours)
    ]
    text = (
        "The baseline is in control while belief watches, and then hands over. Later belief's "
        "sensors give NaN for a while. It falls back, and returns by itself."
    )
    parts = [*[tag("p", text)] * bool(drawn), *drawn[1:], *_why_missing(study, "the hand-over")]
    return [section("Taking over", *parts)] if parts else []


def _scores(study: Study) -> Parts:
    result, ours = study.result, study.ours
    rows = [
        (
            label(each) + f", episode {stage.stage + 1}" * (each is ours),
            str(stage.returns),
            intervals.figure(stage.worst or 0),
            str(ours.first_versus[each.name]) if each is not ours else "",
            f"{stage.tripped:.1%}",
            str(stage.success or ""),
        )
        for each in result.methods
        for stage in each.curve
    ]
    titles = ["controller", "return", "worst 5%", "lead of belief's episode 1"]
    titles.append("failed" * any(each.tripped for each in result.methods))
    titles.append("success" * any(row[-1] for row in rows))
    text = f"{result.heading()}. All met the same tasks and starts. The intervals are of 95%."
    return [tag("p", text), table(titles, rows), *_limits(study), *_worst_tasks(ours)]


def _limits(study: Study) -> Parts:
    if not (limits := study.ours.limits):
        return []
    rows = [(x.name, *map(percent, x.limits.values())) for x in study.result.methods if x.limits]
    return [tag("h4", "Episodes that break a limit"), table(("controller", *limits), rows)]


def _worst_tasks(ours: Method) -> Parts:
    if not ours.worst_tasks:
        return []
    keys, rows = list(ours.worst_tasks[0]["task"]), []
    for each in ours.worst_tasks:
        values = (value_words(each["task"].get(key)) for key in keys)
        rows.append((intervals.figure(each["return"]), str(each["stage"] + 1), *values))
    return [tag("h4", "belief's worst tasks"), table(("return", "episode", *keys), rows)]


def _conditions(study: Study, colours: Colours) -> Parts:
    sweeps, why = study.findings.sweeps, _why_missing(study, "the conditions")
    if not sweeps:
        return why or [note("No key is a number, a short vector or a choice.")]
    text = "One key changes, and the others stay as in a typical task."
    return [*_sweeps(sweeps, colours, text, ("trained range", f"{GREY}40")), *why]


def _decay(study: Study, colours: Colours) -> Parts:
    sweeps, why = study.findings.decay, _why_missing(study, "noise and delay")
    if not sweeps:
        return why or [note("This simulator can be given neither.")]
    return [*_sweeps(sweeps, colours, "Nothing was trained or tuned again for these."), *why]


def _sweeps(sweeps: Sequence[Sweep], colours: Colours, text: str, *more: tuple[str, str]) -> Parts:
    names, figures = (
        _legend(sweeps[0].returns, colours, *more),
        (sweep_figure(x, colours) for x in sweeps),
    )
    return [tag("p", f"The return in a first episode. {text}"), names, grid(figures)]


def _traces(study: Study, colours: Colours) -> Parts:
    drawn = [
        x
        for trace in study.findings.traces
        if not trace.modes
        for x in _trace_figures(trace, colours)
    ]
    text = [tag("p", "A first episode, in which belief begins by knowing nothing.")] * bool(drawn)
    return [*text, *drawn, *_why_missing(study, "traces"), *_why_missing(study, "the jump")]


def _estimates(study: Study) -> Parts:
    if not study.ours.estimates:
        return [note("These tasks are no vectors of numbers, so there is no estimate to show.")]
    titles, *rows = accuracy_rows(study.ours.estimates)
    traces, unlearned = study.findings.traces, unlearned_keys(study.ours)
    shown = [*traces[:1], *(each for each in traces if each.jump is not None)]
    drawn = [x for trace in shown for x in _estimate_figures(trace, unlearned)]
    names = legend([("the estimate, in its 95% band", BLUE), ("the truth", GREEN)])
    return [table(titles, rows), *([names, grid(drawn, "medium")] if drawn else [])]


def _long_run(study: Study, colours: Colours) -> Parts:
    if not (ran := [each for each in study.result.methods if each.long_run]):
        return _why_missing(study, "the long run")
    text = "One episode on each of some tasks, which goes on past the time limit."
    names = _legend((each.name for each in ran), colours)
    return [tag("p", text), names, grid(_long_run_figures(ran, colours))]


def _files(study: Study) -> Parts:
    items = [tag("li", tag("code", name)) for name in study.findings.exports]
    items.append(tag("li", tag("code", "belief"), " is a run, for eval, adapt, play and export."))
    return [
        tag("ul", *items),
        *_why_missing(study, "controller.c"),
        *_why_missing(study, "controller.onnx"),
    ]


def _why_missing(study: Study, part: str) -> Parts:
    reason = study.findings.missing.get(part)
    return [tag("p", f"Left out: {part}. {reason}", class_="note reason")] if reason else []


def colours_of(result: Comparison) -> dict[str, str]:
    own = {
        x.name: _BASELINES[n % len(_BASELINES)] for n, x in enumerate(result.with_role("baseline"))
    }
    return {each.name: own.get(each.name) or _ROLES[each.role] for each in result.methods}


def _legend(names: Iterable[str], colours: Colours, *others: tuple[str, str]) -> Element:
    return legend([*((name, colours[name]) for name in names), *others])


def sweep_figure(sweep: Sweep, colours: Colours) -> Element:
    ticks = sweep.values if sweep.labels else None
    plot = Plot("", "return", x_ticks=ticks, x_texts=sweep.labels, log_x=sweep.is_log)
    if sweep.trained:
        plot.span(sweep.trained[0], sweep.trained[1], GREY)
    for number, (name, returns) in enumerate(reversed(sweep.returns.items())):
        if sweep.labels:
            offset = 0.05 * (number - len(sweep.returns) / 2)  # so that equal dots stay apart
            plot.include(x=(-0.5, len(sweep.labels) - 0.5))
            plot.dots(np.add(sweep.values, offset), returns, colours[name], 5)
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


def _trace_figures(trace: Trace, colours: Colours) -> Parts:
    figures = []
    for column, series in trace.columns.items():
        plot = _over_time(trace)
        if column in trace.set_points:
            plot.line(trace.steps["belief"], trace.set_points[column], GREY, 1.2)
        for bound in trace.limits.get(column, ()):
            plot.level(bound, bound, bound, RED)
        for name, values in reversed(series.items()):
            plot.line(trace.steps[name], values, colours[name], 1.6)
        figures.append(figure(column, plot.svg()))
    facts = tag("p", f"{trace.task}.", class_="facts")
    others = [("set-point", GREY)] * bool(trace.set_points)
    others += [("limit", RED)] * any(trace.limits.values())
    others += [
        (f"fallback: {x.replace('_', ' ')}", f"{_MODES[x]}40")
        for x in _MODES
        if x in (trace.modes or ())
    ]
    names = _legend(trace.steps, colours, *others)
    return [tag("h4", trace.title), facts, names, grid(figures, "medium")]


def _estimate_figures(trace: Trace, unlearned: Sequence[str]) -> Parts:
    figures, steps = [], trace.steps["belief"]
    for name, series in trace.estimates.items():
        plot, mean, margin = _over_time(trace), series["mean"], _Z_95 * np.array(series["std"])
        low, high = np.subtract(mean, margin), np.add(mean, margin)
        if "=" not in name:  # a choice's probability, named KEY=VALUE, has no band
            plot.band(steps, low, high, BLUE)
        plot.line(steps, series["truth"], GREEN)
        plot.line(steps, mean, BLUE)
        is_unlearned = any(
            name == key or name.startswith((f"{key}[", f"{key}=")) for key in unlearned
        )
        title = f"{name}, {trace.title[0].lower()}{trace.title[1:]}"
        figures.append(
            figure(title, plot.svg(), caption="It has not learned to tell this key." * is_unlearned)
        )
    return figures


def _long_run_figures(methods: Sequence[Method], colours: Colours) -> Parts:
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
            x = [(n + 0.5) * steps / TENTHS for n in reached]
            plot.include(x=(0, steps))
            plot.line(x, [scale * values[n] for n in reached], colours[each.name])
        figures.append(figure(title, plot.svg()))
    return figures


def _over_time(trace: Trace) -> Plot:
    plot = Plot("step", "")
    if trace.jump is not None:
        plot.span(trace.jump, trace.jump, GREY)
    for mode, run in groupby(
        zip(trace.modes or (), trace.steps["belief"], strict=False), lambda x: x[0]
    ):
        if mode in _MODES:
            steps = [step for _, step in run]
            plot.span(steps[0], steps[-1] + 1, _MODES[mode])
    return plot
