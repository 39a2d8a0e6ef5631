"""What a run's evaluation comes to, in plain words, and what to try if that is not good."""

import math
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from quickstudy.core.errors import shell_word
from quickstudy.core.intervals import Estimate, figure
from quickstudy.plants.checks.survey import scenario_warning
from quickstudy.proof.held_out import DetailedEvaluation
from quickstudy.proof.results import HELD_OUT, Evaluation, failures_note
from quickstudy.report.learning import History
from quickstudy.report.markup import counted, tag
from quickstudy.report.measuring import Measured
from quickstudy.runs.storage.config import Config
from quickstudy.runs.storage.folder import COMPARISON_FILE

Advice = tuple[str, str | None]  # a sentence, and the command that it ends in

_ENOUGH_TASKS = 100


def verdict_box(mood: str, headline: str, *parts: Element | None) -> Element:
    """`mood` is good, bad or plain."""
    return tag("div", tag("p", tag("strong", headline)), *parts, class_=f"verdict {mood}")


def verdict(run: str, config: Config, history: History, measured: Measured) -> Element:
    main = measured.main.summary
    if main.skills is not None:
        return verdict_box("plain", str(main.skills))
    mood, headline, lines = "plain", f"It scores {main.curve[-1].returns}.", []
    if main.verdict is not None:
        headline, *lines = main.verdict.lines()
    if (words := main.adaptation()) is None:
        lines.append(
            f"That is the mean return on {_tasks(main)}. {_why_one_stage(config, history)}"
        )
    else:
        mood, headline = words.mood, f"{headline} {words.headline}"
        lines += [f"On {_tasks(main)}, {_change(main)}", words.evidence]
    if main.verdict is not None:  # the user's own controller is the measure, if there is one
        mood = main.verdict.mood
    if measured.ood is not None:
        ood = measured.ood.summary
        lines.append(f"On {_tasks(ood)}, {_change(ood)}")
        if main.adapts and ood.adapts is False:
            lines.append("There, it did not clearly adapt. If such tasks matter, train on them.")
    if measured.random is not None:
        is_above, line = _against_random(measured.main, measured.random)
        lines.append(line)
        if not is_above:
            headline += " But the agent is weak." * (mood == "good")
            mood = "bad"
    lines += [*main.proof(), *filter(None, [history.climbing(), scenario_warning(measured.traits)])]
    if main.failures:
        lines.append(failures_note(main.failures))
    parts = [tag("p", line) for line in lines]
    if mood == "bad":
        advice = _advice(run, config, history, main)
        items = (tag("li", text, code and " ", code and tag("code", code)) for text, code in advice)
        parts += [tag("p", tag("strong", "What to try")), tag("ul", *items)]
    return verdict_box(mood, headline, *parts)


def _against_random(agent: DetailedEvaluation, random: DetailedEvaluation) -> tuple[bool, str]:
    ours, theirs = agent.summary.curve[-1], random.summary.curve[0]
    if ours.discounted_return and theirs.discounted_return:  # which is what training aimed at
        is_ahead = (ours.discounted_return.low or -math.inf) > (theirs.discounted_return.high or 0)
        scores = (
            f": discounted by time, {ours.discounted_return} against {theirs.discounted_return}"
        )
    else:  # task by task, as the tasks may differ far more than the players do
        lead = Estimate.of(agent.returns[-1] - random.returns[0])
        is_ahead = lead.sign() > 0
        scores = f", which scores {theirs.returns}"
    return is_ahead, f"It is {'not ' * (not is_ahead)}clearly above random play{scores}."


def _why_one_stage(config: Config, history: History) -> str:
    if (adapted := config.adaptation) is not None:
        return (
            f"It has already adapted, for {counted(adapted.stages, 'stage')} and "
            f"{counted(adapted.env_steps, 'step')}. For the gain, report on the run that it came "
            "from."
        )
    if history.has("return_before"):
        return "It was scored before adapting only."
    return f"{config.algorithm} does not adapt, so there is no before and after."


def _tasks(evaluation: Evaluation) -> str:
    if evaluation.split == "adapted":
        return "the task that it adapted to"
    if evaluation.tasks == 1:
        return "one task"
    if evaluation.held_out:
        return counted(evaluation.tasks, f"held-out {evaluation.split} task")
    return (
        f"{counted(evaluation.tasks, f'{evaluation.split} task')} ({HELD_OUT[evaluation.held_out]})"
    )


def _change(evaluation: Evaluation) -> str:
    first, last = evaluation.curve[0], evaluation.curve[-1]
    if evaluation.gain is None:
        return f"it scores {last.returns}."
    return (
        f"the return goes from {figure(first.returns.mean)} to {figure(last.returns.mean)} after "
        f"{counted(last.env_steps - first.env_steps, 'step')} on a task."
    )


def _advice(run: str, config: Config, history: History, main: Evaluation) -> Iterator[Advice]:
    options = config.options
    if config.adaptation is not None:
        yield "See whether the run that it came from adapts, with a report on that.", None
    elif (Path(run).absolute().parent.parent / COMPARISON_FILE).exists():
        yield "Train for longer: repeat the compare command with more --steps.", None
    elif history.lines and not history.last("stopped_early"):
        longer = f"--iterations {3 * history.last('iteration'):.0f}"
        yield "Train for longer:", f"quickstudy resume {shell_word(run)} {longer}"
    else:
        yield "Train again, for longer or on more data.", None
    if main.gain is None or main.adapts:
        yield "See that the environment is fit for training, with", "quickstudy check"
        return
    if 1 < main.tasks < _ENOUGH_TASKS and not main.metaworld:  # which would only repeat its goals
        yield "A small gain needs more tasks to show. Report again with", "--tasks 200"
    if isinstance(rate := options.get("inner_lr"), float):
        text = f"The inner step may be too short or too long. Train with --inner-lr {rate / 3:.2g}"
        yield f"{text} and {rate * 3:.2g}, or steady it with a larger --fast-batch-size.", None
    if main.trial_return is not None:
        yield "It may adapt within its first episode, which this curve cannot show.", None
    text = (
        "See whether there is anything to gain. If an agent that is told the task scores no more "
        "than one that cannot adapt, the tasks are too alike. Both are trained by"
    )
    yield text, "quickstudy compare"
