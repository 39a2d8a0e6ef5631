"""The scores of one stage of adaptation, as data and as a row of a table."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from quickstudy.core.intervals import Estimate, figure

_MOST_SHOWN_STAGES = 12


@dataclass(frozen=True)
class Stage:
    stage: int
    env_steps: float
    returns: Estimate
    success: Estimate | None
    discounted_return: Estimate | None = None  # by elapsed time; the mean of a team's agents
    agents: dict[str, Estimate] | None = None  # each one's return
    worst: float | None = None  # the mean return of the worst 5% of tasks
    tripped: float = 0.0  # the share of episodes that end in failure
    limits: dict[str, float] | None = None  # the share of episodes that break each
    truncated_early: float = 0.0  # the share that are truncated before the horizon

    def to_dict(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self).items()
        return {"return" if key == "returns" else key: value for key, value in fields}

    def cells(self) -> tuple[str, ...]:
        others = (str(each or "") for each in (self.success, self.discounted_return))
        worst = "" if self.worst is None else figure(self.worst)
        return str(self.stage), f"{self.env_steps:,.0f}", str(self.returns), worst, *others


def stage_titles(stages: Sequence[Stage]) -> tuple[str, ...]:
    success = "success" * any(each.success for each in stages)
    discounted = "discounted return" * any(each.discounted_return for each in stages)
    worst = "worst 5%" * any(each.worst is not None for each in stages)
    return "stage", "steps on the task", "return (95% interval)", worst, success, discounted


def shown_stages(curve: Sequence[Stage]) -> list[Stage]:
    """All of a short curve. A long one changes most at its start, so the gaps grow."""
    if len(curve) <= _MOST_SHOWN_STAGES:
        return list(curve)
    rounded = {step * 10**power for step in (0, 1, 2, 5) for power in range(3)}
    return [each for each in curve if each.stage in rounded or each is curve[-1]]


# Whether an agent adapts, and the words for that.

# Of the return. Rounding, or conditions that all but coincide, leave a difference that is steady.
NEGLIGIBLE = 1e-4


class Words(NamedTuple):
    mood: Literal["good", "bad", "plain"]
    headline: str
    evidence: str


def adapts(swap_gain: Estimate | None, returns: Estimate) -> bool | None:
    """A gain over the first stage is no proof: more training on any task may give that."""
    return None if swap_gain is None else swap_gain.sign(NEGLIGIBLE * abs(returns.mean)) > 0


def adaptation_words(
    gain: Estimate, swap_gain: Estimate | None, returns: Estimate, in_one_trial: bool
) -> Words:
    """`returns` are the last stage's."""
    trend = gain.sign(NEGLIGIBLE * abs(returns.mean))
    change = {
        1: f"Adapting gained {gain}.",
        0: f"From the first stage to the last, there was no gain beyond noise: {gain}.",
        -1: f"From the first stage to the last, the return fell by {-gain}.",
    }[trend]
    if swap_gain is None:
        caveat = " On one task, that cannot be told from more training." * (trend > 0)
        return Words("plain", "Whether it adapts was not tested.", change + caveat)
    if adapts(swap_gain, returns):
        proof = f"With what it learned on another task, its return is lower by {swap_gain}."
        if in_one_trial and trend <= 0:
            return Words("good", "It adapts, within its first episode.", f"{proof} {change}")
        if trend < 0:
            return Words("bad", "It adapts, but does better without.", f"{proof} {change}")
        return Words("good", "It adapts.", f"{proof} {change}")
    change = (
        f"The return rose by {gain}, as it may by training on any task." if trend > 0 else change
    )
    proof = f"What it learns on the task itself, against another task, is worth {swap_gain}."
    return Words("bad", "There is no evidence that it adapts.", f"{proof} {change}")
