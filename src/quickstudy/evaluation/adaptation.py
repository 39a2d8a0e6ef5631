"""Whether an agent adapts, and the words for that."""

from typing import Literal, NamedTuple

from quickstudy.core.intervals import Estimate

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
