"""Between episodes in an environment's units and a policy's flat rows."""

import math
import re
from collections.abc import Iterator, Mapping

import numpy as np

from quickstudy.core.errors import InputError, warn
from quickstudy.core.masks import flag_span
from quickstudy.core.spaces import (
    ActionSpace,
    Box,
    Choices,
    Group,
    Masked,
    Space,
    flat_dtype,
    flat_parts,
    is_image,
    without_mask,
)
from quickstudy.core.types import Steps
from quickstudy.extras.demos.episodes import (
    Demonstrations,
    Episode,
    Observations,
    each_member,
    flat,
    members,
)
from quickstudy.extras.demos.roles import natural_order

_ROUNDING = 1e-3  # of a bound's range; a recording may be off by this much
# A policy's noise takes some actions past a bound. Beyond this share of the steps, or this mean
# excess as a share of the range, the cause is other units.
_MOST_OUTSIDE, _MOST_EXCESS = 0.5, 0.2


def fitted_steps(found: Demonstrations, observation: Space, action: ActionSpace) -> Steps:
    episodes = fitted_episodes(found, observation, action)
    obs = np.concatenate([np.asarray(x.observations)[: len(x.actions)] for x in episodes])
    numbers = np.repeat(np.arange(len(episodes)), [len(x.actions) for x in episodes])
    return Steps(obs, np.concatenate([x.actions for x in episodes]), numbers)


def fitted_episodes(
    found: Demonstrations, observation: Space, action: ActionSpace
) -> list[Episode]:
    """With flat observations and a policy's actions. What does not fit the spaces is refused."""
    episodes = found.episodes
    seen = [len(next(iter(members(each.observations).values()))) for each in episodes]
    steps = [len(each.actions) for each in episodes]
    joined = each_member(lambda *x: np.concatenate(x), *(each.observations for each in episodes))
    masks: list[np.ndarray] = []
    if isinstance(observation, Masked):
        joined, *masks = _split_masks(joined, observation)
    parts = _parts(found, joined, without_mask(observation))
    obs = np.concatenate([*(_flat_part(found.name, seen, *each) for each in parts), *masks], axis=1)
    obs = obs.astype(flat_dtype(observation), copy=False)
    actions = _actions(found.name, steps, np.concatenate([x.actions for x in episodes]), action)
    pieces = (np.split(x, np.cumsum(counts)[:-1]) for x, counts in ((obs, seen), (actions, steps)))
    episodes = [
        each._replace(observations=own_obs, actions=own_actions)
        for each, own_obs, own_actions in zip(episodes, *pieces, strict=True)
    ]
    if isinstance(action, Choices) and (span := flag_span(observation, action)):
        _require_allowed(found.name, episodes, np.cumsum((span[0], *action.counts[:-1])))
    return episodes


def _split_masks(obs: Observations, space: Masked) -> tuple[Observations, np.ndarray]:
    """The masks are the member `action_mask`, or else any last columns beyond the observation."""
    given, (own, flags) = dict(members(obs)), space.members
    rows = len(next(iter(given.values())))
    if len(given) > 1 and given.get("action_mask", np.zeros(0)).size == rows * flags.size:
        masks = given.pop("action_mask").reshape(rows, -1) > 0
        return {key.removeprefix("observation/"): x for key, x in given.items()}, masks
    width = sum(math.prod(part.shape) for part in flat_parts(own))
    is_ordered = not isinstance(obs, Mapping) or "action_mask" not in obs
    if is_ordered and sum(x.size for x in given.values()) == rows * (width + flags.size):
        whole = np.hstack([x.reshape(rows, -1) for x in given.values()])
        if np.isin(whole[:, width:], (0, 1)).all():
            return whole[:, :width], whole[:, width:] > 0
    return obs, np.ones((rows, flags.size), bool)


def _require_allowed(name: str, episodes: list[Episode], first_flags: np.ndarray) -> None:
    """`first_flags` are the columns at which the mask of each part of the action begins."""
    for number, each in enumerate(episodes):
        obs = np.asarray(each.observations)[: len(each.actions)]
        flags = np.take_along_axis(obs, each.actions + first_flags, axis=1)
        if (is_forbidden := (flags <= 0).any(axis=1)).any():
            raise InputError(
                f"{name}, episode {number}, step {is_forbidden.argmax()}: the action is forbidden "
                "by its own action mask. Check that each mask is that of its own step, with 1 for "
                "what is allowed, or delete the steps that broke it."
            )


def raw_observations(space: Space, rows: np.ndarray) -> Observations:
    """Undo the flattening of rows."""
    raw, start = {}, 0
    for path, part in _paths_of(space):
        values, start = rows[:, start : start + part.size], start + part.size
        if isinstance(part, Choices) and part.kind != "MultiBinary":
            one_hots = np.split(values, np.cumsum(part.counts)[:-1], axis=1)
            values = np.stack([x.argmax(axis=1) for x in one_hots], axis=1) + part.starts
        raw[path] = values.reshape(-1, *part.shape).astype(part.dtype)
    return raw if isinstance(space, Group) else raw[""]


def _paths_of(space: Space, path: str = "") -> Iterator[tuple[str, Box | Choices]]:
    if isinstance(space, Group):
        for key, member in zip(space.keys or range(len(space.members)), space.members, strict=True):
            yield from _paths_of(member, f"{path}{key}/")
    else:
        yield path[:-1], space


def _parts(
    found: Demonstrations, obs: Observations, space: Space
) -> list[tuple[Box | Choices, np.ndarray]]:
    """Members are matched by name where the names agree, and otherwise by position."""
    wanted, given = dict(_paths_of(space)), members(obs)
    by_name = given if wanted.keys() <= given.keys() else {k.lower(): x for k, x in given.items()}
    arrays = [by_name.get(path, by_name.get(path.lower())) for path in wanted]
    if isinstance(space, Group):
        pairs = zip(wanted, arrays, strict=True)
        arrays = [_gathered(given, path) if x is None else x for path, x in pairs]
    if any(each is None for each in arrays):
        if isinstance(obs, Mapping) and len(obs) > 1 and not found.ordered:
            raise InputError(
                f"{found.name}'s observations have the parts {', '.join(obs)}, and the "
                f"environment's are {space}. Choose them, in order, with --columns obs=KEY,KEY."
            )
        whole = np.concatenate([x.reshape(len(x), -1) for x in given.values()], axis=1)
        widths = np.cumsum([math.prod(part.shape) for part in wanted.values()])
        _require_width(found.name, "observations", whole, int(widths[-1]), space)
        single = len(wanted) == len(given) == 1
        arrays = [*given.values()] if single else [*np.split(whole, widths[:-1], axis=1)]
    return [(part, np.asarray(x)) for part, x in zip(wanted.values(), arrays, strict=True)]


def _gathered(given: Mapping[str, np.ndarray], path: str) -> np.ndarray | None:
    """A member such as x, joined from the columns x1 and x2."""
    numbered = re.compile(rf"{re.escape(path)}(?<!\d)[ _.\[(-]*\d+[\])]?", re.I)
    keys = sorted(filter(numbered.fullmatch, given), key=natural_order)
    return np.hstack([flat(given[key]) for key in keys]) if keys else None


def _flat_part(
    name: str, lengths: list[int], part: Box | Choices, values: np.ndarray
) -> np.ndarray:
    values = _rows(name, "observations", values, part)
    if isinstance(part, Choices):
        index = _indices(name, lengths, "observation", values, part)
        if part.kind == "MultiBinary":
            return index
        return np.hstack([index[:, [i]] == np.arange(n)[None] for i, n in enumerate(part.counts)])
    if is_image(part) and values.dtype != np.uint8:
        odd = values != np.clip(values, 0, 255).round()
        _refuse_any(name, lengths, odd, "a pixel", values, "a whole number from 0 to 255")
    odd = np.abs(values) > np.finfo(np.float32).max if values.dtype == np.float64 else values[:0]
    _refuse_any(name, lengths, odd, "the observation", values, "within the range of float32")
    return values


def _actions(name: str, lengths: list[int], values: np.ndarray, space: ActionSpace) -> np.ndarray:
    values = _rows(name, "actions", values, space)
    if isinstance(space, Choices):
        return _indices(name, lengths, "action", values, space)
    actions, (low, high) = space.in_policy_units(values), space.policy_bounds
    clipped = np.clip(actions, low, high)
    odd = np.abs(clipped) > np.finfo(np.float32).max
    _refuse_any(name, lengths, odd, "the action", values, "within the range of float32")
    excess = np.abs(actions - clipped) / 2  # as a share of the range
    is_outside = excess > _ROUNDING
    outside = f"{is_outside.any(axis=1).mean():.1%} of {name}'s actions lie outside {space}"
    if is_outside.mean(axis=0).max() > _MOST_OUTSIDE or excess.mean(axis=0).max() > _MOST_EXCESS:
        raise InputError(
            f"{outside}: they run from {values.min():g} to {values.max():g}. Convert them to the "
            "environment's units, or if the plant clipped them, clip them in the file."
        )
    if is_outside.any():
        warn(f"{outside}, and are clipped to it, as a policy's own are.")
    return clipped.astype(np.float32)


def _rows(name: str, what: str, values: np.ndarray, part: Box | Choices) -> np.ndarray:
    """[rows, width]. Flat rows fit any shape, but channels first do not fit channels last."""
    _require_width(name, what, rows := flat(values), math.prod(part.shape), part)
    sides, wanted = ([n for n in shape if n > 1] for shape in (values.shape[1:], part.shape))
    if min(len(sides), len(wanted)) > 1 and sides != wanted:
        raise InputError(
            f"{name}'s {what} have shape {values.shape[1:]}, and the environment's are {part}. "
            "Put their axes in that order."
        )
    return rows


def _require_width(name: str, what: str, rows: np.ndarray, width: int, space: Space) -> None:
    if rows.shape[1] != width:
        raise InputError(
            f"{name}'s {what} have width {rows.shape[1]}, and the environment's {width}: {space}. "
            "Check that they are of this environment, or choose with --columns."
        )


def _indices(
    name: str, lengths: list[int], what: str, values: np.ndarray, space: Choices
) -> np.ndarray:
    index = values - np.array([space.starts])
    odd = (index < 0) | (index >= np.array([space.counts])) | (index % 1 != 0)
    _refuse_any(name, lengths, odd, f"the {what}", values, f"in the environment's {space}")
    return index.astype(np.int32)


def _refuse_any(
    name: str, lengths: list[int], odd: np.ndarray, what: str, values: np.ndarray, wanted: str
) -> None:
    if odd.any():
        row, column = np.argwhere(odd)[0]
        episode = int(np.searchsorted(np.cumsum(lengths), row, side="right"))
        raise InputError(
            f"{name}, episode {episode}, step {row - sum(lengths[:episode])}: {what} "
            f"{values[row, column]:g} is not {wanted}. Check that it is of this environment."
        )
