"""Action masks: how they are read, and where they lie in a flat observation.

A mask is always part of the flat observation. It is either the `action_mask` key of the simulator's
own Dict, or it comes from `info` or `action_masks()` and is appended, in a `Masked` space.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, RunError
from quickstudy.core.spaces import (
    ActionSpace,
    Box,
    Choices,
    Masked,
    Space,
    SpaceMismatch,
    mask_span,
    with_mask,
    without_mask,
)
from quickstudy.core.teams import Team
from quickstudy.core.types import Rollout, Spec

Span = tuple[int, int]
Spaces = tuple[Space, ActionSpace]


def flat_mask(action: ActionSpace, mask: Any, must_allow: bool = False) -> np.ndarray:
    """A user's mask as one flag for each choice of each action part. None allows every choice."""
    if isinstance(action, Box):
        raise SpaceMismatch("continuous actions take no action mask")
    choices = sum(action.counts)
    if mask is None:
        return np.ones(choices, bool)
    values = _raveled(mask)
    if values.dtype.kind not in "biuf":
        raise SpaceMismatch(f"its action mask is {mask!r}, and not flags")
    if action.kind == "MultiBinary" and len(values) == len(action.counts):
        # In Gymnasium's masks, 0 or 1 forces that value and 2 allows both. With bools, True
        # allows both and False forces 0.
        can_clear = np.ones_like(values) if values.dtype == bool else values != 1
        values = np.stack([can_clear, values != 0], axis=1).ravel()
    if len(values) != choices:
        raise SpaceMismatch(
            f"its action mask has {len(values)} flags, and {action} has {choices} choices"
        )
    flags = values > 0
    if must_allow and not allows_action(action, flags):
        raise SpaceMismatch("its action mask allows no action")
    return flags


def allows_action(action: Choices, flags: np.ndarray) -> Any:
    """Whether every part has a choice left, for `flags` [..., choices]."""
    if len(action.counts) == 1:
        return flags.any(axis=-1)
    starts = np.cumsum((0, *action.counts[:-1]))
    return np.logical_or.reduceat(flags, starts, axis=-1).all(axis=-1)


def best_allowed(action: Choices, flags: np.ndarray, scores: Any = 0) -> np.ndarray:
    """In each part, the allowed choice with the highest of `scores`, which lie in [0, 1)."""
    parts = np.split((flags > 0) + scores, np.cumsum(action.counts)[:-1])
    return np.array([part.argmax() for part in parts])


def flag_span(observation: Space, action: ActionSpace) -> Span | None:
    """The mask's columns. An `action_mask` without one flag for each choice is no mask."""
    span = mask_span(observation)
    if span is None or isinstance(action, Box) or span[1] - span[0] != sum(action.counts):
        return None
    return span


def masked(observation: Space, action: ActionSpace) -> Masked:
    assert isinstance(action, Choices)
    group = with_mask(observation, action)
    return Masked(group.keys, group.members)


def all_allowed(space: Space, obs: np.ndarray) -> np.ndarray:
    """Give flat rows that were recorded without a mask one that allows everything."""
    if not isinstance(space, Masked) or obs.shape[1] == space.size:
        return obs
    return np.hstack([obs, np.ones((len(obs), space.members[1].size), obs.dtype)])


def unmasked(spec: Spec) -> Spec:
    """A single agent's spec, with the environment's own observations and no mask."""
    return replace(spec, observation=without_mask(spec.observation))


def solo_team_with(team: Team, observation: Space) -> Team:
    return replace(team, agents=(replace(team.agents[0], observation=observation),))


def require_actions_allowed(name: str, spec: Spec, rollout: Rollout) -> None:
    """Refuse empty masks after a rollout, since a compiled step cannot raise."""
    if (span := flag_span(spec.observation, spec.action)) is None:
        return
    assert isinstance(spec.action, Choices)
    allows = allows_action(spec.action, np.asarray(rollout.obs)[..., slice(*span)] > 0)
    if not allows[np.asarray(rollout.valid)].all():
        raise unusable_mask(name, "its action mask allows no action")


def require_no_stray_mask(name: str, observation: Space, action: ActionSpace) -> None:
    """Refuse a Dict whose `action_mask` has the wrong length, as it could not be obeyed."""
    span = mask_span(observation)
    if span and isinstance(action, Choices) and not flag_span(observation, action):
        raise InputError(
            f"{name}'s action_mask has {span[1] - span[0]} flags, and {action} has "
            f"{sum(action.counts)} choices. Give a flag for each choice, or rename that key if it "
            "is no mask."
        )


def late_mask(name: str) -> InputError:
    return InputError(
        f"{name}'s info has an action_mask after step, but none after reset. Give it there too, "
        "even if it allows every action, or add a method action_masks()."
    )


def unusable_mask(name: str, problem: object) -> RunError:
    return RunError(
        f"{name} has not ended its episode, but {problem}. Give a flag for each choice with at "
        "least one set, or end the episode there."
    )


def _raveled(mask: Any) -> np.ndarray:
    is_ragged = isinstance(mask, np.ndarray) and mask.dtype == object and mask.ndim
    if (isinstance(mask, tuple | list) or is_ragged) and not all(map(np.isscalar, mask)):
        return np.concatenate([_raveled(part) for part in mask])
    return np.ravel(mask.tolist() if is_ragged else mask)
