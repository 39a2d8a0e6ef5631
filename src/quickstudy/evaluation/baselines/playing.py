"""A baseline in the sampler's hands: raw observations in, and its actions checked."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from quickstudy.core.errors import RunError, raised_by_user_code
from quickstudy.core.masks import flag_span
from quickstudy.core.spaces import Box, Masked, SpaceMismatch, unflattened
from quickstudy.core.types import Spec
from quickstudy.core.watchdog import Watched
from quickstudy.evaluation.baselines.naming import Baseline
from quickstudy.sampling.python_actor import Player, PythonActor

_STARTING = "while starting"
_ROUNDING = 1e-6  # of an action's range


@dataclass(frozen=True, eq=False)
class BaselineActor(PythonActor):
    baseline: Baseline
    arguments: Mapping[str, Any]  # with a value for each that is tuned
    spec: Spec
    hides_reward: bool

    def player(self) -> Player:
        return _Player(self)

    def __str__(self) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.arguments.items())
        return f"The baseline {self.baseline.name}({arguments})"


class _Player:
    def __init__(self, actor: BaselineActor) -> None:
        self._actor, code, spec = actor, actor.baseline.code, actor.spec
        self._watched = Watched(str(actor))
        self._span = flag_span(spec.observation, spec.action)
        if isinstance(code, type):
            self._own = self._called(_STARTING, partial(code, **actor.arguments))
            self._act = self._own.act
        else:
            self._own, self._act = None, partial(code, **actor.arguments)
        is_apart = isinstance(spec.observation, Masked)
        self._takes_mask = is_apart and "action_mask" in inspect.signature(self._act).parameters

    def act(self, obs: np.ndarray, first: bool) -> np.ndarray:
        if first and hasattr(self._own, "reset"):
            self._called("in reset", self._own.reset)
        space, act = self._actor.spec.observation, self._act
        seen = unflattened(space, obs)
        if isinstance(space, Masked):
            act = partial(act, action_mask=seen["action_mask"] > 0) if self._takes_mask else act
            seen = seen["observation"]
        action = self._called("to act", act, seen)
        try:
            return self._in_policy_units(action, obs)
        except (SpaceMismatch, TypeError, ValueError) as problem:
            code = getattr(getattr(self._act, "func", self._act), "__code__", None)
            place = f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""
            raise RunError(
                f"{self._actor}{place} gave the illegal action {action!r} for the observation "
                f"{seen!r}: {problem}. The actions are {self._actor.spec.action}."
            ) from None

    def observe(self, reward: float, done: bool) -> None:
        if hasattr(self._own, "observe"):
            told = None if self._actor.hides_reward else reward
            self._called("in observe", self._own.observe, told, done)

    def _in_policy_units(self, action: Any, obs: np.ndarray) -> np.ndarray:
        space, flat = self._actor.spec.action, np.asarray(action, float).ravel()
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
