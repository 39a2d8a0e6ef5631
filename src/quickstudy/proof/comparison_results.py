"""What `compare` and `study` give: several controllers' scores, as text and in their files."""

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass, is_dataclass, replace
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

from quickstudy.core.errors import InputError
from quickstudy.core.files import read_json, write_atomically
from quickstudy.core.intervals import Estimate
from quickstudy.core.options import checked_value
from quickstudy.proof import wording
from quickstudy.proof.estimates import Accuracy
from quickstudy.proof.results import as_document
from quickstudy.proof.scores import Method, Role, adapts, with_role
from quickstudy.proof.verdict import Verdict, judge
from quickstudy.runs.storage.folder import COMPARISON_FILE, RunFolder

CSV_FILE = "results.csv"
LARGEST_NUMBER = 1e100  # a stored number may not be larger, or a chart's sums could overflow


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
    methods: tuple[Method, ...]  # the last is random play
    verdict: Verdict | None = None

    def judged(self, cautions: Sequence[str] = (), unproven: Sequence[str] = ()) -> "Comparison":
        """With the verdict on the method that is best in a first episode."""
        learners = self.with_role("method") or self.with_role("non-adapting")
        ours = max(learners, key=lambda x: x.curve[0].returns.mean)
        verdict = judge(ours, self.with_role("baseline"), self.methods[-1], cautions, unproven)
        return replace(self, verdict=verdict)

    def with_role(self, *roles: Role) -> list[Method]:
        return with_role(self.methods, *roles)

    def to_dict(self) -> dict[str, Any]:
        return as_document(self)

    def to_csv(self) -> str:
        text = io.StringIO()
        writer, bounds = csv.writer(text), ("mean", "low", "high")
        scores = ("return", "success", "trial_return", "discounted_return")
        titles = ["env", "split", "method", "role", "seeds", "trained_steps", "stage", "env_steps"]
        writer.writerow([*titles, *(f"{x}_{bound}" for x in scores for bound in bounds), "worst"])
        for method in self.methods:
            names = [_as_text(self.env), self.split, _as_text(method.name), method.role]
            for x in method.curve:
                counts = [len(self.seeds), float(method.trained_steps), x.stage, x.env_steps]
                estimates = (x.returns, x.success, method.trial_return, x.discounted_return)
                values = [getattr(each, bound, None) for each in estimates for bound in bounds]
                writer.writerow([*names, *counts, *values, x.worst])
        return text.getvalue()

    def heading(self) -> str:
        one_seed = f"{'tasks' if self.tasks > 1 else 'episodes'}, as there is one seed"
        over = f"{len(self.seeds)} seeds" if len(self.seeds) > 1 else one_seed
        tasks = wording.scored_tasks(self.tasks, self.split, self.held_out)
        return f"{self.env}: {tasks}, with intervals over {over}"

    def table(self) -> str:
        curves: Any = {(wording.label(x), f"{x.trained_steps:,.0f}"): x.curve for x in self.methods}
        rows = wording.stage_rows(("method", "trained steps"), curves)
        width = max(len(row[0]) for row in rows)
        return f"{self.heading()}\n{wording.aligned([(x[0].ljust(width), *x[1:]) for x in rows])}"

    def remarks(self) -> list[str]:
        lines = [*wording.remarks(self.methods, self.verdict)]
        learners = self.with_role("method", "non-adapting", "oracle")
        if over := [each.name for each in learners if each.trained_steps > 1.1 * self.steps]:
            lines.append(
                f"The last iteration took {', '.join(over)} well past {self.steps:,} steps. For an "
                "even budget, raise --steps."
            )
        return lines + [wording.ONE_SEED] * (len(self.seeds) == 1)

    def verdict_lines(self) -> list[str]:
        """Empty if there is neither a baseline nor a veto."""
        if self.verdict is None or self.verdict.deploy is None:
            return []
        headline, *rest = self.verdict.lines()
        return [f"Of {self.verdict.controller}: {headline}", *rest]

    def __str__(self) -> str:
        trials = (x for x in self.with_role("method") if x.trial_return)
        totals = [f"{x.name}'s trial total is {x.trial_return}." for x in trials]
        return "\n".join([self.table(), *totals, *self.remarks(), *self.verdict_lines()])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """What a notebook shows."""
        printer.text(str(self))


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return "'" + name if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name


def write_comparison(folder: RunFolder, result: Comparison | None) -> None:
    """None marks the folder as that of a comparison which has not finished."""
    if result is not None:
        write_atomically(folder.path / CSV_FILE, result.to_csv().encode())
    document = {"format_version": 2, **(result.to_dict() if result else {"methods": []})}
    write_atomically(folder.path / COMPARISON_FILE, f"{json.dumps(document, indent=2)}\n".encode())


def read_comparison(folder: RunFolder) -> Comparison | None:
    document = read_json(folder.path / COMPARISON_FILE)
    try:
        if not document["methods"]:
            return None
        result = _read(Comparison, document, "It")
        if not (result.seeds and all(method.curve for method in result.methods)):
            raise ValueError("it has no scores")
        return result if result.verdict else _from_format_1(result)
    except (InputError, LookupError, TypeError, ValueError, AttributeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(
            f"{folder.name}'s {COMPARISON_FILE} is damaged: {problem}. Repeat the compare "
            "command, which keeps the runs and writes it anew."
        ) from error


def _read(kind: Any, value: Any, name: str) -> Any:
    """A JSON value as the type that its field declares. Missing fields get their defaults."""
    origin, items = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None else _read(items[0], value, name)
    if origin is dict:
        return {key: _read(items[1], x, name) for key, x in value.items()}
    if origin in (list, tuple, Sequence):
        return (list if origin is list else tuple)(_read(items[0], x, name) for x in value)
    if kind is Accuracy:  # an estimator's error may be infinite
        return Accuracy(**value)
    if isinstance(kind, type) and is_dataclass(kind):
        kinds = get_type_hints(kind)
        fields = {"returns" if key == "return" else key: x for key, x in value.items()}
        return kind(**{key: _read(kinds[key], x, key) for key, x in fields.items() if key in kinds})
    bounds = {"at_least": -LARGEST_NUMBER, "at_most": LARGEST_NUMBER}
    return checked_value(f"its {name}", value, kind, **bounds)


def _from_format_1(result: Comparison) -> Comparison:
    """Format 1 stores no verdict and no paired first-episode leads, so use Welch's intervals."""
    count = len(result.seeds) if result.seeds[1:] else result.tasks
    lasts = {x.name: [seed[-1] for seed in x.returns_by_seed] for x in result.methods}

    def completed(ours: Method) -> Method:
        if not ours.versus and result.seeds[1:]:  # an early release stored only each seed's returns
            gains = np.array([[seed[-1] - seed[0]] for seed in ours.returns_by_seed])
            versus = {k: Estimate.of_difference(lasts[ours.name], x) for k, x in lasts.items()}
            ours = replace(ours, versus=versus, gain=Estimate.of(gains) if ours.curve[1:] else None)
        first = ours.curve[0].returns
        leads = {x.name: first.less(x.curve[0].returns, count) for x in result.methods}
        limits = {text: share.mean for text, share in (ours.limits or {}).items()}
        curve = tuple(replace(stage, limits=limits or None) for stage in ours.curve)
        if (run := ours.long_run) and (early := run.reward[0]) is not None:
            late = [run.late_mean()]
            run = replace(run, tripped=run.ended, early=[early], late=late, scale=abs(early))
        does_adapt = adapts(ours.swap_gain, curve[-1].returns)
        return replace(ours, curve=curve, long_run=run, first_versus=leads, adapts=does_adapt)

    unproven = ["Its trips were not counted. Repeat the command, which keeps the runs."]
    return replace(result, methods=tuple(map(completed, result.methods))).judged(unproven=unproven)
