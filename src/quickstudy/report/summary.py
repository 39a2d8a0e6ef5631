"""What a study comes to, in a few plain sentences."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from quickstudy.core.errors import InputError
from quickstudy.core.intervals import figure
from quickstudy.plants.checks.survey import scenario_warning
from quickstudy.proof.comparison_results import ONE_SEED, Comparison, Method
from quickstudy.proof.findings import Findings
from quickstudy.proof.limits import limit_lines
from quickstudy.proof.results import baseline_words, failures_note, versus_line, worst_line
from quickstudy.proof.verdict import Verdict
from quickstudy.report.subjects import Run, read_comparison, read_run
from quickstudy.runs.storage.folder import RunFolder

_UNTOLD = 0.8  # an error of this share of a guess's
_SHARP = 0.5  # the widest interval, as a share of the gap, from which a share of it is quoted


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


def read_study(folder: RunFolder, results: RunFolder | None = None) -> Study:
    """`results` holds them, if they are not yet in their place."""
    if (result := read_comparison(results or folder)) is None:
        raise InputError(f"{folder.name} has not finished. Repeat the study command.")
    learners = result.with_role("method", "non-adapting", "oracle")
    runs = {x.name: read_run(RunFolder(Path(folder.name, Path(x.name).name))) for x in learners}
    return Study(folder.name, result, Findings.read(results or folder), runs)


def summary(study: Study) -> Summary:
    result, ours, run = study.result, study.ours, study.runs["belief"]
    baselines, controls = result.with_role("baseline"), result.with_role("non-adapting")
    rivals, first, second = baselines or controls, ours.curve[0], ours.curve[-1]
    assert result.verdict is not None
    headline, *lines = result.verdict.lines()

    tasks = f"{result.tasks} {'held-out ' * bool(result.held_out)}tasks"
    lines.append(f"On {tasks}, its return is {first.returns} in its first episode.")
    lines += [
        f"In its second, it scores {figure(second.returns.mean)} against "
        f"{figure(x.curve[0].returns.mean)} for {_called(x)}."
        for x in rivals
    ]
    if words := ours.adaptation():
        lines.append(f"{words.headline} {words.evidence}")
    lines += [versus_line("Having adapted, it", _called(x), ours.versus[x.name]) for x in controls]
    lines += [
        result.worth_of_adapting() or _oracle(ours, x, controls[0])
        for x in result.with_role("oracle")
    ]
    theirs = "".join(f", and {_called(x)}'s {figure(x.curve[0].worst or 0)}" for x in rivals)
    place = f" {worst_line(ours.worst_tasks[0], has_stages=False)}" if ours.worst_tasks else ""
    lines.append(
        f"In the worst 5% of tasks its return is {figure(first.worst or 0)}{theirs}.{place}"
    )
    if any(each.contender.tripped for each in (ours, *baselines)):
        shares = (f"{x.name} {x.contender.tripped:.1%}" for x in (ours, *baselines))
        lines.append(f"Episodes that end in failure: {', '.join(shares)}.")
    lines += limit_lines(ours.limits)
    if ours.long_run is not None:
        late = [(x.name, x.long_run.late_reward()) for x in baselines if x.long_run]
        lines.append(
            f"Late in a run of {ours.long_run.steps:,} steps, its reward per step is "
            f"{ours.long_run.late_reward()}" + "".join(f", and {k}'s {x}" for k, x in late) + "."
        )
    elif reason := study.findings.missing.get("the long run"):
        lines.append(f"It was not tried on a long run. {reason.partition(chr(10))[0]}")
    if keys := untold_keys(ours):
        lines.append(f"It has not learned to tell {', '.join(keys)}.")
    if inert := run.config.without_effect:
        lines.append(
            f"Varying {', '.join(inert)} had no effect, so this proves nothing about that."
        )
    lines += [failures_note(ours.failures)] * bool(ours.failures)
    lines += [*filter(None, [scenario_warning(run.config.traits)]), ONE_SEED]
    return Summary(result.verdict.mood, headline, lines, [*_advice(study, result.verdict)])


def tunings(result: Comparison) -> list[str]:
    baselines = result.with_role("baseline")
    return [baseline_words(x.name, x.arguments or {}, x.trained_steps) for x in baselines]


def untold_keys(ours: Method) -> list[str]:
    return [k for k, x in (ours.estimates or {}).items() if x.prior and x.error > _UNTOLD * x.prior]


def _called(method: Method) -> str:
    return "the blind control" if method.role == "non-adapting" else method.name


def _oracle(ours: Method, oracle: Method, blind: Method) -> str:
    text = versus_line("Having adapted, it", "the oracle", ours.versus[oracle.name])
    gap, lead = oracle.versus[blind.name], ours.versus[blind.name]
    widths = [(x.high or 0) - (x.low or 0) for x in (gap, lead)]
    if min(gap.sign(), lead.sign()) <= 0 or max(widths) > _SHARP * gap.mean or lead.mean > gap.mean:
        return text
    return f"{text} It closes {lead.mean / gap.mean:.0%} of the gap from the blind control to it."


def _advice(study: Study, verdict: Verdict) -> Iterator[str]:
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
        yield "It was not trained to keep a limit. Give that a cost in the reward."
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
