"""A user's own controller: what `--baseline` names, and how the sampler plays it."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, RunError, raised_by_user_code, suggestion
from quickstudy.core.masks import flag_span
from quickstudy.core.spaces import (
    Box,
    Masked,
    SpaceMismatch,
    flat_action,
    nested_action,
    unflattened,
    without_mask,
)
from quickstudy.core.specifications import Envelope, Specifications, Specified
from quickstudy.core.types import InfoShapes, Spec
from quickstudy.core.user_code import (
    import_user_module,
    load_attribute,
    pin_reference,
    split_reference,
)
from quickstudy.core.watchdog import Watched
from quickstudy.plants.distributions import Distribution, parse_distribution, parse_literal
from quickstudy.sampling.batched_actor import Info, PythonActor

Given = str | Callable[..., Any]

_STARTING = "while starting"
_SUPPLIED = ("action_mask", "info")  # to an `act` that takes them
_ROUNDING = 1e-6  # as a share of an action's range
_A_CALL = re.compile(r"\s*\w+\s*\(.*\)\s*", re.DOTALL)


@dataclass(frozen=True)
class Baseline:
    name: str
    code: Any  # a function of the observation, or a class
    arguments: Mapping[str, Any]  # each a value, or a distribution to tune in
    reference: tuple[str, str | None] | None = None  # FILE.py:NAME, and the folder to import from
    envelope: Envelope | None = None  # that its actions are held to

    def held_like(self, algorithm: Any, spec: Spec) -> "Baseline":
        """Behind the same limits on actions and their rates as this learner, to be fair."""
        if not isinstance(algorithm, Specified):
            return self
        return replace(self, envelope=Specifications.of(algorithm, spec).envelope)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process cannot import a user's file by its module's name."""
        if self.reference is None:
            return Baseline, (self.name, self.code, self.arguments, None, self.envelope)
        return _imported, (self.reference, self.arguments, self.envelope)

    @property
    def takes_info(self) -> bool:
        return "info" in inspect.signature(getattr(self.code, "act", self.code)).parameters

    @property
    def tuned(self) -> dict[str, Distribution]:
        return {k: x for k, x in sorted(self.arguments.items()) if isinstance(x, Distribution)}


def baselines_of(
    given: Given | Sequence[Given] | None, arguments: Mapping[str, Any] | None
) -> list[Baseline]:
    """The argument `kp` goes to every baseline that takes it, and `NAME.kp` to one alone."""
    listed: Any = given if isinstance(given, list | tuple) else [] if given is None else [given]
    named = {each.name: each for each in map(_loaded, listed)}
    codes = {name: each.code for name, each in named.items()}
    if len(codes) < len(listed):
        raise InputError("Two baselines have the same name. Rename one, or name it once.")
    if arguments and not codes:
        raise InputError("--baseline-arg needs a --baseline, as in --baseline pid.py:PI.")
    own: dict[str, dict[str, Any]] = {name: {} for name in codes}
    # `NAME.kp` sorts last, so it overrides `kp`.
    for key, value in sorted((arguments or {}).items(), key=lambda pair: "." in pair[0]):
        owner, _, name = key.rpartition(".")
        takers = [x for x in codes if owner in ("", x) and _takes(codes[x], name)]
        if not takers:
            known = [
                f"{each}.{x}" if owner else x for each in codes for x in _parameters(codes[each])
            ]
            offer = suggestion(key, known) or f" They take: {', '.join(known) or 'none'}."
            raise InputError(f"No baseline takes an argument {key!r}.{offer}")
        for taker in takers:
            own[taker][name] = _value(key, value)
    for name, code in codes.items():
        for key, each in _parameters(code).items():
            if _is_needed(each) and key not in own[name]:
                raise InputError(
                    f"The baseline {name} needs {key}. Give --baseline-arg {key}=VALUE, or a range "
                    f'to tune it in, as in "{key}=loguniform(0.1,10)". Of the plant, it gets the '
                    "observation, and info if it takes that."
                )
    return [replace(each, arguments=own[name]) for name, each in named.items()]


def _loaded(given: Given) -> Baseline:
    if isinstance(given, str):
        found = _imported(pin_reference(given), {})
    else:
        found = Baseline(getattr(given, "__name__", "baseline").strip("<>"), given, {})
    if not (hasattr(found.code, "act") if isinstance(found.code, type) else callable(found.code)):
        raise InputError(
            f"The baseline {found.name} must be a function from an observation to an action, or a "
            "class with a method act(observation)."
        )
    act = getattr(found.code, "act", None) if isinstance(found.code, type) else None
    others = list(inspect.signature(act).parameters.values())[2:] if inspect.isfunction(act) else []
    if needed := [each.name for each in others if _is_needed(each)]:
        raise InputError(
            f"{found.name}.act needs {needed[0]}, but a baseline gets only the observation and "
            "info. Put what it needs in one of those."
        )
    return found


def _imported(
    reference: tuple[str, str | None],
    arguments: Mapping[str, Any],
    envelope: Envelope | None = None,
) -> Baseline:
    location, name = split_reference(reference[0])
    code = load_attribute(import_user_module(location, reference[1]), location, name)
    return Baseline(name, code, arguments, reference, envelope)


def _parameters(code: Any) -> dict[str, inspect.Parameter]:
    """Without a function's first parameter, which is the observation."""
    parameters = list(inspect.signature(code).parameters.items())
    return dict(parameters if isinstance(code, type) else parameters[1:])


def _is_needed(parameter: inspect.Parameter) -> bool:
    is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    return is_named and parameter.default is parameter.empty and parameter.name not in _SUPPLIED


def _takes(code: Any, name: str) -> bool:
    parameters = _parameters(code)
    return name in parameters or any(x.kind is x.VAR_KEYWORD for x in parameters.values())


def _value(key: str, given: Any) -> Any:
    if isinstance(given, str):
        given = parse_distribution(given) if _A_CALL.fullmatch(given) else parse_literal(given)
    is_range = isinstance(given, Distribution) and given.kind != "choice"
    if is_range and (given.kind == "scale" or any(map(np.ndim, given.arguments))):
        raise InputError(
            f"To tune {key}, give uniform, loguniform or normal with two numbers, or choice."
        )
    return given


@dataclass(frozen=True, eq=False)
class BaselineActor(PythonActor):
    baseline: Baseline
    arguments: Mapping[str, Any]  # with a value for each that is tuned
    spec: Spec
    hides_reward: bool
    fields: InfoShapes = ()

    @property
    def info_shapes(self) -> InfoShapes:
        return self.fields

    def player(self, seed: int = 0) -> "BaselinePlayer":
        return BaselinePlayer(self)

    def __str__(self) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.arguments.items())
        return f"The baseline {self.baseline.name}({arguments})"


class BaselinePlayer:
    """One instance of a baseline. It gets raw observations, and its actions are checked."""

    def __init__(self, actor: BaselineActor) -> None:
        self._actor, code, spec = actor, actor.baseline.code, actor.spec
        self._watched = Watched(str(actor))
        self._takes_info = actor.baseline.takes_info
        self._last: np.ndarray | None = None
        self._span = flag_span(spec.observation, spec.action)
        if isinstance(code, type):
            self.own = self._called(_STARTING, partial(code, **actor.arguments))
            self._act = self.own.act
        else:
            self.own, self._act = None, partial(code, **actor.arguments)
        is_apart = isinstance(spec.observation, Masked)
        self._takes_mask = is_apart and "action_mask" in inspect.signature(self._act).parameters

    def act(self, obs: np.ndarray, first: bool, info: Info) -> np.ndarray:
        if first and hasattr(self.own, "reset"):
            self._called("in reset", self.own.reset)
        space, act = self._actor.spec.observation, self._act
        seen = unflattened(space, obs)
        if self._takes_info:
            act = partial(act, info={name: np.array(x)[()] for name, x in info.items()})
        if isinstance(space, Masked):
            act = partial(act, action_mask=seen["action_mask"] > 0) if self._takes_mask else act
            seen = seen["observation"]
        action = self._called("to act", act, seen)
        try:
            wanted = self._in_policy_units(action, obs)
        except (SpaceMismatch, TypeError, ValueError) as problem:
            code = getattr(getattr(self._act, "func", self._act), "__code__", None)
            place = f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""
            raise RunError(
                f"{self._actor}{place} gave the illegal action {action!r} for the observation "
                f"{seen!r}: {problem}. The actions are {self._actor.spec.action}."
            ) from None
        if (envelope := self._actor.baseline.envelope) is None:
            return wanted
        last = wanted if self._last is None else self._last
        self._last = np.clip(wanted, *envelope.window(last, self._last is not None))
        if (self._last != wanted).any():
            self.follow(obs, self._last)
        return self._last

    def follow(self, obs: np.ndarray, action: np.ndarray) -> None:
        """Tell it that this action was applied in place of its own."""
        spec, self._last = self._actor.spec, action
        if hasattr(self.own, "follow"):
            seen = unflattened(
                without_mask(spec.observation), obs[: without_mask(spec.observation).size]
            )
            applied = nested_action(spec.action.parts, spec.action.legal(action))
            self._called("in follow", self.own.follow, seen, applied)

    def observe(self, reward: float, done: bool) -> None:
        if hasattr(self.own, "observe"):
            told = None if self._actor.hides_reward else reward
            self._called("in observe", self.own.observe, told, done)

    def _in_policy_units(self, action: Any, obs: np.ndarray) -> np.ndarray:
        flat = flat_action((space := self._actor.spec.action).parts, action)
        if len(flat) != (size := space.policy_action[0][0]) or not np.isfinite(flat).all():
            raise SpaceMismatch(f"it must be {size} finite number{'s' * (size > 1)}")
        if isinstance(space, Box):
            own, (low, high) = space.in_policy_units(flat), space.policy_bounds
            if ((own < low - _ROUNDING) | (own > high + _ROUNDING)).any():
                raise SpaceMismatch("it is out of bounds, so clip it")
            return own
        space.flatten(flat.reshape(space.shape))  # which checks it
        index = (flat - space.starts).astype(int)
        places = np.cumsum(space.counts) - space.counts + index
        if self._span is not None and not obs[slice(*self._span)][places].all():
            raise SpaceMismatch("the mask forbids it. To be told the mask, take an action_mask")
        return index

    def _called(self, doing: str, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            with Watched(str(self._actor), starting=True) if doing == _STARTING else self._watched:
                return function(*arguments)
        except (Exception, SystemExit) as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise raised_by_user_code(f"{self._actor} failed {doing}", error) from error
