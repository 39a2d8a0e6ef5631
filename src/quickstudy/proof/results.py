"""What `eval` and `qs.evaluate` give: one agent's scores, as data, as JSON and as text."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from quickstudy.core.intervals import Estimate
from quickstudy.core.specifications import RISK
from quickstudy.proof import wording
from quickstudy.proof.data_sheet import MARGINS_NOTE, data_sheet
from quickstudy.proof.estimates import Accuracy, accuracy_rows
from quickstudy.proof.scores import LongRun, Margins, Method, Stage
from quickstudy.proof.skill_scores import SkillScores
from quickstudy.proof.tracking import Tracking
from quickstudy.proof.verdict import Verdict

_BASELINE_FIELDS = (
    "name arguments trained_steps curve limits long_run ended role tracking rest_move margins"
)


class BenchmarkScores(Protocol):
    """A dataclass of the scores that a benchmark's own rules ask for."""

    def rows(self) -> wording.Rows: ...

    def notes(self) -> list[str]: ...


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
    swap_gain: Estimate | None = None  # the last stage's return, less that adapted to another task
    worst_tasks: tuple[dict[str, Any], ...] = ()  # each `task`, its lowest `stage` and `return`
    limits: dict[str, Estimate] | None = None  # the share of episodes that break each limit
    long_run: LongRun | None = None
    baselines: tuple[Method, ...] = ()
    versus: dict[str, Estimate] | None = None  # the last stage's return, less each baseline's
    ended: Estimate | None = None  # the share of scored episodes that terminated
    verdict: Verdict | None = None  # beside a baseline
    risk: float = RISK
    breached_at: dict[str, str] | None = None
    tracking: dict[str, Tracking] | None = None
    rest_move: float | None = None
    margins: Margins | None = None

    def to_dict(self) -> dict[str, Any]:
        """The document that `--json` prints."""
        document, names = as_document(self), _BASELINE_FIELDS.split()
        baselines = tuple({name: each[name] for name in names} for each in document["baselines"])
        return document | {"baselines": baselines}

    def _as_method(self) -> Method:
        shared = {
            x.name: vars(self)[x.name] for x in dataclasses.fields(Method) if x.name in vars(self)
        }
        means = tuple(stage.returns.mean for stage in self.curve)
        shared |= {"versus": self.versus or {}, "returns_by_seed": (means,)}
        return Method(name=self.algorithm, role="method", trained_steps=0, **shared)

    def _heading(self) -> str:
        tasks = wording.scored_tasks(self.tasks, self.split, self.held_out)
        return (
            f"{self.algorithm} on {self.env}: {tasks}{', task revealed' * self.task_revealed}, "
            f"{self.episodes} episodes{' each' * (self.tasks > 1)} with "
            f"{'deterministic' if self.deterministic else 'sampled'} actions"
        )

    def _details(self) -> Iterator[str | wording.Rows]:
        """The sentences and tables that follow the curve, in the terminal and in the report."""
        last = self.curve[-1]
        if self.trial_return:
            yield f"The trial's total is {self.trial_return}."
        if last.agents:
            mean = ", and the discounted return their mean" * bool(last.discounted_return)
            yield f"The return is the sum of the agents'{mean}. In the last stage:"
            yield [("agent", "return"), *((name, str(x)) for name, x in last.agents.items())]
        if self.tracking and (sheet := data_sheet([self._as_method(), *self.baselines])):
            yield sheet
            yield from [MARGINS_NOTE] * bool(self.margins)
        if self.estimates:
            yield accuracy_rows(self.estimates)
        if self.skills:
            yield str(self.skills)
        if self.divergences:
            yield f"{self.divergences} simulations diverged."
        if self.metaworld:
            yield self.metaworld.rows()
            yield from self.metaworld.notes()

    def __str__(self) -> str:
        ours = self._as_method()
        parts = [self._heading(), wording.stage_rows((), {(): self.curve}), *self._details()]
        parts.append(wording.first_scores(self.baselines))
        parts += wording.remarks([ours, *self.baselines], self.verdict)
        if (words := wording.adaptation(ours)) and words.mood == "bad":
            parts.append(
                "To show adapting, try more training, more test tasks, or for a gradient method "
                "another --inner-lr."
            )
        parts += self.verdict.lines() if self.verdict else []
        return "\n".join(x if isinstance(x, str) else wording.aligned(x) for x in parts if x)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """What a notebook shows."""
        printer.text(str(self))


def as_document(result: Any) -> dict[str, Any]:
    """JSON calls a stage's `returns` "return", which Python reserves."""

    def renamed(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {"return" if name == "returns" else name: value for name, value in fields}

    return dataclasses.asdict(result, dict_factory=renamed)
