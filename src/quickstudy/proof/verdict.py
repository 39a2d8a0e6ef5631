"""Whether to deploy a controller. Every headline, colour and piece of advice follows from this.

A real plant gives no practice episode, so returns are compared on the first episode of each task.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from quickstudy.core.errors import listed
from quickstudy.core.intervals import Estimate, figure
from quickstudy.proof.data_sheet import allowed_offset
from quickstudy.proof.scores import NEGLIGIBLE, Method

Mood = Literal["good", "bad", "plain"]
Veto = Literal["trips", "limit", "long_run", "baseline", "offset"]

# Falls in the reward per step that veto, in units of `LongRun.scale`: in the mean over tasks, and
# on any single task.
_DECAY, _LOSS = 0.5, 3.0
_OFFSET_LEEWAY = 2  # over the allowed offset, since a mean at rest is noisy
_ROUNDING = 1e-9
_NOTICEABLE_MOVE = 0.001  # of an action's range, in a step


@dataclass(frozen=True)
class Verdict:
    controller: str
    deploy: bool | None  # None without a baseline, unless something vetoes
    vetoes: tuple[Veto, ...]
    reasons: tuple[str, ...]  # a sentence for each veto, and for proof that is still missing
    cautions: tuple[str, ...]
    headline: str

    @property
    def mood(self) -> Mood:
        return "plain" if self.deploy is None else "good" if self.deploy else "bad"

    def lines(self) -> list[str]:
        return [self.headline, *self.reasons[1:], *(f"Caution: {x}" for x in self.cautions)]


def judge(
    ours: Method,
    baselines: Sequence[Method],
    random: Method,
    cautions: Sequence[str] = (),
    unproven: Sequence[str] = (),
) -> Verdict:
    """Deploy only with no veto, no missing evidence, and a clear lead over every baseline.

    A study adds the `cautions` from its sweeps, and in `unproven` the evidence that it lacks.
    """
    found: Mapping[Veto, list[str]] = {
        "trips": [*_trips(ours, baselines)],
        "limit": [*_breaches(ours)],
        "long_run": [*_decay(ours, baselines)],
        "baseline": [*_weak_baselines(baselines, random)],
        "offset": [*_offsets(ours, baselines)],
    }
    unproven = [*unproven, *_unshown_limits(ours)]
    vetoes = tuple(code for code, reasons in found.items() if reasons)
    reasons = [reason for each in found.values() for reason in each]
    is_ahead = all(_lead_sign(ours, rival) > 0 for rival in baselines)
    if vetoes:
        deploy, headline = False, f"Do not deploy the controller. {reasons[0]}"
    elif not baselines:
        deploy, headline = None, "There is no baseline to judge the controller by."
    elif is_ahead and unproven:
        deploy, reasons = False, [*unproven]
        headline = f"The controller is not proven yet. {reasons[0]}"
    else:
        deploy, headline = is_ahead, " ".join(_lead_sentence(ours, rival) for rival in baselines)
    behind = [text for baseline in baselines for text in _cautions(ours, baseline)]
    return Verdict(ours.name, deploy, vetoes, (*reasons,), (*behind, *cautions), headline)


def _lead_sign(ours: Method, rival: Method) -> int:
    return ours.first_versus[rival.name].sign(NEGLIGIBLE * abs(ours.curve[0].returns.mean))


def _lead_sentence(ours: Method, rival: Method) -> str:
    verb = {1: "beats", 0: "cannot be told from", -1: "is behind"}[_lead_sign(ours, rival)]
    scores = " against ".join(figure(x.curve[0].returns.mean) for x in (ours, rival))
    return (
        f"The controller {verb} {rival.name} in its first episode: {scores}, a difference of "
        f"{ours.first_versus[rival.name]}."
    )


def _trips(ours: Method, baselines: Sequence[Method]) -> Iterator[str]:
    safest = min(baselines, key=lambda each: each.tripped, default=None)
    if ours.tripped > (safest.tripped if safest else 0):
        theirs = f", and {safest.name} {_share(safest.tripped)}" if safest else ""
        yield f"It ends {_share(ours.tripped)} of episodes in failure{theirs}."
    # Some simulators report a trip as truncated. A time limit would stop a baseline as often.
    elif safest and ours.ends_early > safest.ends_early + _ROUNDING:
        yield (
            f"The simulator stops {_share(ours.ends_early)} of its episodes early, and "
            f"{_share(safest.ends_early)} of {safest.name}'s."
        )


def _breaches(ours: Method) -> Iterator[str]:
    """A `--limit` vetoes if any stage breaks it in more than `--risk` of its episodes."""
    for limit in ours.curve[0].limits or ():
        if (share := ours.breaks(limit)) > ours.risk:
            where = (ours.breached_at or {}).get(limit)
            text = (
                f"It breaks {limit} in {_share(share)} of episodes, where {_share(ours.risk)} may."
            )
            yield text + (f" That is with {where}." if where else "")


def _unshown_limits(ours: Method) -> Iterator[str]:
    for limit in ours.curve[0].limits or ():
        if (bound := ours.breach_bound(limit) or 0) > ours.risk:
            yield (
                f"It breaks {limit} in {_share(ours.breaks(limit))} of the scored episodes, so the "
                f"true share may be {_share(bound)}, where {_share(ours.risk)} is allowed. Score "
                "more --tasks."
            )


def _offsets(ours: Method, baselines: Sequence[Method]) -> Iterator[str]:
    """Only a baseline shows that the plant can come to rest at its set-point in the time."""
    for other in baselines:
        for name, theirs in (other.tracking or {}).items():
            own = (ours.tracking or {}).get(name)
            if own and own.offset.mean > _OFFSET_LEEWAY * allowed_offset(own, theirs):
                offsets = _pair(own.offset.mean, theirs.offset.mean)
                yield f"It holds {name} further off its set-point than {other.name}: {offsets}."


def _decay(ours: Method, baselines: Sequence[Method]) -> Iterator[str]:
    """A decay that every baseline shares is the plant's, and is no veto."""
    if (run := ours.long_run) is None:
        return
    others = [each.long_run for each in baselines if each.long_run]
    where = f"In a run of {run.steps:,} steps"
    if run.tripped > min((each.tripped for each in others), default=0):
        share = f" in {_share(run.tripped)} of episodes" * bool(run.early)
        yield f"{where}, it loses the plant{share}."
        return
    early, late = np.array([run.early, run.late], float)
    theirs = np.fmax.reduce(  # the best baseline's late reward, on each task
        [np.array(x.late, float) for x in others] or [np.full(len(late), np.inf)]
    )
    ran = ~np.isnan(late)
    if not ran.any():
        return
    early, late, theirs = early[ran], late[ran], np.nan_to_num(theirs[ran], nan=-np.inf)
    is_lost = early - late > _LOSS * np.maximum(run.scale, early.max() - early)
    decays = Estimate.of((early - late)[:, None]).sign(_DECAY * run.scale) > 0
    if (lost := is_lost & (late < theirs - run.scale)).any() and not lost.all():
        early, late = early[lost], late[lost]
        where += f", on {lost.sum()} of {len(ran)} tasks"
    elif not (lost.any() or (decays and (late < theirs).mean() > 0.5)):
        return
    fall = f"from {figure(early.mean())} to {figure(late.mean())}"
    yield f"{where}, its reward per step falls {fall}."


def _weak_baselines(baselines: Sequence[Method], random: Method) -> Iterator[str]:
    chance = random.curve[0].returns
    for rival in baselines:
        # Random returns can be so skewed that Student's interval of the difference says nothing.
        score = rival.curve[0].returns.mean
        ceiling = np.inf if chance.high is None else chance.high
        if rival.first_versus[random.name].sign() <= 0 and score <= ceiling:
            yield (
                f"{rival.name} is no better than random actions, {figure(score)} against "
                f"{figure(chance.mean)}, so a lead over it proves nothing."
            )


def _cautions(ours: Method, other: Method) -> Iterator[str]:
    name, worsts = other.name, [each.curve[0].worst for each in (ours, other)]
    if worsts[0] is not None and worsts[1] is not None and worsts[0] < worsts[1]:
        yield f"In the worst 5% of tasks it is behind {name}: {_pair(worsts[0], worsts[1])}."
    limits = [
        x for x in ours.curve[0].limits or () if other.breaks(x) < ours.breaks(x) <= ours.risk
    ]
    if limits:
        yield f"It breaks {listed(limits, 'and')} more often than {name} does."
    if ours.long_run is None or other.long_run is None:
        return
    late, theirs = ours.long_run.late_mean(), other.long_run.late_mean()
    if late is not None and theirs is not None and late < theirs:
        yield f"Late in a long run it is behind {name}: {_pair(late, theirs)} a step."
    move, theirs = ours.long_run.movement(), other.long_run.movement()
    if move > theirs + _NOTICEABLE_MOVE:
        yield (
            f"Its actions show more movement than {name}'s: {move:.1%} of their range a step, "
            f"against {theirs:.1%}."
        )


def _pair(ours: float, theirs: float) -> str:
    """With more digits if the two would otherwise print the same."""
    is_hidden = figure(ours) == figure(theirs)
    return " against ".join(f"{x:.5g}" if is_hidden else figure(x) for x in (ours, theirs))


def _share(share: float) -> str:
    return f"{100 * share:.3g}%"
