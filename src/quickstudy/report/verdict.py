"""What a run's evaluation comes to, in plain words, and what to try if it gave no gain."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from quickstudy.checks.findings import ONE_START
from quickstudy.core.intervals import Estimate
from quickstudy.core.shell import shell_word
from quickstudy.evaluation.held_out import DetailedEvaluation
from quickstudy.evaluation.results import Evaluation, failures_note, gained
from quickstudy.experiments.comparison_results import is_above
from quickstudy.report.history import History
from quickstudy.report.markup import counted, tag
from quickstudy.report.measuring import Measured
from quickstudy.storage.config import Config
from quickstudy.storage.folder import COMPARISON_FILE

Advice = tuple[str, str | None]  # a sentence, and the command that it ends in

_ENOUGH_TASKS = 100


def verdict_box(mood: str, headline: str, *parts: Element | None) -> Element:
    """`mood` is good, bad or plain."""
    return tag("div", tag("p", tag("strong", headline)), *parts, class_=f"verdict {mood}")


def verdict(run: str, config: Config, history: History, measured: Measured) -> Element:
    main = measured.main.summary
    if main.skills is not None:
        return verdict_box("plain", str(main.skills))
    last, lines = main.curve[-1].returns, []
    if main.gain is None:
        mood, headline = "plain", f"It scores {last}."
        lines.append(
            f"That is the mean return on {_tasks(main)}. {_why_one_stage(config, history)}"
        )
    else:
        mood, headline = ("good" if gained(main) else "bad"), _headline(main)
        lines.append(f"On {_tasks(main)}, {_change(main)}")
    if measured.ood is not None:
        ood = measured.ood.summary
        lines.append(f"On {_tasks(ood)}, {_change(ood)}")
        if ood.gain is not None and gained(main) and not gained(ood):
            lines.append("There, adapting gave no gain. If such tasks matter, train on them.")
    if measured.random is not None:
        is_above, line = _against_random(measured.main, measured.random)
        lines.append(line)
        if not is_above:
            headline += " But the agent is weak." * (mood == "good")
            mood = "bad"

    if main.failures:
        lines.append(failures_note(main.failures))
    if measured.one_start:
        lines.append(f"{ONE_START} To vary it, draw it from self.np_random in reset.")
    parts = [tag("p", line) for line in lines]
    if mood == "bad":
        advice = _advice(run, config, history, main)
        items = (tag("li", text, code and " ", code and tag("code", code)) for text, code in advice)
        parts += [tag("p", tag("strong", "What to try")), tag("ul", *items)]
    return verdict_box(mood, headline, *parts)


def _headline(evaluation: Evaluation) -> str:
    assert evaluation.gain is not None
    if gained(evaluation):
        return "Adapting helps."
    if evaluation.gain.high is not None and round(evaluation.gain.high, 4) < 0:
        return "Adapting gave no gain: it made the return worse."
    return "Adapting gave no gain beyond noise."


def _against_random(agent: DetailedEvaluation, random: DetailedEvaluation) -> tuple[bool, str]:
    ours, theirs = agent.summary.curve[-1], random.summary.curve[0]
    if ours.discounted_return and theirs.discounted_return:  # which is what training aimed at
        is_ahead = is_above(ours.discounted_return, theirs.discounted_return)
        scores = (
            f": discounted by time, {ours.discounted_return} against {theirs.discounted_return}"
        )
    else:  # task by task, as the tasks may differ far more than the players do
        lead = Estimate.of(agent.returns[-1] - random.returns[0])
        is_ahead = lead.low is not None and lead.low > 0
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
    tasks = counted(evaluation.tasks, f"{'held-out ' * evaluation.held_out}{evaluation.split} task")
    return tasks if evaluation.held_out else f"{tasks} (not held out)"


def _change(evaluation: Evaluation) -> str:
    first, last = evaluation.curve[0], evaluation.curve[-1]
    if evaluation.gain is None:
        return f"it scores {last.returns}."
    return (
        f"the return goes from {first.returns.mean:.2f} to {last.returns.mean:.2f} after "
        f"{counted(last.env_steps - first.env_steps, 'step')} on a task: a change of "
        f"{evaluation.gain}."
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
    if main.gain is None or gained(main):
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
