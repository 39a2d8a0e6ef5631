"""The result of a comparison, as a table, as JSON and as CSV."""

import csv
import dataclasses
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from quickstudy.evaluation.results import (
    Estimate,
    Evaluation,
    Stage,
    aligned,
    shown_stages,
    stage_titles,
)

Role = Literal["method", "non-adapting", "oracle", "random"]

NOTES = {"non-adapting": " (does not adapt)", "oracle": " (told the task)"}


@dataclass(frozen=True)
class Method:
    """Its intervals are over seeds. With one seed they are that run's own, over tasks."""

    name: str
    role: Role
    algorithm: str
    trained_steps: float
    held_out: bool
    curve: tuple[Stage, ...]
    trial_return: Estimate | None
    returns_by_seed: tuple[tuple[float, ...], ...]
    failures: int = 0  # scored episodes that --on-failure ended, over all seeds

    @classmethod
    def of(
        cls, name: str, role: Role, algorithm: str, seeds: Sequence[Evaluation], steps: list[int]
    ) -> "Method":
        curve = tuple(
            Stage(
                stages[0].stage,
                float(np.mean([each.env_steps for each in stages])),
                _over_seeds([each.returns for each in stages]),
                _if_any([each.success for each in stages], (0, 1)),
                _if_any([each.discounted_return for each in stages]),
                {
                    name: _over_seeds([(x.agents or {})[name] for x in stages])
                    for name in stages[0].agents or ()
                }
                or None,
            )
            for stages in zip(*(seed.curve for seed in seeds), strict=True)
        )
        return cls(
            name,
            role,
            algorithm,
            float(np.mean(steps)),
            all(seed.held_out for seed in seeds),
            curve,
            _if_any([seed.trial_return for seed in seeds]),
            tuple(tuple(stage.returns.mean for stage in seed.curve) for seed in seeds),
            sum(seed.failures for seed in seeds),
        )


@dataclass(frozen=True)
class Comparison:
    env: str
    split: str
    held_out: bool
    tasks: int
    episodes: int
    deterministic: bool
    seeds: tuple[int, ...]
    steps: int
    methods: tuple[Method, ...]

    @classmethod
    def of(
        cls, methods: list[Method], any_run: Evaluation, seeds: range, steps: int
    ) -> "Comparison":
        held_out = all(method.held_out for method in methods)
        scoring = (any_run.tasks, any_run.episodes, any_run.deterministic)
        return cls(any_run.env, any_run.split, held_out, *scoring, (*seeds,), steps, (*methods,))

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
        writer.writerow(titles + [f"{score}_{bound}" for score in scores for bound in bounds])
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
                writer.writerow([*names, *counts, *values])
        return text.getvalue()

    def __str__(self) -> str:
        titles = stage_titles([stage for method in self.methods for stage in method.curve])
        rows = [("method", "trained steps", *titles)]
        for method in self.methods:
            labels = (method.name + NOTES.get(method.role, ""), f"{method.trained_steps:,.0f}")
            for stage in shown_stages(method.curve):
                rows.append((*labels, *stage.cells()))
                labels = ("", "")
        width = max(len(row[0]) for row in rows)
        table = aligned([(row[0].ljust(width), *row[1:]) for row in rows])
        return "\n".join([self.heading(), *table, *self.verdicts()])

    def heading(self) -> str:
        tasks = f"{self.tasks} {self.split} task{'s' * (self.tasks > 1)}"
        held_out = "held out" if self.held_out else "not held out"
        if len(self.seeds) > 1:
            over = f"{len(self.seeds)} seeds"
        else:
            over = f"{'tasks' if self.tasks > 1 else 'episodes'}, as there is one seed"
        return f"{self.env}: {tasks} ({held_out}), with intervals over {over}"

    def verdicts(self) -> list[str]:
        lines = [
            f"{m.name}'s trial total is {m.trial_return}." for m in self.methods if m.trial_return
        ]
        control = next((each for each in self.methods if each.role == "non-adapting"), None)
        for method in self.methods:
            if control is None or len(method.curve) == 1:
                continue
            ours, theirs = method.curve[-1].returns, control.curve[0].returns
            verdict = "cannot be told from"
            if is_above(ours, theirs):
                verdict = "is clearly above"
            elif is_above(theirs, ours):
                verdict = "is clearly below"
            lines.append(f"After adapting, {method.name} {verdict} {control.name}.")
        if over := [each.name for each in self.methods if each.trained_steps > 1.1 * self.steps]:
            lines.append(
                f"The last iteration took {', '.join(over)} well past {self.steps:,} steps. For an "
                "even budget, raise --steps."
            )
        return lines


def is_above(first: Estimate, second: Estimate) -> bool:
    return first.low is not None and second.high is not None and first.low > second.high


def _over_seeds(
    estimates: Sequence[Estimate], bounds: tuple[float, float] = (-math.inf, math.inf)
) -> Estimate:
    if len(estimates) == 1:
        return estimates[0]
    return Estimate.of(np.array([[each.mean] for each in estimates]), bounds)


def _if_any(
    estimates: Sequence[Estimate | None], bounds: tuple[float, float] = (-math.inf, math.inf)
) -> Estimate | None:
    """A seed that never reported success has none."""
    if not any(estimates):
        return None
    return _over_seeds([each or Estimate(0, 0, 0, 0, 0, 0) for each in estimates], bounds)


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return "'" + name if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name
