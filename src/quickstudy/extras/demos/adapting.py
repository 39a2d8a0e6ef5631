"""What a run takes from recorded episodes: steps to learn from, or a task to adapt to."""

from typing import Any

import numpy as np

from quickstudy.core.errors import InputError, listed, warn
from quickstudy.core.family import Family
from quickstudy.core.tasks import UNKNOWN_TASK
from quickstudy.core.types import NO_SUCCESS_FLAG, Rollout, Spec, Steps
from quickstudy.extras.demos.episodes import Episode, task_of
from quickstudy.extras.demos.fitting import fitted_episodes, fitted_steps
from quickstudy.extras.demos.reading import read_demonstrations, read_in_sequence
from quickstudy.learning.registry import builtins_that, capabilities_of


def demonstrated_steps(source: Any, columns: Any, family: Family) -> tuple[Steps, set[int]]:
    """The steps of `--demos`, and the ids of the tasks that they were recorded on."""
    found = read_demonstrations(source, columns, family.spec.horizon)
    steps = fitted_steps(found, *family.spaces)
    return steps, {task_of(each) or UNKNOWN_TASK for each in found.episodes}


def adapted_state(
    name: str,
    algorithm: Any,
    state: Any,
    spec: Spec,
    source: Any,
    columns: Any,
    most: int,
) -> tuple[Any, int, int]:
    """The state after at most `most` episodes, and the episodes and steps that it used."""
    if not capabilities_of(type(algorithm)).adapts_to_recorded:
        able = listed(builtins_that(lambda other: other.adapts_to_recorded))
        raise InputError(
            f"{name} cannot adapt from recorded episodes: its gradient step needs actions that "
            f"its own policy has just drawn. Adapt it on the environment, or use {able}."
        )
    found = read_in_sequence(source, columns, spec.horizon)
    if not spec.hides_reward and any(each.rewards is None for each in found.episodes):
        raise InputError(
            f"{found.name} has no rewards, and {name} tells the task by them. Add them, or name "
            "their column with --columns reward=NAME."
        )
    episodes, used = fitted_episodes(found, spec.observation, spec.action)[:most], []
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
    """[1, T], padded so that most episodes share a compiled program. Where the last observation
    is missing, the last row's `final_obs` is NaN."""
    obs, steps = np.asarray(episode.observations, np.float32), len(episode.actions)
    final_obs = np.concatenate([obs[1:], np.full_like(obs[:1], np.nan)])[:steps]
    last, terminated = np.arange(steps) == steps - 1, bool(episode.terminated)
    rewards = np.zeros(steps) if episode.rewards is None else episode.rewards
    rows = (
        *(obs[:steps], episode.actions, np.asarray(rewards, np.float32), final_obs),
        *(last & terminated, last & (not terminated), np.arange(steps) == 0, np.ones(steps, bool)),
        np.full(steps, NO_SUCCESS_FLAG, np.int8),
    )
    padded = (np.pad(x, [(0, -steps % horizon)] + [(0, 0)] * (x.ndim - 1))[None] for x in rows)
    return Rollout._make((*padded, {}, {}, None))
