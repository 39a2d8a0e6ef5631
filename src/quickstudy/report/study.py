"""A study's page. It is made from the folder alone, and runs no code of the user's."""

from collections.abc import Iterable, Mapping, Sequence
from xml.etree.ElementTree import Element

import numpy as np

from quickstudy.core import intervals
from quickstudy.core.errors import InputError
from quickstudy.proof.comparison_results import NOTES, Comparison, Method
from quickstudy.proof.estimates import accuracy_rows
from quickstudy.proof.findings import Sweep, Trace
from quickstudy.proof.limits import percent
from quickstudy.proof.long_run import TENTHS
from quickstudy.proof.results import value_words
from quickstudy.report.learning import learning_side_by_side
from quickstudy.report.markup import Parts, counted, figure, grid, legend, note, section, table, tag
from quickstudy.report.page import document
from quickstudy.report.plot import BLUE, GREEN, GREY, ORANGE, RED, Plot
from quickstudy.report.run_article import settings_listing
from quickstudy.report.summary import Study, read_study, summary, tunings, untold_keys
from quickstudy.report.verdict import verdict_box
from quickstudy.runs.storage.folder import RunFolder

# A study's pictures.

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


# A study's page.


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
    result, words, colours = study.result, summary(study), colours_of(study.result)
    advice = [
        tag("p", tag("strong", "What to do next")),
        tag("ul", *(tag("li", x) for x in words.advice)),
    ]
    facts = [study.name, f"seed {result.seeds[0]}", f"{counted(result.steps, 'step')} of training"]
    learning = learning_side_by_side({k: [x.history] for k, x in study.runs.items()}, colours)
    return tag(
        "article",
        tag("h2", f"A controller for {result.env}"),
        tag("p", " · ".join(facts), class_="facts"),
        verdict_box(
            words.mood,
            words.headline,
            *(tag("p", x) for x in words.lines),
            *advice * bool(words.advice),
        ),
        section("Scores", *_scores(study)),
        section("Against each condition", *_conditions(study, colours)),
        section("Step by step", *_traces(study, colours)),
        section("What it finds out", *_estimates(study)),
        section("Running on", *_long_run(study, colours)),
        section("With noise and delay", *_decay(study, colours)),
        section("Learning", None if learning is None else grid([learning])),
        section("Files", *_files(study)),
        section("Settings", settings_listing(study.runs["belief"])),
    )


def _scores(study: Study) -> Parts:
    result, ours = study.result, study.ours
    has_trips = any(each.contender.tripped for each in result.methods)
    rows = [
        (
            each.name + NOTES.get(each.role, "") + f", episode {stage.stage + 1}" * (each is ours),
            str(stage.returns),
            intervals.figure(stage.worst or 0),
            str(ours.first_versus[each.name]) if each is not ours else "",
            f"{stage.tripped:.1%}" * has_trips,
            str(stage.success or ""),
        )
        for each in result.methods
        for stage in each.curve
    ]
    success = "success" * any(row[-1] for row in rows)
    parts = [
        tag(
            "p", f"{result.heading()}. All met the same tasks and starts. The intervals are of 95%."
        ),
        table(
            (
                "controller",
                "return",
                "worst 5%",
                "lead of belief's episode 1",
                "failed" * has_trips,
                success,
            ),
            rows,
        ),
    ]
    parts += [tag("p", text) for text in tunings(result)]
    if ours.limits:
        shares = [(x.name, *map(percent, x.limits.values())) for x in result.methods if x.limits]
        parts += [
            tag("h4", "Episodes that break a limit"),
            table(("controller", *ours.limits), shares),
        ]
    if ours.worst_tasks:
        keys = list(ours.worst_tasks[0]["task"])
        worst = [
            (
                intervals.figure(x["return"]),
                str(x["stage"] + 1),
                *(value_words(x["task"].get(k)) for k in keys),
            )
            for x in ours.worst_tasks
        ]
        parts += [tag("h4", "belief's worst tasks"), table(("return", "episode", *keys), worst)]
    return parts


def _conditions(study: Study, colours: Colours) -> Parts:
    sweeps, why = study.findings.sweeps, _why(study, "the conditions")
    if not sweeps:
        return why or [note("No key is a number, a short vector or a choice.")]
    text = (
        "The return in a first episode. One key changes, and the others stay as in a typical task."
    )
    names = key_to(sweeps[0].returns, colours, ("trained range", f"{GREY}40"))
    return [tag("p", text), names, grid(sweep_figure(x, colours) for x in sweeps), *why]


def _traces(study: Study, colours: Colours) -> Parts:
    drawn = [x for trace in study.findings.traces for x in trace_figures(trace, colours)]
    text = [tag("p", "A first episode, in which belief begins by knowing nothing.")] * bool(drawn)
    return [*text, *drawn, *_why(study, "traces"), *_why(study, "the jump")]


def _estimates(study: Study) -> Parts:
    if not study.ours.estimates:
        return [note("These tasks are no vectors of numbers, so there is no estimate to show.")]
    titles, *rows = accuracy_rows(study.ours.estimates)
    traces, untold = study.findings.traces, untold_keys(study.ours)
    shown = [*traces[:1], *(each for each in traces if each.jump is not None)]
    drawn = [x for trace in shown for x in estimate_figures(trace, untold)]
    names = legend([("the estimate, in its 95% band", BLUE), ("the truth", GREEN)])
    return [table(titles, rows), *([names, grid(drawn, "medium")] if drawn else [])]


def _long_run(study: Study, colours: Colours) -> Parts:
    if not (ran := [each for each in study.result.methods if each.long_run]):
        return _why(study, "the long run")
    text = "One episode on each of some tasks, which goes on past the time limit."
    names = key_to((each.name for each in ran), colours)
    lines = (tag("p", line) for x in ran if x.long_run for line in x.long_run.lines(x.name))
    return [tag("p", text), names, grid(long_run_figures(ran, colours)), *lines]


def _decay(study: Study, colours: Colours) -> Parts:
    sweeps, why = study.findings.decay, _why(study, "noise and delay")
    if not sweeps:
        return why or [note("This simulator can be given neither.")]
    text = "The return in a first episode. Nothing was trained or tuned again for these."
    names = key_to(sweeps[0].returns, colours)
    return [tag("p", text), names, grid(sweep_figure(x, colours) for x in sweeps), *why]


def _files(study: Study) -> Parts:
    items = [tag("li", tag("code", name)) for name in study.findings.exports]
    items.append(tag("li", tag("code", "belief"), " is a run, for eval, adapt, play and export."))
    return [tag("ul", *items), *_why(study, "controller.c"), *_why(study, "controller.onnx")]


def _why(study: Study, part: str) -> Parts:
    reason = study.findings.missing.get(part)
    return [tag("p", f"Left out: {part}. {reason}", class_="note reason")] if reason else []
