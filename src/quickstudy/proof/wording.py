"""The sentences and tables about scores. The terminal and the report both take them from here."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from quickstudy.core.intervals import Estimate, figure
from quickstudy.proof.scores import NEGLIGIBLE, LongRun, Method, Stage, adapts, with_role
from quickstudy.proof.verdict import Mood, Verdict

Rows = list[tuple[str, ...]]  # a table, with its titles first

ONE_SEED = (
    "There is one seed, so this is about these very controllers, and not about the methods. "
    "Another seed would train others."
)

_HELD_OUT = {True: "held out", False: "not held out", None: "perhaps not held out"}
_ROLE_NOTES = {"non-adapting": " (does not adapt)", "oracle": " (told the task)"}
_CONTROLS = {"blind": "the blind control", "oracle": "the oracle"}
_MOST_SHOWN_STAGES = 12
_UNLEARNED_ERROR = 0.8  # an estimate's error, as a share of the error of guessing the mean
_LEVEL = 0.05  # a lead under this share of both the return and training's gain counts as level
_WIDEST_INTERVAL = 0.5  # in units of the oracle's lead; "closes N% of the gap" needs narrower ones


class Words(NamedTuple):
    mood: Mood
    headline: str
    evidence: str


def remarks(methods: Sequence[Method], verdict: Verdict | None) -> Iterator[str]:
    """What the scores show besides the verdict, a line for each fact."""
    learners, worth = with_role(methods, "method"), worth_of_adapting(methods)
    rivals = with_role(methods, "non-adapting", "baseline")
    for ours in learners:
        if words := adaptation(ours):
            yield f"{ours.name}: " * (len(learners) > 1) + f"{words.headline} {words.evidence}"
        yield from (_lead(ours, x, verdict) for x in rivals if x.name in ours.versus)
        for oracle in with_role(methods, "oracle"):
            if not worth and oracle.name in ours.versus:
                yield _lead(ours, oracle, verdict) + _gap_closed(ours, oracle, rivals[0])
        yield from _weak_spots(ours)
    if worth:
        yield worth
    yield from map(_tuning, with_role(methods, "baseline"))
    for each in (*learners, *rivals):
        yield from _safety(each)


def first_scores(methods: Sequence[Method]) -> str:
    return " ".join(
        f"{x.name} scores {x.curve[0].returns}{' in its first episode' * (len(x.curve) > 1)}, and "
        f"{figure(x.curve[0].worst or 0)} in the worst 5%."
        for x in methods
    )


def adaptation(method: Method) -> Words | None:
    if method.gain is None:
        return None
    is_trial = method.trial_return is not None
    return adaptation_words(method.gain, method.swap_gain, method.curve[-1].returns, is_trial)


def adaptation_words(
    gain: Estimate, swap_gain: Estimate | None, returns: Estimate, in_one_trial: bool
) -> Words:
    """Whether the agent adapts. See `Evaluation` for the gains; `returns` are the last stage's."""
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
    if trend > 0:
        change = f"The return rose by {gain}, as it may by training on any task."
    proof = f"What it learns on the task itself, against another task, is worth {swap_gain}."
    return Words("bad", "There is no evidence that it adapts.", f"{proof} {change}")


def worth_of_adapting(methods: Sequence[Method]) -> str | None:
    """None if the oracle or a method clearly beats the control, so that adapting plainly pays."""
    oracles, controls = with_role(methods, "oracle"), with_role(methods, "non-adapting")
    if not (oracles and controls and oracles[0].versus):
        return None
    control, score = controls[0], abs(controls[0].curve[0].returns.mean)
    leads = [each.versus[control.name] for each in (*oracles, *with_role(methods, "method"))]
    if any(lead.sign(NEGLIGIBLE * score) > 0 for lead in leads):
        return None
    lead, learned = leads[0], control.versus["random"]
    margin = _LEVEL * min(score, learned.mean) if learned.sign() > 0 else 0
    ends = [-(lead.low or 0), *(x.high for x in leads if x.high is not None)]
    if lead.low is not None and max(ends) < margin:
        return (
            f"The oracle, which is told the task, is level with {control.name}: its lead is "
            f"{lead}. At this budget there is nothing to adapt to, and a fixed controller will do."
        )
    return (
        f"The oracle, which is told the task, leads {control.name} by {lead}. That does not show "
        "whether adapting is worth anything here. More training or tasks may."
    )


def unlearned_keys(method: Method) -> list[str]:
    estimates = (method.estimates or {}).items()
    return [key for key, x in estimates if x.prior and x.error > _UNLEARNED_ERROR * x.prior]


def _lead(ours: Method, theirs: Method, verdict: Verdict | None) -> str:
    """At the last stage. A lead over a baseline is not called a win if the verdict is against."""
    lead, subject = ours.versus[theirs.name], "After adapting, " * (len(ours.curve) > 1) + ours.name
    is_against = verdict and (verdict.vetoes or (not verdict.deploy and lead.sign() > 0))
    name = theirs.name if theirs.role == "baseline" else _CONTROLS.get(theirs.name, theirs.name)
    if theirs.role == "baseline" and is_against:
        return f"{subject}'s return differs from {name}'s by {lead}."
    if not lead.sign():
        return f"{subject} cannot be told from {name}: the difference is {lead}."
    side, by = ("above", lead) if lead.sign() > 0 else ("below", -lead)
    return f"{subject} is clearly {side} {name}, by {by}."


def _gap_closed(ours: Method, oracle: Method, control: Method) -> str:
    gap, lead = oracle.versus[control.name], ours.versus[control.name]
    is_vague = max((x.high or 0) - (x.low or 0) for x in (gap, lead)) > _WIDEST_INTERVAL * gap.mean
    if min(gap.sign(), lead.sign()) <= 0 or is_vague or lead.mean > gap.mean:
        return ""
    return f" It closes {lead.mean / gap.mean:.0%} of the gap from the control to the oracle."


def _weak_spots(method: Method) -> Iterator[str]:
    for worst in method.worst_tasks[:1]:
        stage = f", {'after' if worst['stage'] else 'before'} adapting" * (len(method.curve) > 1)
        place = task_words(worst["task"]) + stage
        yield f"{method.name}'s lowest return is {figure(worst['return'])}, at {place}."
    if keys := unlearned_keys(method):
        yield f"{method.name} has not learned to tell {', '.join(keys)}."


def _tuning(baseline: Method) -> str:
    name, steps = baseline.name, baseline.trained_steps
    values = ", ".join(f"{key}={value}" for key, value in (baseline.arguments or {}).items())
    if steps:
        return f"{name} was tuned on {steps:,.0f} steps of training tasks, to {values}."
    return f"{name} was scored as it is{f', with {values}' * bool(values)}."


def _safety(method: Method) -> Iterator[str]:
    """Trips, broken limits, the long run, and failures of the simulator."""
    name = method.name
    if method.tripped:
        yield f"{name} ends {method.tripped:.1%} of episodes in failure."
    for limit, share in (method.limits or {}).items():
        yield f"{name} breaks {limit} in {percent(share)} of episodes."
    if method.long_run:
        yield _long_run(name, method.long_run)
    if method.failures:
        yield (
            f"The simulator failed in {method.failures} of {name}'s episodes. Each ended there, "
            "and was charged the worst reward for the steps that it had left."
        )


def _long_run(name: str, run: LongRun) -> str:
    rewards, moves = ([x for x in own if x is not None] for own in (run.reward, run.action_change))
    if not rewards:
        return f"{name} did not get through a run of {run.steps:,} steps."
    return (
        f"{name} ran on for {run.steps:,} steps. A step's reward was {figure(rewards[0])} in the "
        f"first tenth and {figure(rewards[-1])} in the last, where the action moved "
        f"{moves[-1] if moves else 0:.1%} of its range a step."
    ) + f" {run.ended:.0%} of the episodes ended early." * bool(run.ended)


def scored_tasks(count: int, split: str, held_out: bool | None) -> str:
    tasks = f"{count} {split} task{'s' * (count > 1)}"
    return (
        f"{'the task that it adapted to' if split == 'adapted' else tasks} ({_HELD_OUT[held_out]})"
    )


def label(method: Method) -> str:
    return method.name + _ROLE_NOTES.get(method.role, "")


def percent(share: Estimate) -> str:
    return f"{share.mean:.1%} ({share.low or 0:.1%} to {share.high or 0:.1%})"


def task_words(task: Any) -> str:
    """`task` is as JSON holds it."""
    return textwrap.shorten(value_words(task).strip("{}"), 200, placeholder=" ...")


def value_words(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}={value_words(x)}" for key, x in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(value_words, value))}]"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def stage_rows(titles: Sequence[str], curves: Mapping[tuple[str, ...], Sequence[Stage]]) -> Rows:
    """Each curve's key gives its first cells, under `titles`. Empty columns are left out."""
    scores = ("return (95% interval)", "worst 5%", "success", "discounted return")
    rows = []
    for labels, curve in curves.items():
        for stage in _shown_stages(curve):
            worst = "" if stage.worst is None else figure(stage.worst)
            cells = (stage.stage, f"{stage.env_steps:,.0f}", stage.returns, worst)
            others = (stage.success or "", stage.discounted_return or "")
            rows.append((*labels, *map(str, (*cells, *others))))
            labels = ("",) * len(labels)
    columns = zip((*titles, "stage", "steps on the task", *scores), *rows, strict=True)
    return list(zip(*(column for column in columns if any(column[1:])), strict=True))


def _shown_stages(curve: Sequence[Stage]) -> Sequence[Stage]:
    """All of a short curve. A long one changes most at its start, so the gaps grow."""
    if len(curve) <= _MOST_SHOWN_STAGES:
        return curve
    rounded = {step * 10**power for step in (0, 1, 2, 5) for power in range(3)}
    return [each for each in curve if each.stage in rounded or each is curve[-1]]


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)).rstrip() for row in rows)
