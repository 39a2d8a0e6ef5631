"""The result of an evaluation, as data, as JSON and as a table."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from quickstudy.core.intervals import Estimate
from quickstudy.evaluation.estimates import Accuracy, accuracy_rows
from quickstudy.evaluation.meta_world_scores import MetaWorldScores
from quickstudy.evaluation.skill_scores import SkillScores

_MOST_SHOWN_STAGES = 12


@dataclass(frozen=True)
class Stage:
    stage: int
    env_steps: float
    returns: Estimate
    success: Estimate | None
    discounted_return: Estimate | None = None  # by elapsed time; the mean of a team's agents
    agents: dict[str, Estimate] | None = None  # each one's return

    def to_dict(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self).items()
        return {"return" if key == "returns" else key: value for key, value in fields}

    def cells(self) -> tuple[str, ...]:
        others = (str(each or "") for each in (self.success, self.discounted_return))
        return str(self.stage), f"{self.env_steps:,.0f}", str(self.returns), *others


def stage_titles(stages: Sequence[Stage]) -> tuple[str, ...]:
    success = "success" * any(each.success for each in stages)
    discounted = "discounted return" * any(each.discounted_return for each in stages)
    return "stage", "steps on the task", "return (95% interval)", success, discounted


@dataclass(frozen=True)
class Evaluation:
    algorithm: str
    env: str
    split: str
    held_out: bool
    tasks: int
    episodes: int
    deterministic: bool
    curve: tuple[Stage, ...]
    gain: Estimate | None  # the last stage's return less the first's, task by task
    total_env_steps: int
    trial_return: Estimate | None = None  # the total of the trained stages, if they form one trial
    task_revealed: bool = False
    divergences: int = 0  # simulations that failed, and were run again
    metaworld: MetaWorldScores | None = None
    agent_steps: int | None = None  # a team's decisions in the scored episodes
    skills: SkillScores | None = None
    failures: int = 0  # episodes that --on-failure ended
    estimates: dict[str, Accuracy] | None = None  # of each condition, after the last stage

    def to_dict(self) -> dict[str, Any]:
        """The document that `--json` prints."""
        return dataclasses.asdict(self) | {"curve": [stage.to_dict() for stage in self.curve]}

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
        if self.divergences:
            total.append(f"{self.divergences} simulations diverged, and were run again.")
        if self.failures:
            total.append(failures_note(self.failures))
        if self.metaworld:
            total += [*aligned(self.metaworld.rows()), *self.metaworld.notes()]
        return "\n".join([self._heading(), *aligned(rows), *total, *self._verdict()])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """What a notebook shows."""
        printer.text(str(self))

    def _heading(self) -> str:
        if self.split == "adapted":
            tasks = "the task that it adapted to"
        else:
            tasks = f"{self.tasks} {self.split} task{'s' * (self.tasks > 1)}"
        held_out = "held out" if self.held_out else "not held out"
        held_out += ", task revealed" * self.task_revealed
        each = " each" if self.tasks > 1 else ""
        actions = "deterministic" if self.deterministic else "sampled"
        return (
            f"{self.algorithm} on {self.env}: {tasks} ({held_out}), "
            f"{self.episodes} episodes{each} with {actions} actions"
        )

    def _verdict(self) -> list[str]:
        if self.gain is None:
            return []
        if gained(self):
            return [f"Adapting gained {self.gain}."]
        if self.trial_return is not None:
            return [
                f"Later episodes gave no gain beyond noise: {self.gain}. The agent may have "
                "adapted within its first. `quickstudy compare` sets it beside one that cannot."
            ]
        return [
            f"Adapting gave no gain beyond noise: {self.gain}. Try more training, more test "
            "tasks, or for a gradient method another --inner-lr."
        ]


def failures_note(count: int) -> str:
    return (
        f"The simulator failed in {count} episode{'s' * (count > 1)}. Each ended there, and was "
        "charged the worst reward for the steps that it had left."
    )


def gained(evaluation: Evaluation) -> bool:
    """Whether adapting raised the return by more than noise and rounding."""
    gain, rounding = evaluation.gain, 1e-5 * abs(evaluation.curve[0].returns.mean)
    return gain is not None and gain.low is not None and gain.low > rounding


def shown_stages(curve: Sequence[Stage]) -> list[Stage]:
    """All of a short curve. A long one changes most at its start, so the gaps grow."""
    if len(curve) <= _MOST_SHOWN_STAGES:
        return list(curve)
    rounded = {step * 10**power for step in (0, 1, 2, 5) for power in range(3)}
    return [each for each in curve if each.stage in rounded or each is curve[-1]]


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)).rstrip() for row in rows]
