"""Read the action masks of a vector environment's lanes."""

from contextlib import suppress
from typing import Any

import numpy as np

from quickstudy.core.masks import (
    allows_action,
    best_allowed,
    flag_span,
    flat_mask,
    late_mask,
    unusable_mask,
)
from quickstudy.core.spaces import Choices, Masked, SpaceMismatch
from quickstudy.envs.adapters.host.instance import HostInstance
from quickstudy.envs.wrappers import find_in_layers, unwrapped

KEY, _METHOD = "action_mask", "action_masks"


class LaneMasks:
    """An episode's last step needs no mask, so one that cannot be used is an error only once an
    action follows it."""

    def __init__(self, family: Any, lanes: int) -> None:
        self._family, (observation, self._action) = family, family.spaces
        self._is_apart = isinstance(observation, Masked)
        self._columns = slice(*flag_span(*family.spaces) or ())
        self._flags = np.zeros((lanes, sum(self._action.counts)), bool)

    def shown(
        self, instance: HostInstance, obs: np.ndarray, info: Any, lanes: np.ndarray
    ) -> np.ndarray:
        """Read these lanes' masks. Gives the flat observations, with the masks in them."""
        if not self._is_apart:
            self._flags = obs[:, self._columns] > 0
            return obs
        with instance.loans:
            masks = _called(instance.env) if self._family.calls_masks else by_lane(info, KEY)
        self._flags[lanes] = [self._flat(masks.get(lane)) for lane in lanes]
        return np.hstack([obs, self._usable(self._flags)])

    def show_last(self, obs: np.ndarray, last_info: Any, lanes: np.ndarray) -> None:
        """Write in the masks of lanes that restarted in the step that ended their episode."""
        if self._is_apart:
            masks = by_lane(last_info, KEY)
            flags = np.array([self._flat(masks.get(lane)) for lane in lanes])
            obs[lanes, self._columns] = self._usable(flags)

    def allowed(self, actions: np.ndarray, acting: np.ndarray) -> np.ndarray:
        """An idle lane is stepped too, so it gets an action that its mask allows."""
        if not allows_action(self._action, self._flags[acting]).all():
            problem = f"its action mask allows no action, or does not fit {self._action}"
            raise unusable_mask(self._family.name, problem)
        actions = actions.copy()
        for lane in np.setdiff1d(np.arange(len(actions)), acting):
            actions[lane] = self._action.legal(best_allowed(self._action, self._flags[lane]))
        return actions

    def _flat(self, mask: Any) -> np.ndarray:
        try:
            return flat_mask(self._action, mask)
        except SpaceMismatch:
            return np.zeros(self._flags.shape[1], bool)

    def _usable(self, flags: np.ndarray) -> np.ndarray:
        return flags | ~allows_action(self._action, flags)[:, None]


def require_no_late_mask(family: Any, info: Any) -> None:
    if isinstance(family.spaces[1], Choices) and by_lane(info, KEY):
        raise late_mask(family.name)


def by_lane(info: Any, name: str) -> dict[int, Any]:
    """A field of `info`. `_name` says which lanes have reported it, unless `info` is a list."""
    if isinstance(info, list):
        return {lane: each[name] for lane, each in enumerate(info) if name in each}
    if not info or name not in info:
        return {}
    values = info[name]
    reported = np.broadcast_to(info.get(f"_{name}", True), len(values))
    return {lane: values[lane] for lane in np.flatnonzero(reported).tolist()}


def _called(env: Any) -> dict[int, Any]:
    if callable(method := find_in_layers(env, _METHOD)):
        return dict(enumerate(method()))
    if not hasattr(core := unwrapped(env), "envs"):  # its members are in other processes
        return dict(enumerate(core.call(_METHOD)))
    masks: dict[int, Any] = dict.fromkeys(range(len(core.envs)), ())
    for lane, member in enumerate(core.envs):
        with suppress(Exception):  # it may fail once the episode is over
            masks[lane] = find_in_layers(member, _METHOD)()
    return masks
