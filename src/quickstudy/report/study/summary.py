"""What a study comes to, in a few plain sentences."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from quickstudy.checks.scenarios import scenario_warning
from quickstudy.core.errors import InputError
from quickstudy.core.intervals import figure
from quickstudy.evaluation.limits import limit_lines
from quickstudy.evaluation.results import baseline_words, failures_note, versus_line, worst_line
from quickstudy.experiments.comparison_results import ONE_SEED, Comparison, Method
from quickstudy.experiments.findings import Findings
from quickstudy.report.subjects import Run, read_comparison, read_run
from quickstudy.storage.folder import RunFolder

_UNTOLD = 0.8  # an error of this share of a guess's


class Study(NamedTuple):
    name: str
    result: Comparison
    findings: Findings
    runs: dict[str, Run]

    @property
    def ours(self) -> Method:
        return self.result.methods[0]


class Summary(NamedTuple):
    mood: str
    headline: str
    lines: list[str]
    advice: list[str]


def read_study(folder: RunFolder) -> Study:
    if (result := read_comparison(folder)) is None:
        raise InputError(f"{folder.name} has not finished. Repeat the study command.")
    learners = result.with_role("method", "non-adapting", "oracle")
    runs = {x.name: read_run(RunFolder(Path(folder.name, Path(x.name).name))) for x in learners}
    return Study(folder.name, result, Findings.read(folder), runs)


def summary(study: Study) -> Summary:
    result, ours, run = study.result, study.ours, study.runs["belief"]
    baselines, controls = result.with_role("baseline"), result.with_role("non-adapting")
    rivals, score = baselines or controls, ours.curve[-1].returns
    headline = " ".join(_against(ours, each) for each in rivals)
    is_ahead = all(ours.versus[each.name].sign() > 0 for each in rivals)

    held_out = "held-out " * result.held_out
    lines = [
        f"On {result.tasks} {held_out}tasks, its return is {score} in its second episode, and "
        f"{figure(ours.curve[0].returns.mean)} in its first."
    ]
    if words := ours.adaptation():
        lines.append(f"{words.headline} {words.evidence}")
    lines += [versus_line("It", _called(x), ours.versus[x.name]) for x in controls if baselines]
    lines += [
        result.nothing_to_adapt_to() or _oracle(ours, x, controls[0])
        for x in result.with_role("oracle")
    ]
    theirs = "".join(f", and {_called(x)}'s {figure(x.curve[-1].worst or 0)}" for x in rivals)
    place = f" {worst_line(ours.worst_tasks[0], has_stages=False)}" if ours.worst_tasks else ""
    worst = figure(ours.curve[-1].worst or 0)
    lines.append(f"In the worst 5% of tasks its return is {worst}{theirs}.{place}")
    lines += limit_lines(ours.limits)
    if ours.long_run is not None:
        late = [(x.name, x.long_run.late_reward()) for x in baselines if x.long_run]
        lines.append(
            f"Late in a run of {ours.long_run.steps:,} steps, its reward per step is "
            f"{ours.long_run.late_reward()}" + "".join(f", and {k}'s {x}" for k, x in late) + "."
        )
    if reason := study.findings.missing.get("the long run"):
        lines.append(f"It was not tried on a long run. {reason.partition(chr(10))[0]}")
    if keys := untold_keys(ours):
        lines.append(f"It cannot tell {', '.join(keys)} from the data.")
    lines += [failures_note(ours.failures)] * bool(ours.failures)
    lines += [*filter(None, [scenario_warning(run.config.traits)]), ONE_SEED]
    return Summary("good" if is_ahead else "bad", headline, lines, [*_advice(study, is_ahead)])


def tunings(result: Comparison) -> list[str]:
    baselines = result.with_role("baseline")
    return [baseline_words(x.name, x.arguments or {}, x.trained_steps) for x in baselines]


def untold_keys(ours: Method) -> list[str]:
    return [k for k, x in (ours.estimates or {}).items() if x.prior and x.error > _UNTOLD * x.prior]


def _called(method: Method) -> str:
    return "the blind control" if method.role == "non-adapting" else method.name


def _against(ours: Method, rival: Method) -> str:
    lead = ours.versus[rival.name]
    verb = {1: "beats", 0: "cannot be told from", -1: "does not beat"}[lead.sign()]
    scores = " against ".join(figure(each.curve[-1].returns.mean) for each in (ours, rival))
    return f"The controller {verb} {_called(rival)}: {scores}, a difference of {lead}."


def _oracle(ours: Method, oracle: Method, blind: Method) -> str:
    text = versus_line("It", "the oracle", ours.versus[oracle.name])
    if (gap := oracle.versus[blind.name]).sign() <= 0:
        return text
    closed = ours.versus[blind.name].mean / gap.mean
    return f"{text} It closes {closed:.0%} of the gap from the blind control to the oracle."


def _advice(study: Study, is_ahead: bool) -> Iterator[str]:
    ours, baselines = study.ours, study.result.with_role("baseline")
    climbing, options = study.runs["belief"].history.climbing(), study.runs["belief"].config.options
    if climbing or not is_ahead:
        reason = climbing or "More training may help."
        yield f"{reason} Repeat the command with more --minutes or --steps."
    if not baselines:
        yield "To set it beside your own controller, add --baseline pid.py:PI."
    elif not is_ahead:
        yield f"Until it wins, keep {max(baselines, key=lambda x: x.curve[0].returns.mean).name}."
    if unsettled := study.findings.missing.get("tuning"):
        yield unsettled
    worse = [x.name for x in baselines if (x.curve[0].worst or 0) > (ours.curve[-1].worst or 0)]
    if is_ahead and worse and not options.get("worst_case"):
        yield f"{worse[0]} is better in the worst tasks. Try a new study with --worst-case 0.1."
    if broken := [text for text, share in (ours.limits or {}).items() if share.mean]:
        yield f"It was not trained to keep {broken[0]}. Give that a cost in the reward."
    if is_ahead and not study.runs["belief"].config.recipe.real_plant:
        yield "Before you deploy it, study it with your plant's --sensor-noise and --action-delay."
