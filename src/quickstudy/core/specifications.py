"""What an engineer asks of a controller besides return: the options, and their parsed form."""

import contextlib
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from quickstudy.core.errors import InputError, suggestion
from quickstudy.core.limits import Limit, split_limit
from quickstudy.core.options import checked_value, derived, flag
from quickstudy.core.spaces import ActionSpace, Box, without_mask
from quickstudy.core.types import TRUE_OBSERVATION, AnyArray, Names, Spec

RISK = 0.05  # the share of episodes that may break a limit, unless --risk says otherwise
NO_LIMIT = 1e30

_PLACE = re.compile(r"(obs|action)(?:\[(\d{1,9})\])?")
_INFO = re.compile(r"info\.(.+?)(?:\[(\d{1,9})\])?")
_EXAMPLES = {"track": "level=set-point", "max_rate": "duty=0.05", "safe_action": "duty=0"}


@dataclass(frozen=True, kw_only=True)
class Specified:
    """The options as users give them. From Python each is a text, a list of texts or a dict."""

    # `derived` gives them no flags here, as `add_specifications` in cli/options.py adds those.
    track: tuple[str, ...] = derived(())
    limit: tuple[str, ...] = derived(())
    risk: float | None = derived(None)
    max_rate: tuple[str, ...] = derived(())
    safe_action: tuple[str, ...] = derived(())

    def __post_init__(self) -> None:
        for name in ("limit", *_EXAMPLES):
            if isinstance(given := getattr(self, name) or (), Mapping):
                given = [f"{key}={value}" for key, value in given.items()]
            texts = checked_value(
                name, [given] if isinstance(given, str) else given, tuple[str, ...]
            )
            object.__setattr__(self, name, tuple(dict.fromkeys(texts)))
        for text in self.limit:
            split_limit(text)
        for name in _EXAMPLES:
            _pairs(name, getattr(self, name))
        if self.risk is not None:
            checked_value("risk", self.risk, float, at_least=1e-4, at_most=0.5)

    def specified(self) -> dict[str, Any]:
        """Those that are set."""
        return {name: x for name in SPECIFICATIONS if (x := getattr(self, name))}

    def tracking(self, set_points: Iterable[tuple[int, int]], names: Names) -> Self:
        """With --track for each column that has a declared set-point, unless it is given."""
        given, track = [name for name, _ in _pairs("track", self.track)], list(self.track)
        for column, set_point in set_points:
            if names.observation[column] not in given and f"obs[{column}]" not in given:
                track.append(f"{names.observation[column]}={names.observation[set_point]}")
        return replace(self, track=tuple(track)) if len(track) > len(given) else self


SPECIFICATIONS = tuple(Specified.__dataclass_fields__)


class Tracked(NamedTuple):
    name: str
    column: int  # of the flat observation
    set_point: int | None  # the column that it follows, or None for the fixed `target`
    target: float = 0.0

    def wanted(self, obs: AnyArray) -> Any:
        return self.target if self.set_point is None else obs[..., self.set_point]


class Envelope(NamedTuple):
    """Where a continuous action must stay, and how far it may move in a step, in policy units."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    rate: tuple[float, ...]

    def window(self, last: AnyArray, has_last: AnyArray, xp: Any = np) -> tuple[Any, Any]:
        """The bounds of the next action. If `last` is outside the limits, those come first."""
        low, high, rate = (np.array(x, np.float32) for x in self)
        ends = (xp.where(has_last, last + side * rate, side * NO_LIMIT) for side in (-1, 1))
        least, most = (xp.clip(end, low, high) for end in ends)
        return least, most


class Specifications(NamedTuple):
    tracked: tuple[Tracked, ...] = ()
    limits: tuple[Limit, ...] = ()  # with one for each --max-rate
    risk: float = RISK
    envelope: Envelope | None = None  # if an action has a limit or a rate
    safe: tuple[float, ...] | None = None  # in a policy's units, if --safe-action was given
    biases: tuple[float, ...] = ()  # as in `Names`

    @classmethod
    def of(cls, given: Specified, spec: Spec) -> "Specifications":
        """It refuses a column that the spaces lack."""
        columns, space = _Columns(spec), spec.action
        if spec.team is not None and (unfit := given.specified().keys() - {"limit", "risk"}):
            raise InputError(f"{flag(min(unfit))} is for one agent, with no --discount-rate.")
        tracked = tuple(columns.tracked(*pair) for pair in _pairs("track", given.track))
        limits = [columns.limit(text) for text in given.limit]
        for name, text in _pairs("max_rate", given.max_rate):
            entry, rate = columns.action("max_rate", name), _number("max_rate", text, above=0)
            if not isinstance(space, Box) or space.is_whole[entry].any():
                raise InputError(f"--max-rate is for real-valued actions, and these are {space}.")
            limits.append(Limit(f"{name} moves<={text}", "move", None, entry, "<=", rate))
        envelope = _envelope(limits, space) if isinstance(space, Box) else None
        safe = _safe(columns, given.safe_action, envelope) if given.safe_action else None
        return cls(
            tracked,
            tuple(limits),
            given.risk or RISK,
            envelope,
            safe,
            spec.names.biases if spec.names else (),
        )

    def calibrated(self, obs: AnyArray) -> AnyArray:
        """Without the sensors' known bias, since set-points and limits are for the true values."""
        if not self.biases:
            return obs
        return obs - np.pad(np.array(self.biases, np.float32), (0, len(obs) - len(self.biases)))

    @property
    def soft_limits(self) -> tuple[Limit, ...]:
        """Those on what the plant does, which a controller can only learn to keep."""
        return tuple(x for x in self.limits if x.source in ("obs", "info"))

    @property
    def info_fields(self) -> tuple[str, ...]:
        """Those that the limits read."""
        return tuple(dict.fromkeys(x.field or TRUE_OBSERVATION for x in self.soft_limits))

    def safe_action(self, space: ActionSpace) -> np.ndarray:
        return np.array(self.safe or _nearest_zero(space, self.envelope), np.float32)


def tasks_to_show(risk: float) -> int:
    """If so many tasks have no breach, the share of breaches is below `risk` at 95% confidence."""
    return math.ceil(math.log(0.05) / math.log1p(-risk))


class _Columns:
    """Finds a column by its declared name, or as obs[i] or action[i]."""

    def __init__(self, spec: Spec) -> None:
        self.space, names = spec.action, spec.names
        self._sizes = {"obs": without_mask(spec.observation).size}
        self._sizes["action"] = spec.action.policy_action[0][0]
        self._names = {"obs": names.observation, "action": names.action} if names else {}

    def find(self, option: str, name: str, *sources: str) -> tuple[str, int | None]:
        """Its source, and its index. That is None for a bare obs or action: every entry."""
        known = [x for source in sources for x in self._names.get(source, ())]
        if known.count(name) > 1:
            raise InputError(f"Two columns are called {name}. Write obs[i] or action[i].")
        for source in sources:
            if name in (own := self._names.get(source, ())):
                return source, own.index(name)
        if (match := _PLACE.fullmatch(name)) is None or match[1] not in sources:
            places = " or ".join(f"{x}[i]" for x in sources)
            others = f", or one of: {', '.join(known[:20])}" * bool(known)
            offer = suggestion(name, known)
            raise InputError(f"{flag(option)} names {name!r}.{offer} Write {places}{others}.")
        index, size = None if match[2] is None else int(match[2]), self._sizes[match[1]]
        if (index or 0) >= size:
            raise InputError(f"{flag(option)} {name} needs an index from 0 to {size - 1}.")
        return match[1], index

    def action(self, option: str, name: str) -> int | None:
        return self.find(option, name, "action")[1]

    def tracked(self, name: str, wanted: str) -> Tracked:
        column = self._one(name)
        if isinstance(_as_float(wanted), float):
            return Tracked(name, column, None, _number("track", wanted))
        if (set_point := self._one(wanted)) == column:
            raise InputError(f"--track has {name} follow itself. Name its set-point, or a number.")
        return Tracked(name, column, set_point)

    def limit(self, text: str) -> Limit:
        name, relation, bound = split_limit(text)
        if (match := _INFO.fullmatch(name)) and name not in self._names.get("obs", ()):
            return Limit(text, "info", match[1], match[2] and int(match[2]), relation, bound)  # type: ignore[arg-type]
        source, entry = self.find("limit", name, "obs", "action")
        return Limit(text, source, None, entry, relation, bound)

    def _one(self, name: str) -> int:
        if (index := self.find("track", name, "obs")[1]) is None and self._sizes["obs"] > 1:
            raise InputError("--track needs one column. Write obs[i].")
        return index or 0


def _pairs(option: str, texts: tuple[str, ...]) -> list[tuple[str, str]]:
    pairs = [(a.strip(), b.strip()) for a, _, b in (text.rpartition("=") for text in texts)]
    for text, (name, value) in zip(texts, pairs, strict=True):
        if not (name and value):
            raise InputError(f"{flag(option)} is written as {_EXAMPLES[option]}, not {text!r}.")
        if [each for each, _ in pairs].count(name) > 1:
            raise InputError(f"{flag(option)} gives {name} twice. Keep one.")
    return pairs


def _number(option: str, text: str, **bounds: float) -> float:
    return checked_value(option, _as_float(text), float, **bounds)


def _as_float(text: str) -> float | str:
    with contextlib.suppress(ValueError):
        return float(text)
    return text


def _envelope(limits: list[Limit], space: Box) -> Envelope | None:
    """It lies a little inside what was asked for, so that rounding breaks nothing."""
    if not (own := [x for x in limits if x.source in ("action", "move")]):
        return None
    low, high = (np.array(x, float) for x in space.policy_bounds)
    zero, rate = space.in_policy_units(np.zeros(space.size)), np.full(space.size, NO_LIMIT)
    unit = space.in_policy_units(np.ones(space.size)) - zero
    slack = 5e-7 * (1 + np.abs(zero))
    for each in own:
        entries, bound = slice(None) if each.entry is None else [each.entry], each.bound
        if each.source == "move":
            rate[entries] = np.minimum(rate, np.maximum(bound * unit - 2 * slack, 0))[entries]
            continue
        side = 1 if each.relation.startswith("<") else -1
        whole = side * (
            math.floor(side * bound) if "=" in each.relation else math.ceil(side * bound) - 1
        )
        end = zero + unit * np.where(space.is_whole, whole, bound) - side * slack * ~space.is_whole
        ends = high if side > 0 else low
        ends[entries] = (side * np.minimum(side * ends, side * end))[entries]
        if (low > high).any():
            raise InputError(f"--limit {each.text!r} leaves no legal action. They are {space}.")
    return Envelope(*(tuple(np.clip(x, -NO_LIMIT, NO_LIMIT).tolist()) for x in (low, high, rate)))


def _nearest_zero(space: ActionSpace, envelope: Envelope | None) -> np.ndarray:
    if not isinstance(space, Box):
        return np.clip(np.negative(space.starts), 0, np.subtract(space.counts, 1)).astype(float)
    bounds = envelope[:2] if envelope else space.policy_bounds
    return np.clip(space.in_policy_units(np.zeros(space.size)), *bounds)


def _safe(
    columns: _Columns, texts: tuple[str, ...], envelope: Envelope | None
) -> tuple[float, ...]:
    space = columns.space
    safe = _nearest_zero(space, envelope)
    for name, text in _pairs("safe_action", texts):
        entry, value = columns.action("safe_action", name), _number("safe_action", text)
        if isinstance(space, Box):
            own = space.in_policy_units(np.full(space.size, value))
            is_legal = np.abs(np.clip(own, *(envelope or space.policy_bounds)[:2]) - own) < 1e-4
        else:
            own = value - np.array(space.starts)
            is_legal = (own >= 0) & (own < space.counts) & (own % 1 == 0)
        entries = slice(None) if entry is None else [entry]
        if not is_legal[entries].all():
            raise InputError(
                f"--safe-action {name}={text} is outside {space}, or breaks a --limit."
            )
        safe[entries] = own[entries]
    return tuple(safe.tolist())
