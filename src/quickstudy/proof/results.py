"""The result of an evaluation, as data, as JSON and as a table."""

import dataclasses
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from quickstudy.core.intervals import Estimate, figure
from quickstudy.proof.estimates import Accuracy, accuracy_rows
from quickstudy.proof.limits import limit_lines
from quickstudy.proof.long_run import LongRun
from quickstudy.proof.skill_scores import SkillScores
from quickstudy.proof.stages import Stage, Words, adaptation_words, shown_stages, stage_titles
from quickstudy.proof.verdict import Verdict

HELD_OUT = {True: "held out", False: "not held out", None: "perhaps not held out"}


class BenchmarkScores(Protocol):
    """A dataclass of the scores that a benchmark's own rules ask for."""

    def rows(self) -> list[tuple[str, ...]]: ...

    def notes(self) -> list[str]: ...


@dataclass(frozen=True)
class ScoredBaseline:
    name: str
    arguments: dict[str, Any]  # as they were scored
    trained_steps: int  # of tuning
    curve: tuple[Stage, ...]
    limits: dict[str, Estimate] | None
    long_run: LongRun | None
    ended: Estimate | None
    role: str = "baseline"


@dataclass(frozen=True)
class Evaluation:
    algorithm: str
    env: str
    split: str
    held_out: bool | None  # None where it cannot be known
    tasks: int
    episodes: int
    deterministic: bool
    curve: tuple[Stage, ...]
    gain: Estimate | None  # the last stage's return less the first's, task by task
    total_env_steps: int
    trial_return: Estimate | None = None  # the total of the trained stages, if they form one trial
    task_revealed: bool = False
    divergences: int = 0  # MuJoCo simulations that failed
    metaworld: BenchmarkScores | None = None
    agent_steps: int | None = None  # a team's decisions in the scored episodes
    skills: SkillScores | None = None
    failures: int = 0  # episodes that --on-failure or a divergence ended
    estimates: dict[str, Accuracy] | None = None  # of each condition, after the last stage
    adapts: bool | None = None
    swap_gain: Estimate | None = None  # the last stage's return, less that with another's learning
    worst_tasks: tuple[
        dict[str, Any], ...
    ] = ()  # each `task`, with its lowest `stage` and `return`
    limits: dict[str, Estimate] | None = None  # the share of episodes that break each
    long_run: LongRun | None = None
    baselines: tuple[ScoredBaseline, ...] = ()
    versus: dict[str, Estimate] | None = None  # the last stage's return, less each baseline's
    ended: Estimate | None = None  # the share of scored episodes that terminated
    verdict: Verdict | None = None  # beside a baseline

    def to_dict(self) -> dict[str, Any]:
        """The document that `--json` prints."""
        document = dataclasses.asdict(self)
        for own, written in zip(
            (self, *self.baselines), (document, *document["baselines"]), strict=True
        ):
            written["curve"] = [stage.to_dict() for stage in own.curve]  # type: ignore[attr-defined]
        return document

    def adaptation(self) -> Words | None:
        if self.gain is None:
            return None
        is_trial = self.trial_return is not None
        return adaptation_words(self.gain, self.swap_gain, self.curve[-1].returns, is_trial)

    def proof(self) -> list[str]:
        """Where it is worst, and how it does on the limits, on a long run and beside baselines."""
        lines = [worst_line(self.worst_tasks[0], len(self.curve) > 1)] if self.worst_tasks else []
        lines += trip_lines(self.curve)
        lines += limit_lines(self.limits) + (self.long_run.lines() if self.long_run else [])
        for each in self.baselines:
            lead, (stage,) = (self.versus or {})[each.name], each.curve
            lines += [
                f"{baseline_words(each.name, each.arguments, each.trained_steps)} It scores "
                f"{stage.returns}, and {figure(stage.worst or 0)} in the worst 5%.",
                *return_lines(self.algorithm, self.curve, each.name, lead, self.verdict),
                *trip_lines(each.curve, each.name),
                *limit_lines(each.limits, each.name),
                *(each.long_run.lines(each.name) if each.long_run else ()),
            ]
        return lines

    def __str__(self) -> str:
        rows = [stage_titles(self.curve), *(each.cells() for each in shown_stages(self.curve))]
        total = [f"The trial's total is {self.trial_return}."] if self.trial_return else []
        if agents := self.curve[-1].agents:
            mean = ", and the discounted return their mean" * bool(self.curve[-1].discounted_return)
            total.append(f"The return is the sum of the agents'{mean}. In the last stage:")
            total += aligned([("", name, *str(own).split(" ", 1)) for name, own in agents.items()])
        if self.estimates:
            total += aligned(accuracy_rows(self.estimates))
        if self.skills:
            total.append(str(self.skills))
        if self.failures:
            total.append(failures_note(self.failures))
        if self.metaworld:
            total += [*aligned(self.metaworld.rows()), *self.metaworld.notes()]
        total += [
            *self._adaptation(),
            *self.proof(),
            *(self.verdict.lines() if self.verdict else ()),
        ]
        return "\n".join([self._heading(), *aligned(rows), *total])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """What a notebook shows."""
        printer.text(str(self))

    def _heading(self) -> str:
        if self.split == "adapted":
            tasks = "the task that it adapted to"
        else:
            tasks = f"{self.tasks} {self.split} task{'s' * (self.tasks > 1)}"
        held_out = HELD_OUT[self.held_out] + ", task revealed" * self.task_revealed
        each = " each" if self.tasks > 1 else ""
        actions = "deterministic" if self.deterministic else "sampled"
        return (
            f"{self.algorithm} on {self.env}: {tasks} ({held_out}), "
            f"{self.episodes} episodes{each} with {actions} actions"
        )

    def _adaptation(self) -> list[str]:
        if (words := self.adaptation()) is None:
            return []
        if words.mood != "bad":
            return [f"{words.headline} {words.evidence}"]
        advice = "Try more training, more test tasks, or for a gradient method another --inner-lr."
        return [f"{words.headline} {words.evidence}", advice]


def versus_line(ours: str, theirs: str, lead: Estimate) -> str:
    if not lead.sign():
        return f"{ours} cannot be told from {theirs}: the difference is {lead}."
    side, by = ("above", lead) if lead.sign() > 0 else ("below", -lead)
    return f"{ours} is clearly {side} {theirs}, by {by}."


def return_lines(
    ours: str, curve: Sequence[Stage], theirs: str, lead: Estimate, verdict: Verdict | None
) -> list[str]:
    """The last stage's lead. Under a veto a higher return is no win, and is not called one."""
    stage = "After adapting, " * (len(curve) > 1)
    if verdict is not None and verdict.vetoes:
        return [f"{stage}{ours}'s return differs from {theirs}'s by {lead}."]
    return [stage + versus_line(ours, theirs, lead)]


def trip_lines(curve: Sequence[Stage], who: str = "It") -> list[str]:
    share = max((stage.tripped for stage in curve), default=0)
    return [f"{who} ends {share:.1%} of episodes in failure."] * bool(share)


def baseline_words(name: str, arguments: Mapping[str, Any], steps: float) -> str:
    values = ", ".join(f"{key}={value}" for key, value in arguments.items())
    if steps:
        return f"{name} was tuned on {steps:,.0f} steps of training tasks, to {values}."
    return f"{name} was scored as it is{f', with {values}' * bool(values)}."


def worst_line(worst: Mapping[str, Any], has_stages: bool) -> str:
    stage = f", {'after' if worst['stage'] else 'before'} adapting" * has_stages
    return f"The lowest return is {figure(worst['return'])}, at {task_words(worst['task'])}{stage}."


def task_words(task: Any) -> str:
    """Of a task as JSON holds it."""
    return textwrap.shorten(value_words(task).strip("{}"), 200, placeholder=" ...")


def value_words(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}={value_words(x)}" for key, x in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(value_words, value))}]"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def failures_note(count: int) -> str:
    return (
        f"The simulator failed in {count} episode{'s' * (count > 1)}. Each ended there, and was "
        "charged the worst reward for the steps that it had left."
    )


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)).rstrip() for row in rows]
