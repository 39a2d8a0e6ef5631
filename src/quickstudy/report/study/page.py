"""A study's page. It is made from the folder alone, and runs no code of the user's."""

from xml.etree.ElementTree import Element

from quickstudy.core.errors import InputError
from quickstudy.core.intervals import figure
from quickstudy.evaluation.estimates import accuracy_rows
from quickstudy.evaluation.limits import percent
from quickstudy.evaluation.results import value_words
from quickstudy.experiments.comparison_results import NOTES
from quickstudy.report.learning import learning_side_by_side
from quickstudy.report.markup import Parts, counted, grid, legend, note, section, table, tag
from quickstudy.report.page import document
from quickstudy.report.plot import BLUE, GREEN, GREY
from quickstudy.report.run_article import settings_listing
from quickstudy.report.study import figures
from quickstudy.report.study.summary import Study, read_study, summary, tunings, untold_keys
from quickstudy.report.verdict import verdict_box
from quickstudy.storage.folder import RunFolder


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
    result, words, colours = study.result, summary(study), figures.colours_of(study.result)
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
            figure(stage.worst or 0),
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
                figure(x["return"]),
                str(x["stage"] + 1),
                *(value_words(x["task"].get(k)) for k in keys),
            )
            for x in ours.worst_tasks
        ]
        parts += [tag("h4", "belief's worst tasks"), table(("return", "episode", *keys), worst)]
    return parts


def _conditions(study: Study, colours: figures.Colours) -> Parts:
    sweeps, why = study.findings.sweeps, _why(study, "the conditions")
    if not sweeps:
        return why or [note("No key is a number, a short vector or a choice.")]
    text = (
        "The return in a first episode. One key changes, and the others stay as in a typical task."
    )
    names = figures.key_to(sweeps[0].returns, colours, ("trained range", f"{GREY}40"))
    return [tag("p", text), names, grid(figures.sweep_figure(x, colours) for x in sweeps), *why]


def _traces(study: Study, colours: figures.Colours) -> Parts:
    drawn = [x for trace in study.findings.traces for x in figures.trace_figures(trace, colours)]
    text = [tag("p", "A first episode, in which belief begins by knowing nothing.")] * bool(drawn)
    return [*text, *drawn, *_why(study, "traces"), *_why(study, "the jump")]


def _estimates(study: Study) -> Parts:
    if not study.ours.estimates:
        return [note("These tasks are no vectors of numbers, so there is no estimate to show.")]
    titles, *rows = accuracy_rows(study.ours.estimates)
    traces, untold = study.findings.traces, untold_keys(study.ours)
    shown = [*traces[:1], *(each for each in traces if each.jump is not None)]
    drawn = [x for trace in shown for x in figures.estimate_figures(trace, untold)]
    names = legend([("the estimate, in its 95% band", BLUE), ("the truth", GREEN)])
    return [table(titles, rows), *([names, grid(drawn, "medium")] if drawn else [])]


def _long_run(study: Study, colours: figures.Colours) -> Parts:
    if not (ran := [each for each in study.result.methods if each.long_run]):
        return _why(study, "the long run")
    text = "One episode on each of some tasks, which goes on past the time limit."
    names = figures.key_to((each.name for each in ran), colours)
    lines = (tag("p", line) for x in ran if x.long_run for line in x.long_run.lines(x.name))
    return [tag("p", text), names, grid(figures.long_run_figures(ran, colours)), *lines]


def _decay(study: Study, colours: figures.Colours) -> Parts:
    sweeps, why = study.findings.decay, _why(study, "noise and delay")
    if not sweeps:
        return why or [note("This simulator can be given neither.")]
    text = "The return in a first episode. Nothing was trained or tuned again for these."
    names = figures.key_to(sweeps[0].returns, colours)
    return [tag("p", text), names, grid(figures.sweep_figure(x, colours) for x in sweeps), *why]


def _files(study: Study) -> Parts:
    items = [tag("li", tag("code", name)) for name in study.findings.exports]
    items.append(tag("li", tag("code", "belief"), " is a run, for eval, adapt, play and export."))
    return [tag("ul", *items), *_why(study, "controller.c"), *_why(study, "controller.onnx")]


def _why(study: Study, part: str) -> Parts:
    reason = study.findings.missing.get(part)
    return [tag("p", f"Left out: {part}. {reason}", class_="note reason")] if reason else []
