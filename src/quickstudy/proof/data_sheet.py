"""What an engineer signs for: a row for each, beside the baseline, met or not."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from quickstudy.proof.scores import Method, with_role
from quickstudy.proof.tracking import Tracking

MARGINS_NOTE = (
    "The margins are the largest steps tried within which the plant was still held. They are "
    "measured on some tasks, and are no proof of stability."
)

_OFFSET_SHARE, _NOISE_SHARE = 0.003, 1 / 3  # of the span, and of the ripple
_LEEWAY = 2  # over the baseline's ripple and movement
_SMALL_MOVE, _GAIN_MARGIN = 0.01, 1.3


class Row(NamedTuple):
    name: str
    ours: str
    theirs: str  # empty without a baseline
    asked: str
    is_met: bool | None  # None where nothing is asked, or it cannot be told


def data_sheet(methods: Sequence[Method]) -> list[tuple[str, ...]]:
    """A table, with its titles first. It is empty if nothing was specified."""
    ours, baselines = methods[0], with_role(methods, "baseline")
    other = max(baselines, key=lambda x: x.curve[0].returns.mean, default=None)
    rows = [*_tracking(ours, other), *_limits(ours, other), *_margins(ours, other)]
    words = {True: "met", False: "not met", None: "–"}
    table: list[tuple[str, ...]] = [
        ("specification", "met", ours.name, other.name if other else "", "asked")
    ]
    table += [(x.name, words[x.is_met], x.ours, x.theirs, x.asked) for x in rows]
    return table if rows else []


def allowed_offset(ours: Tracking, theirs: Tracking | None) -> float:
    """A stretch may be too short for any controller to settle, so the baseline's offset counts."""
    quietest = min(ours.ripple.mean, (theirs or ours).ripple.mean)
    floor = max(_OFFSET_SHARE * ours.span, _NOISE_SHARE * quietest)
    return max(floor, theirs.offset.mean if theirs else 0)


def _tracking(ours: Method, other: Method | None) -> Iterator[Row]:
    for name, own in (ours.tracking or {}).items():
        theirs = (other.tracking or {}).get(name) if other else None
        floor = _OFFSET_SHARE * own.span
        for title, field, most in (
            ("offset", "offset", allowed_offset(own, theirs)),
            ("overshoot", "overshoot", theirs and max(theirs.overshoot.mean, floor)),
            ("settling, in steps", "settling_steps", theirs and theirs.settling_steps.mean),
            ("ripple", "ripple", theirs and max(_LEEWAY * theirs.ripple.mean, floor)),
        ):
            figures = (getattr(x, field) if x else None for x in (own, theirs))
            texts = [f"{x.mean:.3g}, at worst {x.worst:.3g}" if x else "" for x in figures]
            asked = "" if most is None else f"mean ≤ {most:.3g}"
            is_met = None if most is None else getattr(own, field).mean <= most
            yield Row(f"{name}: {title}", texts[0], texts[1], asked, is_met)
    if ours.rest_move is not None:
        move = other.rest_move if other else None
        most = max(_SMALL_MOVE, _LEEWAY * (move or 0))
        texts = [f"{x:.2%}" if x is not None else "" for x in (ours.rest_move, move)]
        name = "movement at rest, a step"
        yield Row(name, texts[0], texts[1], f"≤ {most:.2%} of the range", ours.rest_move <= most)


def _limits(ours: Method, other: Method | None) -> Iterator[Row]:
    def text(method: Method | None, limit: str) -> str:
        if method is None:
            return ""
        bound = method.breach_bound(limit)
        return f"{method.breaks(limit):.1%}" + (f", at most {bound:.1%}" if bound else "")

    for limit in ours.curve[0].limits or ():
        bound, share = ours.breach_bound(limit), ours.breaks(limit)
        is_met = False if share > ours.risk else True if (bound or share) <= ours.risk else None
        asked = f"≤ {100 * ours.risk:.3g}% of episodes"
        yield Row(f"breaks {limit}", text(ours, limit), text(other, limit), asked, is_met)


def _margins(ours: Method, other: Method | None) -> Iterator[Row]:
    if (own := ours.margins) is None:
        return
    both = own, other and other.margins
    gains = [f"×{x.gain.low:.2g} to ×{x.gain.high:.2g}" if x else "" for x in both]
    delays = [str(x.delay) if x else "" for x in both]
    is_met = own.gain.low <= 1 / _GAIN_MARGIN and own.gain.high >= _GAIN_MARGIN
    yield Row(
        "gain margin", gains[0], gains[1], f"×{1 / _GAIN_MARGIN:.2g} to ×{_GAIN_MARGIN}", is_met
    )
    yield Row("delay margin, in steps", delays[0], delays[1], "≥ 1", own.delay >= 1)
