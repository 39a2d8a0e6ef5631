"""Fit recorded episodes to an environment's spaces, for a run to learn from or adapt to."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from quickstudy.core.errors import InputError, listed, warn
from quickstudy.core.family import Family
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
from quickstudy.core.tasks import UNKNOWN_TASK
from quickstudy.core.types import NO_SUCCESS_FLAG, Rollout, Steps
from quickstudy.extras.demos.episodes import (
    Demonstrations,
    Episode,
    Observations,
    each_member,
    ending_flags,
    flat,
    members,
    task_of,
)
from quickstudy.extras.demos.plant_logs import recorded, require_familiar
from quickstudy.extras.demos.reading import read_demonstrations
from quickstudy.extras.demos.roles import natural_order
from quickstudy.learning.registry import builtins_that, capabilities_of
from quickstudy.runs.agent import Agent

_LARGEST, _IN_FLOAT32 = np.finfo(np.float32).max, "within the range of float32"
_ROUNDING = 1e-3  # of a bound's range; a recording may be off by this much
# A policy's noise takes some actions past a bound. Beyond this share of the steps, or this mean
# excess as a share of the range, the cause is other units.
_MOST_OUTSIDE, _MOST_EXCESS = 0.5, 0.2


def demonstrated_steps(source: Any, columns: Any, family: Family) -> tuple[Steps, set[int]]:
    """The steps of `--demos`, and the ids of the tasks that they were recorded on."""
    found = read_demonstrations(source, columns, family.spec.horizon)
    steps = fitted_steps(found, *family.spaces)
    return steps, {task_of(each) or UNKNOWN_TASK for each in found.episodes}


def adapted_state(
    name: str, agent: Agent, source: Any, reading: tuple[Any, ...], most: int
) -> tuple[Any, int, int]:
    """The state after adapting to at most `most` episodes, and how many episodes and steps.

    `reading` is --columns, --column and --time.
    """
    algorithm: Any = agent.algorithm
    state, spec = agent.state, agent.spec
    if not capabilities_of(type(algorithm)).adapts_to_recorded:
        able = listed(builtins_that(lambda other: other.adapts_to_recorded))
        raise InputError(
            f"{name} cannot adapt from recorded episodes: its gradient step needs actions that "
            f"its own policy has just drawn. Adapt it on the environment, or use {able}."
        )
    found = recorded(source, spec, *reading)
    if not spec.hides_reward and any(each.rewards is None for each in found.episodes):
        raise InputError(
            f"{found.name} has no rewards, and {name} tells the task by them. Add them, or name "
            "their column with --columns reward=NAME."
        )
    episodes, used = fitted_episodes(found, spec.observation, spec.action)[:most], []
    if (controller := agent.controller(deterministic=True))._estimating is not None:
        require_familiar(found.name, controller, spec, episodes)
    for episode in episodes:
        if (after := algorithm._adapt_to_recorded(state, _rollout(episode, spec.horizon))) is state:
            break
        state = after
        used.append(len(episode.actions))
    if 0 < len(used) < len(episodes):
        warn(
            f"{name} adapts no further than it was trained to, so it used the first {len(used)} "
            f"of {len(episodes)} episodes."
        )
    return state, len(used), sum(used)


def _rollout(episode: Episode, horizon: int) -> Rollout:
    """[1, T], padded to a multiple of the horizon so that episodes share a compiled program.
    The last `final_obs` is NaN if the episode lacks its final observation."""
    obs, steps = np.asarray(episode.observations, np.float32), len(episode.actions)
    terminated, truncated = ending_flags(episode)
    rows = {
        "obs": obs[:steps],
        "action": episode.actions,
        "reward": np.asarray(np.zeros(steps) if episode.rewards is None else episode.rewards, "f4"),
        "final_obs": np.concatenate([obs[1:], np.full_like(obs[:1], np.nan)])[:steps],
        "terminated": terminated,
        "truncated": truncated,
        "first": np.arange(steps) == 0,
        "valid": np.ones(steps, bool),
        "success": np.full(steps, NO_SUCCESS_FLAG, np.int8),
    }
    padding = [(0, -steps % horizon)]
    padded = {key: np.pad(x, padding + [(0, 0)] * (x.ndim - 1))[None] for key, x in rows.items()}
    return Rollout(**padded, extras={}, info={}, memory=None)


def fitted_steps(found: Demonstrations, observation: Space, action: ActionSpace) -> Steps:
    episodes = fitted_episodes(found, observation, action)
    obs = np.concatenate([np.asarray(x.observations)[: len(x.actions)] for x in episodes])
    numbers = np.repeat(np.arange(len(episodes)), [len(x.actions) for x in episodes])
    return Steps(obs, np.concatenate([x.actions for x in episodes]), numbers)


def fitted_episodes(
    found: Demonstrations, observation: Space, action: ActionSpace
) -> list[Episode]:
    """The episodes with flat observations, and actions in a policy's units. A misfit is refused."""
    episodes = found.episodes
    obs_counts = [len(next(iter(members(each.observations).values()))) for each in episodes]
    obs_rows = _Rows(found.name, obs_counts)
    steps = _Rows(found.name, [len(each.actions) for each in episodes])
    joined = each_member(lambda *x: np.concatenate(x), *(each.observations for each in episodes))
    masks: list[np.ndarray] = []
    if isinstance(observation, Masked):
        joined, *masks = _split_masks(joined, observation)
    parts = _matched_parts(found, joined, without_mask(observation))
    obs = np.concatenate([*(_flat_part(obs_rows, *each) for each in parts), *masks], axis=1)
    obs = obs.astype(flat_dtype(observation), copy=False)
    actions = _actions(steps, np.concatenate([x.actions for x in episodes]), action)
    fitted = zip(episodes, obs_rows.split(obs), steps.split(actions), strict=True)
    episodes = [each._replace(observations=x, actions=y) for each, x, y in fitted]
    if isinstance(action, Choices) and (span := flag_span(observation, action)):
        _require_allowed(found.name, episodes, np.cumsum((span[0], *action.counts[:-1])))
    return episodes


class _Rows(NamedTuple):
    """The rows of all episodes, one episode after another."""

    name: str
    lengths: list[int]

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, np.cumsum(self.lengths)[:-1])

    def refuse_any(self, bad: np.ndarray, what: str, values: np.ndarray, wanted: str) -> None:
        if bad.any():
            row, column = np.argwhere(bad)[0]
            episode = int(np.searchsorted(np.cumsum(self.lengths), row, side="right"))
            raise InputError(
                f"{self.name}, episode {episode}, step {row - sum(self.lengths[:episode])}: {what} "
                f"{values[row, column]:g} is not {wanted}. Check that it is of this environment."
            )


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
    """Undo `flatten` for many rows, with a Group's members keyed by path."""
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


def _matched_parts(
    found: Demonstrations, obs: Observations, space: Space
) -> list[tuple[Box | Choices, np.ndarray]]:
    """Members are matched by name where the names agree, and otherwise by position."""
    wanted, given = dict(_paths_of(space)), members(obs)
    by_name = given if wanted.keys() <= given.keys() else {k.lower(): x for k, x in given.items()}
    arrays = [by_name.get(path, by_name.get(path.lower())) for path in wanted]
    if isinstance(space, Group):
        pairs = zip(wanted, arrays, strict=True)
        arrays = [_joined_columns(given, path) if x is None else x for path, x in pairs]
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


def _joined_columns(given: Mapping[str, np.ndarray], path: str) -> np.ndarray | None:
    """The member x, for example, joined from the columns x1 and x2."""
    numbered = re.compile(rf"{re.escape(path)}(?<!\d)[ _.\[(-]*\d+[\])]?", re.I)
    keys = sorted(filter(numbered.fullmatch, given), key=natural_order)
    return np.hstack([flat(given[key]) for key in keys]) if keys else None


def _flat_part(rows: _Rows, part: Box | Choices, values: np.ndarray) -> np.ndarray:
    values = _flat_values(rows.name, "observations", values, part)
    if isinstance(part, Choices):
        index = _indices(rows, "observation", values, part)
        if part.kind == "MultiBinary":
            return index
        return np.hstack([index[:, [i]] == np.arange(n)[None] for i, n in enumerate(part.counts)])
    if is_image(part) and values.dtype != np.uint8:
        bad = values != np.clip(values, 0, 255).round()
        rows.refuse_any(bad, "a pixel", values, "a whole number from 0 to 255")
    if values.dtype == np.float64:
        rows.refuse_any(np.abs(values) > _LARGEST, "the observation", values, _IN_FLOAT32)
    return values


def _actions(rows: _Rows, values: np.ndarray, space: ActionSpace) -> np.ndarray:
    values = _flat_values(rows.name, "actions", values, space)
    if isinstance(space, Choices):
        return _indices(rows, "action", values, space)
    actions, (low, high) = space.in_policy_units(values), space.policy_bounds
    clipped = np.clip(actions, low, high)
    rows.refuse_any(np.abs(clipped) > _LARGEST, "the action", values, _IN_FLOAT32)
    excess = np.abs(actions - clipped) / 2  # as a share of the range
    is_outside = excess > _ROUNDING
    outside = f"{is_outside.any(axis=1).mean():.1%} of {rows.name}'s actions lie outside {space}"
    if is_outside.mean(axis=0).max() > _MOST_OUTSIDE or excess.mean(axis=0).max() > _MOST_EXCESS:
        raise InputError(
            f"{outside}: they run from {values.min():g} to {values.max():g}. Convert them to the "
            "environment's units, or if the plant clipped them, clip them in the file."
        )
    if is_outside.any():
        warn(f"{outside}, and are clipped to it, as a policy's own are.")
    return clipped.astype(np.float32)


def _flat_values(name: str, what: str, values: np.ndarray, part: Box | Choices) -> np.ndarray:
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


def _indices(rows: _Rows, what: str, values: np.ndarray, space: Choices) -> np.ndarray:
    index = values - np.array([space.starts])
    bad = (index < 0) | (index >= np.array([space.counts])) | (index % 1 != 0)
    rows.refuse_any(bad, f"the {what}", values, f"in the environment's {space}")
    return index.astype(np.int32)
