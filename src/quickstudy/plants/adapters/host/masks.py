"""Find a host environment's action masks, and put them in its observations."""

from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

import numpy as np

from quickstudy.core.masks import (
    Spaces,
    flag_span,
    flat_mask,
    late_mask,
    masked,
    require_no_stray_mask,
    solo_team_with,
    unusable_mask,
)
from quickstudy.core.randomness import seeded_globals
from quickstudy.core.spaces import Choices, Masked, SpaceMismatch
from quickstudy.plants.adapters.host.base import BlueprintFamily
from quickstudy.plants.adapters.host.instance import HostInstance
from quickstudy.plants.wrappers import find_in_layers

_KEY, _METHOD = "action_mask", "action_masks"


class MaskedInstance:
    """Adds the action mask to an instance's observations.

    A bad mask raises only at the next step: an episode's last observation needs no mask, and only
    the sampler knows the time limit.
    """

    def __init__(self, host: HostInstance, spaces: Spaces, name: str) -> None:
        assert isinstance(spaces[1], Choices)
        self._host, self._action, self._name = host, spaces[1], name
        self._adds_mask = isinstance(spaces[0], Masked)
        self._method: Callable[[], Any] | None = None
        self._error: Exception | None = None
        self.step: Callable[[Any], Any] = self._step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._host, name)

    def reset(self, seed: int | None) -> Any:
        obs = self._host.reset(seed)
        self._method = _mask_method(self._host.env)  # a new task may have built a new environment
        return self._with_mask(obs, self._host.reset_info)

    def _step(self, action: Any) -> tuple[Any, ...]:
        if self._error is not None:
            raise self._error
        obs, reward, terminated, truncated, info = self._host.step(action)
        return self._with_mask(obs, info), reward, terminated, truncated, info

    def _with_mask(self, obs: Any, info: Any) -> Any:
        self._error = None
        try:
            flags = flat_mask(self._action, self._mask(obs, info), must_allow=True)
        except SpaceMismatch as problem:
            self._error = unusable_mask(self._name, problem)
        except Exception as error:  # of action_masks(), which may fail once the game is over
            self._error = error
        if self._error is not None:
            flags = flat_mask(self._action, None)
        return {"observation": obs, _KEY: flags} if self._adds_mask else obs

    def _mask(self, obs: Any, info: Any) -> Any:
        if not self._adds_mask:
            return _mask_in(obs)
        if self._method is None:
            return _mask_in(info)
        with self._host.loans:
            return self._method()


def with_masks(family: BlueprintFamily, host: HostInstance) -> Any:
    """Wrap the instance if the family has masks."""
    spaces = _agent_spaces(family)
    if spaces is None or flag_span(*spaces) is None:
        return host
    return MaskedInstance(host, spaces, family.name)


def find_masks(family: BlueprintFamily, env_has_method: bool) -> None:
    """Make room in the family's observations for masks that come from `info` or a method."""
    if (spaces := _agent_spaces(family)) is None or flag_span(*spaces):
        return
    # A user's live environment must not be reset just to look for a mask.
    if env_has_method or (not family.blueprint.borrowed and _resets_with_mask(family)):
        expect_masks(family)
    else:
        require_no_stray_mask(family.name, *spaces)


def expect_masks(family: BlueprintFamily) -> None:
    if (spaces := _agent_spaces(family)) is None or flag_span(*spaces):
        return
    if family.team is None:
        family.spaces = masked(*spaces), spaces[1]
    else:
        family.team = solo_team_with(family.team, masked(*spaces))
        family.spaces = family.team.spaces


def has_mask_method(env: Any) -> bool:
    return _mask_method(env) is not None


def require_no_late_mask(family: BlueprintFamily, info: Any) -> None:
    """A mask that `reset` did not announce would be ignored."""
    if _mask_in(info) is not None and not family.blueprint.borrowed:
        spaces = _agent_spaces(family)
        if spaces is not None and not flag_span(*spaces):
            raise late_mask(family.name)


def _agent_spaces(family: BlueprintFamily) -> Spaces | None:
    """The spaces of a single agent with discrete actions, or None. Teams handle their own masks."""
    spaces: Spaces = family.spaces
    if (team := family.team) is not None:
        if not team.solo or team.timing != "together":
            return None
        spaces = team.agents[0].observation, team.agents[0].action
    return spaces if isinstance(spaces[1], Choices) else None


def _resets_with_mask(family: BlueprintFamily) -> bool:
    # The trial episodes report a failure, with its task and its step.
    with suppress(Exception), seeded_globals(0):
        (task,) = family.sample(np.random.default_rng(0), 1, "train")
        with closing(HostInstance(family.blueprint, task)) as instance:
            instance.reset(0)
            return _mask_in(instance.reset_info) is not None
    return False


def _mask_method(env: Any) -> Callable[[], Any] | None:
    method = find_in_layers(env, _METHOD)
    return method if callable(method) else None


def _mask_in(values: Any) -> Any:
    return values.get(_KEY) if isinstance(values, Mapping) else None
