"""What opens the page of a run, a comparison or a study: the verdict, remarks and advice."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from quickstudy.core.errors import shell_word
from quickstudy.core.intervals import figure
from quickstudy.plants.checks.survey import scenario_warning
from quickstudy.proof import wording
from quickstudy.proof.comparison_results import Comparison
from quickstudy.proof.results import Evaluation
from quickstudy.proof.scores import Method
from quickstudy.proof.verdict import Mood, Verdict
from quickstudy.report.markup import counted, tag, with_code
from quickstudy.report.measuring import Measured
from quickstudy.report.subjects import Run, Study
from quickstudy.runs.storage.folder import COMPARISON_FILE

_FULL_PRESSURE = 0.9
_ENOUGH_TASKS = 100
_COMPARISON_ADVICE = (
    "Repeat the command with more --steps or --seeds. The runs go on from where they are.",
    "For a gradient method, try another inner step, as in --set maml.inner-lr=0.03.",
    "A method with a memory may adapt within its first episode. Judge it by the control.",
    "If the oracle is no better than the control, the tasks may be too alike. Vary them more.",
)


class Summary(NamedTuple):
    mood: Mood
    headline: str
    lines: Sequence[str | None] = ()  # empty ones are left out
    advice: Sequence[str | tuple[str, str]] = ()  # a sentence, or one with a command after it

    def box(self, *more: Element) -> Element:
        parts = [tag("p", tag("strong", self.headline)), *(tag("p", x) for x in self.lines if x)]
        if self.advice:
            items = (
                tag("li", x) if isinstance(x, str) else with_code("li", *x) for x in self.advice
            )
            parts += [tag("p", tag("strong", "What to do next")), tag("ul", *items)]
        return tag("div", *parts, *more, class_=f"verdict {self.mood}")


def study_summary(study: Study) -> Summary:
    result, ours, config = study.result, study.ours, study.runs["belief"].config
    assert result.verdict is not None
    headline, *lines = result.verdict.lines()
    rivals = result.with_role("baseline") or result.with_role("non-adapting")
    tasks = wording.scored_tasks(result.tasks, result.split, result.held_out)
    lines.append(f"On {tasks}, {wording.first_scores([ours, *rivals])}")
    lines += [
        f"In its second episode, {ours.name} scores {figure(ours.curve[-1].returns.mean)} against "
        f"{figure(x.curve[0].returns.mean)} for {x.name}."
        for x in rivals
    ]
    lines += wording.remarks(result.methods, result.verdict)
    if ours.long_run is None and (reason := study.findings.missing.get("the long run")):
        lines.append(f"It was not tried on a long run. {reason.splitlines()[0]}")
    if keys := ", ".join(config.without_effect):
        lines.append(f"Varying {keys} had no effect, so this proves nothing about that.")
    lines += filter(None, [scenario_warning(config.traits), wording.ONE_SEED])
    return Summary(result.verdict.mood, headline, lines, [*_study_advice(study, result.verdict)])


def _study_advice(study: Study, verdict: Verdict) -> Iterator[str]:
    ours, baselines = study.ours, study.result.with_role("baseline")
    history, config = study.runs["belief"].history, study.runs["belief"].config
    if "baseline" in verdict.vetoes:
        yield "Check the baseline's signs, its units and the ranges of its gains."
    elif baselines and not verdict.deploy:
        yield f"For now, keep {max(baselines, key=lambda x: x.curve[0].returns.mean).name}."
    if "trips" in verdict.vetoes and config.recipe.on_end is None:
        yield (
            "An early end counts as a failure. To train against it, begin a new study with "
            "--on-end failure. If it is none, repeat this one with --on-end success or natural."
        )
    if "limit" in verdict.vetoes:
        yield (
            "Training has raised the price of a limit as far as it goes. It seems that the limit "
            "cannot be kept in those conditions, or that episodes begin beyond it."
            if history.last("limit_pressure") > _FULL_PRESSURE
            else "If episodes can begin beyond a limit, no controller can keep it."
        )
    if "offset" in verdict.vetoes:
        yield "Check that the reward is best where the tracked column is at its set-point."
    if "long_run" in verdict.vetoes:
        yield "To train it on longer episodes, begin a new study with a longer --horizon."
    if (climbing := history.climbing()) or verdict.deploy is False:
        reason = climbing or "More training may help."
        yield f"{reason} Repeat the command with more --minutes or --steps."
    if not baselines:
        yield "To set it beside your own controller, add --baseline pid.py:PI."
    if (unsettled := study.findings.missing.get("tuning")) and unsettled not in verdict.reasons:
        yield unsettled
    worse = [x.name for x in baselines if (x.curve[0].worst or 0) > (ours.curve[0].worst or 0)]
    if verdict.deploy and worse and not config.options.get("worst_case"):
        yield f"{worse[0]} is better in the worst tasks. Try a new study with --worst-case 0.1."
    if verdict.deploy and not config.recipe.real_plant:
        yield "Before you deploy it, study it with your plant's --sensor-noise and --action-delay."


def comparison_summary(result: Comparison | None) -> Summary:
    if result is None:
        text = "Repeat its compare command, which goes on from where it stopped."
        return Summary("plain", "This comparison has not finished.", [text])
    if result.verdict and (judged := result.verdict_lines()):
        return Summary(result.verdict.mood, judged[0], judged[1:] + result.remarks())
    best = max(result.methods, key=lambda x: (x.role != "oracle", x.curve[-1].returns.mean))
    told = ", of those not told the task" * bool(result.with_role("oracle"))
    headline = f"{best.name} has the highest mean{told}: {best.curve[-1].returns}."
    if flat := [each.name for each in result.methods if each.adapts is False]:
        headline += f" There is no evidence of adapting for {', '.join(flat)}."
        return Summary("bad", headline, result.remarks(), _COMPARISON_ADVICE)
    return Summary("good" if best.adapts else "plain", headline, result.remarks())


def run_summary(run: Run, measured: Measured) -> Summary:
    main, result = measured.main.summary, measured.main.comparison
    if main.skills or result is None:  # skills ignore the reward, so they are not compared
        return Summary("plain", str(main.skills))
    (ours, *baselines, random), verdict = result.methods, main.verdict
    headline, *lines = verdict.lines() if verdict else [f"It scores {main.curve[-1].returns}."]
    words = wording.adaptation(ours)
    # With a baseline the verdict sets the colour. Without one, the evidence of adapting does.
    mood = verdict.mood if verdict else words.mood if words else "plain"
    headline += f" {words.headline}" if words else ""
    lines.append(_change(main) + ("" if words else f" {_why_one_stage(run)}"))
    if measured.ood is not None:
        lines.append(_change(measured.ood.summary))
        if main.adapts and measured.ood.summary.adapts is False:
            lines.append("There, it did not clearly adapt. If such tasks matter, train on them.")
    is_above, against_random = _against_random(ours, random)
    if not is_above:
        headline += " But the agent is weak." * (mood == "good")
        mood = "bad"
    lines += [against_random, wording.first_scores(baselines)]
    lines += wording.remarks([ours, *baselines], verdict)
    warnings = run.history.climbing(), scenario_warning(measured.traits)
    advice = [*_run_advice(run, main)] if mood == "bad" else []
    return Summary(mood, headline, [*lines, *warnings], advice)


def _against_random(agent: Method, random: Method) -> tuple[bool, str]:
    ours, theirs = agent.curve[-1].discounted_return, random.curve[0].discounted_return
    if ours and theirs:  # training aimed at the discounted return
        is_ahead = (ours.low or -math.inf) > (theirs.high or 0)
        scores = f": discounted by time, {ours} against {theirs}"
    else:
        is_ahead = agent.versus[random.name].sign() > 0
        scores = f", which scores {random.curve[0].returns}"
    return is_ahead, f"It is {'not ' * (not is_ahead)}clearly above random play{scores}."


def _change(evaluation: Evaluation) -> str:
    first, last = evaluation.curve[0], evaluation.curve[-1]
    tasks = wording.scored_tasks(evaluation.tasks, evaluation.split, evaluation.held_out)
    if evaluation.gain is None:
        return f"On {tasks}, it scores {last.returns}."
    return (
        f"On {tasks}, the return goes from {figure(first.returns.mean)} to "
        f"{figure(last.returns.mean)} after {counted(last.env_steps - first.env_steps, 'step')} "
        "on a task."
    )


def _why_one_stage(run: Run) -> str:
    if (adapted := run.config.adaptation) is not None:
        return (
            f"It has already adapted, for {counted(adapted.stages, 'stage')} and "
            f"{counted(adapted.env_steps, 'step')}. For the gain, report on the run that it came "
            "from."
        )
    if run.history.has("return_before"):
        return "It was scored before adapting only."
    return f"{run.config.algorithm} does not adapt, so there is no before and after."


def _run_advice(run: Run, main: Evaluation) -> Iterator[str | tuple[str, str]]:
    if run.config.adaptation is not None:
        yield "See whether the run that it came from adapts, with a report on that."
    elif (Path(run.name).absolute().parent.parent / COMPARISON_FILE).exists():
        yield "Train for longer: repeat the compare command with more --steps."
    elif run.history.lines and not run.history.last("stopped_early"):
        longer = f"--iterations {3 * run.history.last('iteration'):.0f}"
        yield "Train for longer:", f"quickstudy resume {shell_word(run.name)} {longer}"
    else:
        yield "Train again, for longer or on more data."
    if main.gain is None or main.adapts:
        yield "See that the environment is fit for training, with", "quickstudy check"
        return
    if 1 < main.tasks < _ENOUGH_TASKS and not main.metaworld:  # Meta-World has no more goals
        yield "A small gain needs more tasks to show. Report again with", "--tasks 200"
    if isinstance(rate := run.config.options.get("inner_lr"), float):
        text = f"The inner step may be too short or too long. Train with --inner-lr {rate / 3:.2g}"
        yield f"{text} and {rate * 3:.2g}, or steady it with a larger --fast-batch-size."
    if main.trial_return is not None:
        yield "It may adapt within its first episode, which this curve cannot show."
    text = (
        "See whether there is anything to gain. If an agent that is told the task scores no more "
        "than one that cannot adapt, the tasks are too alike. Both are trained by"
    )
    yield text, "quickstudy compare"
