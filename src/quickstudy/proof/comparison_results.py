"""The result of a comparison, as a table, as JSON and as CSV."""

import csv
import dataclasses
import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from quickstudy.core.intervals import Estimate, sign_bounds
from quickstudy.proof.estimates import Accuracy
from quickstudy.proof.held_out import DetailedEvaluation
from quickstudy.proof.limits import limit_lines
from quickstudy.proof.long_run import LongRun
from quickstudy.proof.results import HELD_OUT, aligned, baseline_words, return_lines, trip_lines
from quickstudy.proof.stages import (
    NEGLIGIBLE,
    Stage,
    Words,
    adaptation_words,
    adapts,
    shown_stages,
    stage_titles,
)
from quickstudy.proof.verdict import Contender, Rival, Verdict, judge

Role = Literal["method", "non-adapting", "oracle", "baseline", "random"]

NOTES = {"non-adapting": " (does not adapt)", "oracle": " (told the task)"}
# A lead below this share of a return, and of what training gained, is of no matter.
_NO_MATTER = 0.05
ONE_SEED = (
    "There is one seed, so this is about these very controllers, and not about the methods. "
    "Another seed would train others."
)


class Scored(NamedTuple):
    """One method's evaluations, one for each seed. All methods met the same tasks and starts."""

    name: str
    role: Role
    algorithm: str
    seeds: Sequence[DetailedEvaluation]
    trained_steps: float
    arguments: dict[str, Any] | None = None  # of a baseline

    def lead_over(self, other: "Scored", stage: int = -1) -> Estimate:
        ours, theirs = ([each.returns[stage] for each in x.seeds] for x in (self, other))
        if len(ours) == 1:
            return Estimate.of(ours[0] - theirs[0])
        return Estimate.of_difference([x.mean() for x in ours], [x.mean() for x in theirs])


@dataclass(frozen=True)
class Method:
    """Its intervals are over seeds. With one seed they are that run's own, over tasks."""

    name: str
    role: Role
    algorithm: str
    trained_steps: float
    held_out: bool | None
    curve: tuple[Stage, ...]
    trial_return: Estimate | None
    returns_by_seed: tuple[tuple[float, ...], ...]
    failures: int = 0  # scored episodes that the simulator failed in, over all seeds
    gain: Estimate | None = None
    swap_gain: Estimate | None = None
    adapts: bool | None = None
    versus: dict[str, Estimate] = field(default_factory=dict)  # its lead at the last stage
    limits: dict[str, Estimate] | None = None
    arguments: dict[str, Any] | None = None
    # These are of the first seed.
    estimates: dict[str, Accuracy] | None = None
    worst_tasks: tuple[dict[str, Any], ...] = ()
    long_run: LongRun | None = None
    ended: Estimate | None = None  # the share of its scored episodes that terminated
    first_versus: dict[str, Estimate] = field(default_factory=dict)  # its lead in a first episode

    @classmethod
    def of(cls, scored: Scored, others: Sequence[Scored]) -> "Method":
        seeds = [each.summary for each in scored.seeds]
        curve = tuple(map(_stage, zip(*(seed.curve for seed in seeds), strict=True)))
        swap_gain = _if_any([seed.swap_gain for seed in seeds], _of_means)
        limits = {
            text: _of_shares([(seed.limits or {})[text] for seed in seeds])
            for text in seeds[0].limits or ()
        }
        return cls(
            *scored[:3],
            float(scored.trained_steps),
            _all_held_out(seed.held_out for seed in seeds),
            curve,
            _if_any([seed.trial_return for seed in seeds], _of_returns),
            tuple(tuple(stage.returns.mean for stage in seed.curve) for seed in seeds),
            sum(seed.failures for seed in seeds),
            _if_any([seed.gain for seed in seeds], _of_means),
            swap_gain,
            adapts(swap_gain, curve[-1].returns),
            {other.name: scored.lead_over(other) for other in others if other is not scored},
            limits or None,
            scored.arguments,
            seeds[0].estimates,
            seeds[0].worst_tasks,
            seeds[0].long_run,
            _if_any([seed.ended for seed in seeds], _of_shares),
            {other.name: scored.lead_over(other, 0) for other in others if other is not scored},
        )

    @property
    def contender(self) -> Contender:
        return Contender(self.name, self.curve, self.long_run)

    def adaptation(self) -> Words | None:
        if self.gain is None:
            return None
        is_trial = self.trial_return is not None
        return adaptation_words(self.gain, self.swap_gain, self.curve[-1].returns, is_trial)


@dataclass(frozen=True)
class Comparison:
    env: str
    split: str
    held_out: bool | None
    tasks: int
    episodes: int
    deterministic: bool
    seeds: tuple[int, ...]
    steps: int
    methods: tuple[Method, ...]
    verdict: Verdict | None = None

    @classmethod
    def of(cls, scored: Sequence[Scored], seeds: range, steps: int) -> "Comparison":
        """The last is random play, which took the options as they were given."""
        methods, last = [Method.of(each, scored) for each in scored], scored[-1].seeds[0].summary
        held_out = _all_held_out(method.held_out for method in methods)
        scoring = (last.tasks, last.episodes, last.deterministic)
        return cls(last.env, last.split, held_out, *scoring, (*seeds,), steps, (*methods,)).judged()

    def judged(self, cautions: Sequence[str] = (), unproven: Sequence[str] = ()) -> "Comparison":
        """With the verdict on the method that is best in a first episode."""
        learners = self.with_role("method") or self.with_role("non-adapting")
        ours, random = max(learners, key=lambda x: x.curve[0].returns.mean), self.methods[-1]
        rivals = [
            Rival(each.contender, ours.first_versus[each.name], each.first_versus[random.name])
            for each in self.with_role("baseline")
        ]
        verdict = judge(ours.contender, rivals, random.curve[0], cautions, unproven)
        return dataclasses.replace(self, verdict=verdict)

    def with_role(self, *roles: Role) -> list[Method]:
        return [each for each in self.methods if each.role in roles]

    def to_dict(self) -> dict[str, Any]:
        document = dataclasses.asdict(self)
        for method, written in zip(self.methods, document["methods"], strict=True):
            written["curve"] = [stage.to_dict() for stage in method.curve]
        return document

    def to_csv(self) -> str:
        text = io.StringIO()
        writer = csv.writer(text)
        bounds = ("mean", "low", "high")
        scores = ("return", "success", "trial_return", "discounted_return")
        titles = ["env", "split", "method", "role", "seeds", "trained_steps", "stage", "env_steps"]
        writer.writerow(
            titles + [f"{score}_{bound}" for score in scores for bound in bounds] + ["worst"]
        )
        for method in self.methods:
            names = [_as_text(self.env), self.split, _as_text(method.name), method.role]
            for stage in method.curve:
                counts = [len(self.seeds), method.trained_steps, stage.stage, stage.env_steps]
                estimates = (
                    stage.returns,
                    stage.success,
                    method.trial_return,
                    stage.discounted_return,
                )
                values = [getattr(each, bound, None) for each in estimates for bound in bounds]
                writer.writerow([*names, *counts, *values, stage.worst])
        return text.getvalue()

    def __str__(self) -> str:
        return "\n".join([self.table(), *self.verdicts()])

    def table(self) -> str:
        titles = stage_titles([stage for method in self.methods for stage in method.curve])
        rows = [("method", "trained steps", *titles)]
        for method in self.methods:
            labels = (method.name + NOTES.get(method.role, ""), f"{method.trained_steps:,.0f}")
            for stage in shown_stages(method.curve):
                rows.append((*labels, *stage.cells()))
                labels = ("", "")
        width = max(len(row[0]) for row in rows)
        table = aligned([(row[0].ljust(width), *row[1:]) for row in rows])
        return "\n".join([self.heading(), *table])

    def heading(self) -> str:
        tasks = f"{self.tasks} {self.split} task{'s' * (self.tasks > 1)}"
        if len(self.seeds) > 1:
            over = f"{len(self.seeds)} seeds"
        else:
            over = f"{'tasks' if self.tasks > 1 else 'episodes'}, as there is one seed"
        return f"{self.env}: {tasks} ({HELD_OUT[self.held_out]}), with intervals over {over}"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """What a notebook shows."""
        printer.text(str(self))

    def verdicts(self) -> list[str]:
        lines = [
            baseline_words(each.name, each.arguments or {}, each.trained_steps)
            for each in self.with_role("baseline")
        ]
        for method in self.with_role("method"):
            if method.trial_return:
                lines.append(f"{method.name}'s trial total is {method.trial_return}.")
            if words := method.adaptation():
                lines.append(f"{method.name}: {words.headline} {words.evidence}")
            for each in self.with_role("non-adapting", "baseline"):
                if lead := method.versus.get(each.name):
                    verdict = self.verdict if each.role == "baseline" else None
                    lines += return_lines(method.name, method.curve, each.name, lead, verdict)
        lines += filter(None, [self.worth_of_adapting()])
        for each in self.with_role("method", "non-adapting", "baseline"):
            lines += trip_lines(each.curve, each.name) + limit_lines(each.limits, each.name)
            lines += each.long_run.lines(each.name) if each.long_run else []
        if self.verdict is not None and self.verdict.deploy is not None:
            headline, *rest = self.verdict.lines()
            lines += [f"Of {self.verdict.controller}: {headline}", *rest]
        if len(self.seeds) == 1:
            lines.append(ONE_SEED)
        learners = self.with_role("method", "non-adapting", "oracle")
        if over := [each.name for each in learners if each.trained_steps > 1.1 * self.steps]:
            lines.append(
                f"The last iteration took {', '.join(over)} well past {self.steps:,} steps. For an "
                "even budget, raise --steps."
            )
        return lines

    def worth_of_adapting(self) -> str | None:
        """What it comes to, unless being told the task or finding it out beats the control."""
        pairs = zip(self.with_role("oracle"), self.with_role("non-adapting"), strict=False)
        for oracle, control in pairs:
            knowing = [oracle, *self.with_role("method")]
            leads = [each.versus[control.name] for each in knowing if each.versus]
            score = abs(control.curve[0].returns.mean)
            if not leads or any(lead.sign(NEGLIGIBLE * score) > 0 for lead in leads):
                return None
            lead, learned = leads[0], control.versus["random"]
            margin = _NO_MATTER * min(score, learned.mean) if learned.sign() > 0 else 0
            ends = [-(lead.low or 0), *(x.high for x in leads if x.high is not None)]
            if lead.low is not None and max(ends) < margin:
                return (
                    f"The oracle, which is told the task, is level with {control.name}: its lead "
                    f"is {lead}. At this budget there is nothing to adapt to, and a fixed "
                    "controller will do."
                )
            return (
                f"The oracle, which is told the task, leads {control.name} by {lead}. That does "
                "not show whether adapting is worth anything here. More training or tasks may."
            )
        return None


def _stage(seeds: Sequence[Stage]) -> Stage:
    agents = {k: _of_returns([(x.agents or {})[k] for x in seeds]) for k in seeds[0].agents or ()}
    limits = {
        k: float(np.mean([(x.limits or {})[k] for x in seeds])) for k in seeds[0].limits or ()
    }
    return Stage(
        seeds[0].stage,
        float(np.mean([each.env_steps for each in seeds])),
        _of_returns([each.returns for each in seeds]),
        _if_any([each.success for each in seeds], _of_shares),
        _if_any([each.discounted_return for each in seeds], _of_returns),
        agents or None,
        float(np.mean([each.worst or 0 for each in seeds])),
        float(np.mean([each.tripped for each in seeds])),
        limits or None,
        float(np.mean([each.truncated_early for each in seeds])),
    )


def _all_held_out(flags: Iterable[bool | None]) -> bool | None:
    return min(flags, key=[False, None, True].index)


def _of_means(seeds: Sequence[Estimate]) -> Estimate:
    return seeds[0] if len(seeds) == 1 else Estimate.of(np.array([[each.mean] for each in seeds]))


def _of_returns(seeds: Sequence[Estimate]) -> Estimate:
    """Seeds are too few to bootstrap, but their tasks show on which side of zero returns lie."""
    return _of_means(seeds).within(*sign_bounds(np.array([(x.min, x.max) for x in seeds])))


def _of_shares(seeds: Sequence[Estimate]) -> Estimate:
    """Seeds that all score 0 or 1 are no more certain than each is of its own tasks."""
    found = _of_means(seeds)
    low, high = np.mean([(each.low or 0, each.high or 0) for each in seeds], axis=0).tolist()
    wide = dataclasses.replace(found, low=min(found.low or 0, low), high=max(found.high or 0, high))
    return wide.within(0.0, 1.0)


def _if_any(
    seeds: Sequence[Estimate | None], joined: Callable[[Sequence[Estimate]], Estimate]
) -> Estimate | None:
    """A seed that never reported success has none."""
    return joined([each or Estimate(0, 0, 0, 0, 0, 0) for each in seeds]) if any(seeds) else None


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return "'" + name if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name
